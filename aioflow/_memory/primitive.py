"""What the in-process classes add to their fronts: shared names, `_nowait` calls and threads."""

import copy
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aioflow._base.statistics import S
from aioflow._memory import registry
from aioflow._memory.storage import MemoryStorage
from aioflow._objects.front import Front
from aioflow._waiting.nowait_driver import run_now
from aioflow._waiting.rules import Waiter
from aioflow._waiting.threads.drivers import ThreadDriver, put_off
from aioflow._waiting.threads.lock import StepLock
from aioflow._waiting.threads.runner import Runner, to_its_end
from aioflow._workers.portal import Start

T = TypeVar("T")


class _Registered(type):
    """Makes a constructor return the existing object when its `shared_name` is taken."""

    if not TYPE_CHECKING:  # type checkers should see each class's own __init__

        def __call__(cls, *args, **kwargs):
            new = super().__call__(*args, **kwargs)
            storage = new._flow_storage
            return registry.register(new, storage) if isinstance(storage, MemoryStorage) else new

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Primitive(Front[S], metaclass=_Registered):
    _flow_storage: MemoryStorage[S]

    def __init__(self, storage: MemoryStorage[S]) -> None:
        if storage.settings.is_thread_safe:
            storage.use_lock(StepLock())
        super().__init__(storage)

    def _now(self, operation: Waiter[T]) -> T:
        lock = self._flow_storage.lock
        if lock is not None and lock.is_in_a_step():
            put_off(operation, lock)
            return cast(T, None)
        result: T = self._flow_storage.exclusively(run_now, operation)
        return result

    def close_nowait(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """As `close`, for callbacks."""
        self._flow_storage.close_nowait(cancel_pending_enqueues, error)

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._flow_storage.closure.closed

    def statistics_nowait(self) -> S:
        """As `statistics`, for callbacks."""
        return self._flow_storage.snapshot_nowait()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close_nowait(cancel_pending_enqueues=True, error=error)

    async def _close_storage(self, cancel: bool, error: BaseException | None) -> None:
        self.close_nowait(cancel, error=error)

    async def _storage_snapshot(self) -> S:
        return self.statistics_nowait()


def for_threads(original: Primitive[Any], may_block_a_loop: bool = False) -> tuple[Any, Runner]:
    """Return the same object with drivers that block, and what runs its methods.

    The copy keeps the original alive, since a subscription may end with that.
    """
    lock, label = original._flow_storage.lock, original._flow_storage.label
    if lock is None:
        raise RuntimeError(f"{label} has no .blocking: make it with thread_safe=True")
    target, driver = copy.copy(original), ThreadDriver(lock, may_block_a_loop)
    vars(target).update(_writing=driver, _reading=driver, _flow_original=original)
    return target, _LocalRunner(original, lock, may_block_a_loop)


class _LocalRunner(Runner):
    """Its object's drivers block, so the methods never suspend."""

    def __init__(self, original: object, lock: StepLock, may_block_a_loop: bool) -> None:
        self._original, self._lock = original, lock
        self._may_block_a_loop = may_block_a_loop

    def call(self, start: Start[T], what: str = "this call") -> T:
        return to_its_end(start)

    def call_whole(self, start: Start[T], what: str = "this call") -> T:
        return self._lock.call_whole(lambda: to_its_end(start))

    def derive(self, other_of: Callable[[Any], Any]) -> tuple[Any, Runner]:
        other = self._lock.call_whole(lambda: other_of(self._original))
        return for_threads(other, self._may_block_a_loop)

    def home(self) -> tuple[object, None]:
        return self._original, None

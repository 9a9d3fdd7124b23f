"""What every in-process primitive offers: a name, closing, ownership and statistics."""

import copy
import inspect
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from aioflow._base.statistics import S
from aioflow._memory import registry
from aioflow._objects.catalog import deleted
from aioflow._waiting.nowait_driver import run_now
from aioflow._waiting.rules import Rules, Waiter
from aioflow._waiting.seam import Driver, Operation
from aioflow._waiting.task_driver import TaskDriver
from aioflow._waiting.threads.blocking import LocalRunner, Runner
from aioflow._waiting.threads.drivers import Locked, SharedTaskDriver, ThreadDriver, put_off
from aioflow._waiting.threads.lock import StepLock

T = TypeVar("T")


class _Registered(type):
    """Makes a constructor return the existing object when its `shared_name` is taken."""

    if not TYPE_CHECKING:  # type checkers should see each class's own __init__

        def __call__(cls, *args, **kwargs):
            new = super().__call__(*args, **kwargs)
            return registry.register(new, new.__port__())

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Primitive(Generic[S], metaclass=_Registered):
    """A subclass's methods check their arguments, and give an operation to a driver."""

    _writing: Driver
    _reading: Driver

    def __init__(self, rules: Rules[S], thread_safe: bool) -> None:
        self._rules = rules
        if thread_safe and rules.lock is None:
            rules.use_lock(StepLock())
        if rules.lock is None:
            self._writing, self._reading = TaskDriver(), TaskDriver()
        else:
            self._writing = self._reading = SharedTaskDriver(rules.lock)

    def __for_threads__(self, may_block_a_loop: bool = False) -> tuple[Self, Runner]:
        """Return the same object with drivers that block, and what runs its methods."""
        lock = self._rules.lock
        if lock is None:
            raise RuntimeError(
                f"{self._rules.label} has no .blocking: make it with thread_safe=True"
            )
        twin, driver = copy.copy(self), ThreadDriver(lock, may_block_a_loop)
        vars(twin).update(_writing=driver, _reading=driver)
        return twin, LocalRunner(self, lock, may_block_a_loop)

    def _now(self, operation: Waiter[T]) -> T:
        lock = self._rules.lock
        if lock is not None and lock.is_in_a_step():
            put_off(operation, lock)
            return cast(T, None)
        result: T = self._rules.exclusively(run_now, operation)
        return result

    def _for_a_task(self, operation: Waiter[T]) -> Operation[T]:
        lock = self._rules.lock
        return operation if lock is None else Locked(operation, lock)

    def __port__(self) -> Rules[S]:
        return self._rules

    async def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """Refuse new writes. Readers get what is left, and then `OutOfRangeError`.

        Writes that are already waiting still go in, unless `cancel_pending_enqueues` or `error`
        is given. With `error`, calls end in `BrokenError` in place of the clean end. A close may
        be repeated or escalated.

        Cancellation:
            Never suspends, so it is safe in a `finally`.
        """
        self.close_nowait(cancel_pending_enqueues, error=error)

    def close_nowait(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """As `close`, for callbacks."""
        self._rules.close(cancel_pending_enqueues, error)

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._rules.closure.closed

    async def is_closed(self) -> bool:
        """As `closed`, in the form that objects on Redis have too. Never suspends."""
        return self.statistics_nowait().closed

    async def statistics(self) -> S:
        """Return a snapshot of the sizes, waiters and totals. Never suspends."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> S:
        """As `statistics`, for callbacks."""
        if self._rules.deleted:
            raise deleted(self._rules.label)
        for deadlines in self._rules.timers:
            deadlines.follow_loop()
        return self._rules.look(self._rules.statistics)

    async def __aenter__(self) -> Self:
        self._rules.names.require_ownable()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close_nowait(cancel_pending_enqueues=True, error=error)

    def __repr__(self) -> str:
        return repr(self._rules)

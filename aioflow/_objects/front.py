"""What every object offers, wherever it is kept: closing, statistics, and `writer` blocks.

A *front* is the object that users hold. Its methods check their arguments, and leave the rest to
its *storage*. Most try a call that need not wait, and otherwise give an operation to a driver.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from types import MethodType
from typing import Any, Generic, Protocol, Self, TypeVar

from aioflow._base import arguments
from aioflow._base.closing import Closure
from aioflow._base.errors import FlowError, InvalidArgumentError
from aioflow._base.statistics import S
from aioflow._objects.settings import Settings
from aioflow._waiting.seam import Driver

W = TypeVar("W", bound="Writable[Any]")


class Storage(Protocol[S]):
    """Each kind adds methods of two sorts.

    One that ends in `_op` returns an `Operation`. One that starts with `try_` makes the call if it
    need not wait; it is used only while the driver has a `budget`, and may always decline.
    """

    settings: Settings[Any]
    closure: Closure
    is_remote: bool
    is_thread_safe: bool = False

    def drivers(self) -> tuple[Driver, Driver]:
        """Return a driver for tasks' writes, and one for their reads."""

    async def close(self, cancel: bool, error: BaseException | None) -> None: ...

    async def snapshot(self) -> S: ...

    async def catch_up(self) -> None:
        """Return once a store has applied all that this client has told it, and has answered."""
        return None


class WritableStorage(Storage[S], Protocol[S]):
    async def begin_writer(self, of: int) -> None: ...

    async def finish_writer(self, name: str | None) -> None: ...


writers_sources: ContextVar[Sequence[Storage[Any]]] = ContextVar("writers_sources", default=())
"""What the run that is writing reads from. A write to one of these must not wait for room, which
only that run could make. It is a context variable so that it passes through a user's `enqueue`."""


class Front(Generic[S]):
    def __init__(self, storage: Storage[S]) -> None:
        self._flow_storage = storage  # not `_storage`, which users' subclasses may have
        self._writing, self._reading = storage.drivers()

    async def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """Refuse new writes. Readers get what is left, and then `OutOfRangeError`.

        Writes that are already waiting still go in, unless `cancel_pending_enqueues` or `error`
        is given. With `error`, calls end in `BrokenError` in place of the clean end. A close may
        be repeated or escalated.

        Cancellation:
            The close goes through, so it is safe in a `finally`. In one process it never suspends.
        """
        await self._close_storage(bool(cancel_pending_enqueues), error)

    async def is_closed(self) -> bool:
        """Say whether `close` was called. In one process it never suspends."""
        return (await self._storage_snapshot()).closed

    async def statistics(self) -> S:
        """Return a snapshot of the sizes, waiters and totals. In one process it never suspends."""
        return await self._storage_snapshot()

    # In one process, these two go through the `_nowait` methods, which a subclass may override.

    async def _close_storage(self, cancel: bool, error: BaseException | None) -> None:
        await self._flow_storage.close(cancel, error)

    async def _storage_snapshot(self) -> S:
        return await self._flow_storage.snapshot()

    async def __aenter__(self) -> Self:
        self._flow_storage.settings.names.require_ownable()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._flow_storage.close(True, error)

    def __repr__(self) -> str:
        return repr(self._flow_storage)


class Writable(Front[S]):
    _flow_storage: WritableStorage[S]

    def writer(self, *, of: int = 1, name: str | None = None) -> AbstractAsyncContextManager[Self]:
        """Mark an `async with` block as one of `of` producers. The last to finish closes this.

        Blocks count whenever they began, and those with one `name` count once.

        Cancellation:
            A block that fails or is cancelled closes the object with that error. If the object
            has a `shared_name`, the block only does not count, so that another can take its place.
        """
        name = None if name is None else arguments.text("name", name)
        return _WriterBlock(self, arguments.count("of", of, least=1), name)


class _WriterBlock(AbstractAsyncContextManager[W]):
    def __init__(self, front: W, of: int, name: str | None) -> None:
        self._front, self._storage, self._of, self._name = front, front._flow_storage, of, name

    async def __aenter__(self) -> W:
        await self._storage.begin_writer(self._of)
        return self._front

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            await self._storage.finish_writer(self._name)
        elif not self._storage.settings.names.is_shared:
            await self._storage.close(True, error)


def storage_of(thing: object, protocol: type = Storage) -> Storage[Any] | None:
    """Return an object's storage, if that extends `protocol`.

    A user's wrapper stands for its object if it forwards all attributes, special ones included.
    A mock stands for none.
    """
    storage = getattr(thing, "_flow_storage", None) if hasattr(thing, "__aexit__") else None
    return storage if protocol in type(storage).__mro__ else None


def is_replaced(front: object, original: Callable[..., object]) -> bool:
    """Say whether a subclass or a patch has replaced a method, which no shortcut may then skip."""
    return bool(getattr(front, original.__name__) != MethodType(original, front))


def different_count(label: str, existing: int, wanted: int) -> FlowError:
    return InvalidArgumentError(f"{label} already has writer(of={existing}), not of={wanted}")

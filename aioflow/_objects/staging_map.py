"""A staging map, wherever it is kept: its storage's protocol, its methods and its twin."""

from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from aioflow._base import arguments
from aioflow._base.statistics import MapStatistics
from aioflow._base.variables import K, V
from aioflow._objects.blocking import BlockingFront, BlockingReadable, BlockingWritable, twin
from aioflow._objects.front import Writable, WritableStorage
from aioflow._objects.map_settings import Indices, MapSettings
from aioflow._objects.reading import Readable, ReadableStorage
from aioflow._waiting.seam import NOT_YET, Operation

Staged = Any
"""A key and its checked parts, in its storage's own form."""


class MapStorage(ReadableStorage, WritableStorage[Any], Protocol):
    """`places` are the positions of components. A read that must wait gives `NOT_YET`."""

    settings: MapSettings

    def check(self, key: Hashable, values: object, indices: Indices) -> Staged: ...

    def try_stage(self, staged: Staged) -> bool:
        return False

    def try_unstage(self, key: Hashable, places: Sequence[int]) -> Any:
        return NOT_YET

    def try_peek(self, key: Hashable, places: Sequence[int]) -> Any:
        return NOT_YET

    def try_unstage_no_key(self, places: Sequence[int]) -> Any:
        return NOT_YET

    def stage_op(self, staged: Staged) -> Operation[object]: ...

    def unstage_op(self, key: Hashable, places: Sequence[int]) -> Operation[Any]: ...

    def peek_op(self, key: Hashable, places: Sequence[int]) -> Operation[Any]: ...

    def unstage_no_key_op(self, places: Sequence[int]) -> Operation[tuple[Any, Any]]: ...

    def read_op(self) -> Operation[Any]:
        return self.unstage_no_key_op(self.settings.everything)

    async def discard(self, key: Hashable) -> bool: ...

    async def clear(self) -> None: ...


class MapFront(Writable[MapStatistics], Readable[tuple[K, V]]):
    _flow_storage: MapStorage

    async def stage(
        self, key: K, values: Any, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> None:
        """Wait for room, then store a key's values, or those of its components in `indices`.

        A stage whose key a reader is waiting for never waits for room.

        Raises:
            InvalidArgumentError: The key, or one of these components, is already there.
            ResourceExhaustedError: The key's parts can never fit `memory_limit`.
            ClosedError: The map is closed and the key is new, or the close was cancelling.

        Cancellation:
            A call that is cancelled or times out stores nothing.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        storage, writing = self._flow_storage, self._writing
        staged = storage.check(key, values, indices)
        if writing.budget and storage.try_stage(staged):
            writing.budget -= 1
        else:
            await writing.run(storage.stage_op(staged), timeout)

    async def discard(self, key: K) -> bool:
        """Drop a key, complete or not, unreported. Return whether it was there.

        In one process it never suspends.
        """
        return await self._flow_storage.discard(key)

    async def clear(self) -> None:
        """Drop every key, unreported. Readers that were woken wait again.

        In one process it never suspends.
        """
        await self._flow_storage.clear()

    @overload
    async def unstage(
        self, key: K, *, indices: None = None, timeout_ms: float | None = None
    ) -> V: ...
    @overload
    async def unstage(
        self, key: K, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any: ...
    async def unstage(
        self, key: K, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        """Wait until a key is complete, then remove and return its values, or those in `indices`.

        Raises:
            InvalidArgumentError: A wanted component was already unstaged.
            OutOfRangeError: The map is closed and the key can no longer come.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        storage, reading = self._flow_storage, self._reading
        settings = storage.settings
        places = settings.everything if indices is None else settings.positions(indices)
        arguments.key(settings.label, key)
        if reading.budget and (values := storage.try_unstage(key, places)) is not NOT_YET:
            reading.budget -= 1
            return values
        return await reading.run(storage.unstage_op(key, places), timeout)

    @overload
    async def peek(self, key: K, *, indices: None = None, timeout_ms: float | None = None) -> V: ...
    @overload
    async def peek(
        self, key: K, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any: ...
    async def peek(
        self, key: K, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        """As `unstage`, but leave the values there, and return read-only views of arrays.

        Cancellation:
            Changes nothing.
        """
        timeout = arguments.timeout(timeout_ms)
        storage, reading = self._flow_storage, self._reading
        places = storage.settings.positions(indices)
        arguments.key(storage.settings.label, key)
        if reading.budget and (values := storage.try_peek(key, places)) is not NOT_YET:
            reading.budget -= 1
            return values
        return await reading.run(storage.peek_op(key, places), timeout)

    @overload
    async def unstage_no_key(
        self, *, indices: None = None, timeout_ms: float | None = None
    ) -> tuple[K, V]: ...
    @overload
    async def unstage_no_key(
        self, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> tuple[K, Any]: ...
    async def unstage_no_key(
        self, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        """As `unstage`, of the oldest complete key (the smallest, if ordered): `(key, values)`.

        Raises:
            OutOfRangeError: The map is closed, and no key is there or can still come.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = arguments.timeout(timeout_ms)
        storage, reading = self._flow_storage, self._reading
        places = storage.settings.positions(indices)
        if reading.budget and (pair := storage.try_unstage_no_key(places)) is not NOT_YET:
            reading.budget -= 1
            return pair
        return await reading.run(storage.unstage_no_key_op(places), timeout)

    async def size(self) -> int:
        """Count the complete keys. In one process it never suspends."""
        return (await self._storage_snapshot()).size

    async def incomplete_size(self) -> int:
        """Count the keys that lack a component. In one process it never suspends."""
        return (await self._storage_snapshot()).incomplete

    def _read_one(self) -> Coroutine[Any, Any, tuple[K, V]]:
        return self.unstage_no_key()


_Key = TypeVar("_Key", contravariant=True)
_Values = TypeVar("_Values", covariant=True)


class _ReadByKey(Protocol[_Key, _Values]):
    @overload
    def __call__(
        self, key: _Key, *, indices: None = None, timeout_ms: float | None = None
    ) -> _Values: ...
    @overload
    def __call__(self, key: _Key, *, indices: Indices, timeout_ms: float | None = None) -> Any: ...


class BlockingStagingMap(
    BlockingFront[MapStatistics], BlockingReadable[tuple[K, V]], BlockingWritable
):
    """`map.blocking`: a twin of each async method of `StagingMap`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    stage = twin(MapFront[K, V].stage)
    discard = twin(MapFront[K, V].discard, waits=False)
    clear = twin(MapFront.clear, waits=False)
    size = twin(MapFront.size)
    incomplete_size = twin(MapFront.incomplete_size)
    if TYPE_CHECKING:  # a twin's type would keep only the first of a method's overloads
        unstage: _ReadByKey[K, V]
        peek: _ReadByKey[K, V]
        unstage_no_key: Callable[..., tuple[K, V]]
    else:
        unstage = twin(MapFront.unstage)
        peek = twin(MapFront.peek)
        unstage_no_key = twin(MapFront.unstage_no_key)

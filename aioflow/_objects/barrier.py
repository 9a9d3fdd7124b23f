"""A barrier, wherever it is kept: its options, its storage's protocol, its methods and its twin."""

from collections.abc import AsyncIterator, Coroutine, Hashable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypedDict

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError, InvalidArgumentError, ResourceExhaustedError
from aioflow._base.statistics import KeyedStatistics
from aioflow._base.variables import K, V
from aioflow._elements.casting import Array
from aioflow._elements.schema import Schema
from aioflow._objects.blocking import (
    BlockingBorrowable,
    BlockingFront,
    BlockingWritable,
    iterator_twin,
    twin,
)
from aioflow._objects.expiry import KeyOptions
from aioflow._objects.front import Writable, WritableStorage
from aioflow._objects.reading import Borrowable, BorrowableStorage
from aioflow._objects.settings import Handling, Option, Settings
from aioflow._waiting.seam import Operation


class Taken(NamedTuple, Generic[K, V]):
    """A complete key, as `Barrier.take` gives it."""

    insertion_index: int
    """The number, from 0, of the call that brought the key."""
    key: K
    """The key."""
    values: V
    """Its components, as a tuple or a dict."""


class TakenBatch(NamedTuple, Generic[K]):
    """Complete keys, as `Barrier.take_many` gives them. `values` is a batch."""

    indices: Array
    """The insertion index of each key."""
    keys: list[K]
    """The keys, in order of first insertion."""
    values: Any
    """An array for each component, as a tuple or a dict."""


class _Limits(TypedDict, total=False):
    capacity: Annotated[int | None, Option(None, arguments.limit)]


class BarrierOptions(_Limits, KeyOptions, Handling, total=False):
    pass


class BarrierSettings(Settings[BarrierOptions]):
    def __init__(
        self, kind: str, dtypes: object, shapes: object, options: Mapping[str, object]
    ) -> None:
        super().__init__(kind, BarrierOptions, options)
        self.schema = Schema(self.label, dtypes, shapes)
        if self.schema.single:
            raise InvalidArgumentError(
                f"{self.label}: dtypes must be a list, tuple or dict of components; "
                f"got {brief(dtypes)}"
            )
        self.shared |= self.schema.settings()


def given_twice(schema: Schema, place: int, key: object) -> FlowError:
    return InvalidArgumentError(
        f"{schema.label}: component {schema.names[place]!r} of key {brief(key)} is given twice; "
        "nothing was inserted"
    )


def too_many_keys(label: str, count: int, capacity: float) -> FlowError:
    return ResourceExhaustedError(
        f"{label}: {count} new keys can never fit capacity={capacity}; insert smaller chunks"
    )


class BarrierStorage(BorrowableStorage, WritableStorage[Any], Protocol):
    """A `place` is the position of a component."""

    settings: BarrierSettings

    def check(self, place: int, key: Hashable, value: object) -> object:
        """Check one part, and return its value as a cell that the storage can keep."""

    def try_insert(self, place: int, key: Hashable, cell: object) -> bool:
        return False

    def try_insert_many(self, place: int, keys: list[Hashable], block: Array) -> bool:
        return False

    def try_take(self) -> Taken | None:
        return None

    def try_take_many(self, count: int) -> TakenBatch | None:
        return None

    def insert_op(self, place: int, key: Hashable, cell: object) -> Operation[object]: ...

    def insert_many_op(
        self, place: int, keys: list[Hashable], block: Array
    ) -> Operation[object]: ...

    def take_many_op(
        self, count: int, small: bool, awaits_incomplete: bool, linger: float | None
    ) -> Operation[TakenBatch]: ...

    async def discard(self, key: Hashable) -> bool: ...


class BarrierFront(Writable[KeyedStatistics], Borrowable[Taken[K, V], TakenBatch[K]]):
    _flow_storage: BarrierStorage

    def __init__(self, storage: BarrierStorage) -> None:
        super().__init__(storage)
        self._schema = storage.settings.schema

    async def insert(
        self, component: int | str, key: K, value: Any, *, timeout_ms: float | None = None
    ) -> None:
        """Give one component of a key. A new key waits for room.

        Raises:
            InvalidArgumentError: The key already has this component.
            ClosedError: The barrier is closed and the key is new, or the close was cancelling.

        Cancellation:
            A call that is cancelled or times out inserts nothing.
        """
        timeout = arguments.timeout(timeout_ms)
        storage, writing = self._flow_storage, self._writing
        place = self._schema.position(component)
        cell = storage.check(place, key, value)
        if writing.budget and storage.try_insert(place, key, cell):
            writing.budget -= 1
        else:
            await writing.run(storage.insert_op(place, key, cell), timeout)

    async def insert_many(
        self,
        component: int | str,
        keys: Iterable[K],
        values: Any,
        *,
        timeout_ms: float | None = None,
    ) -> None:
        """Give one component of many keys, in row order. Waits until the new keys fit.

        Raises:
            InvalidArgumentError: A key already has this component.
            ResourceExhaustedError: There are more new keys than the capacity.
            ClosedError: The barrier is closed and a key is new, or the close was cancelling.

        Cancellation:
            All or nothing: a call that raises inserts no row.
        """
        timeout = arguments.timeout(timeout_ms)
        storage, writing, schema = self._flow_storage, self._writing, self._schema
        place = schema.position(component)
        listed = arguments.keys(schema.label, keys)
        block = schema.components[place].check_many(values)
        if len(listed) != len(block):
            raise InvalidArgumentError(
                f"{schema.label}: {len(listed)} keys for {len(block)} values"
            )
        if writing.budget and storage.try_insert_many(place, listed, block):
            writing.budget -= 1
        else:
            await writing.run(storage.insert_many_op(place, listed, block), timeout)

    async def discard(self, key: K) -> bool:
        """Drop an incomplete key, unreported. Return whether there was one.

        In one process it never suspends.
        """
        return await self._flow_storage.discard(key)

    async def take(self, *, timeout_ms: float | None = None) -> Taken[K, V]:
        """Wait for a ready key, then remove and return `(insertion_index, key, values)`.

        Raises:
            OutOfRangeError: The barrier is closed and no key is ready or incomplete.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = arguments.timeout(timeout_ms)
        storage, reading = self._flow_storage, self._reading
        if reading.budget and (taken := storage.try_take()) is not None:
            reading.budget -= 1
            return taken
        waited_for: Taken[K, V] = await reading.run(storage.read_op(), timeout)
        return waited_for

    async def take_many(
        self,
        num_elements: int,
        *,
        allow_small_batch: bool = False,
        wait_for_incomplete: bool = False,
        linger_ms: float | None = None,
        timeout_ms: float | None = None,
    ) -> TakenBatch[K]:
        """Wait for that many ready keys, then remove and return `(indices, keys, values)`.

        Once the barrier is closed, `allow_small_batch` takes what is ready; with
        `wait_for_incomplete`, it first waits for the incomplete keys. `linger_ms` implies
        `allow_small_batch`, and accepts fewer once that long has passed since the call first
        had a key, or when `timeout_ms` runs out with one there.

        Raises:
            OutOfRangeError: The barrier is closed and can never fill the batch.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout, linger = arguments.timeout(timeout_ms), arguments.linger(linger_ms)
        count = arguments.count("num_elements", num_elements)
        self._schema.require_shapes()
        storage, reading = self._flow_storage, self._reading
        if count and reading.budget and (batch := storage.try_take_many(count)) is not None:
            reading.budget -= 1
            return batch
        small = bool(allow_small_batch) or linger is not None
        awaits_incomplete = not small or bool(wait_for_incomplete)
        read = storage.take_many_op(count, small, awaits_incomplete, linger)
        return await reading.run(read, timeout)

    def batches(self, n: int, *, linger_ms: float | None = None) -> AsyncIterator[TakenBatch[K]]:
        """Iterate over batches of up to `n` until every key, incomplete ones too, is taken."""
        read = partial(
            self.take_many, n, allow_small_batch=True, wait_for_incomplete=True, linger_ms=linger_ms
        )
        return self._batch_reads(read, n, linger_ms)

    async def ready_size(self) -> int:
        """Count the complete keys. In one process it never suspends."""
        return (await self._storage_snapshot()).size

    async def incomplete_size(self) -> int:
        """Count the keys that lack a component. In one process it never suspends."""
        return (await self._storage_snapshot()).incomplete

    def _read_one(self) -> Coroutine[Any, Any, Taken[K, V]]:
        return self.take()


class BlockingBarrier(
    BlockingFront[KeyedStatistics], BlockingBorrowable[Taken[K, V], TakenBatch[K]], BlockingWritable
):
    """`barrier.blocking`: a twin of each async method of `Barrier`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    insert = twin(BarrierFront[K, V].insert)
    insert_many = twin(BarrierFront[K, V].insert_many)
    discard = twin(BarrierFront[K, V].discard, waits=False)
    take = twin(BarrierFront[K, V].take)
    take_many = twin(BarrierFront[K, V].take_many)
    batches = iterator_twin(BarrierFront[K, V].batches)
    ready_size = twin(BarrierFront.ready_size)
    incomplete_size = twin(BarrierFront.incomplete_size)

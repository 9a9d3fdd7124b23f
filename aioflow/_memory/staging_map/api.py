"""`StagingMap`: its arguments and its methods."""

from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any, Protocol, TypeVar, cast, overload

from aioflow._base import arguments
from aioflow._base.names import Names
from aioflow._base.statistics import MapStatistics
from aioflow._base.variables import K, V
from aioflow._memory.primitive import Primitive
from aioflow._memory.staging_map.operations import AwaitReply, Peek, Stage, Unstage, UnstageNoKey
from aioflow._memory.staging_map.rules import MapRules
from aioflow._memory.staging_map.store import Entry
from aioflow._objects.expiry import KeySettings, OnExpire
from aioflow._objects.iteration import Readable
from aioflow._objects.staging_map import Indices, MapParts, Sizeof, map_limits
from aioflow._objects.writers import Writable
from aioflow._waiting.seam import Operation
from aioflow._waiting.threads.blocking import (
    BlockingObject,
    BlockingReadable,
    BlockingWritable,
    Runner,
)


class StagingMap(Primitive[MapStatistics], Readable[tuple[K, V]], Writable):
    """Holds values by key until a reader takes them. A key may be staged in parts.

    After `close`, new keys are refused while the missing parts of known keys still go in.

    Args:
        dtypes: The type of an element: one dtype, or a list or dict of them. With `None`, it
            holds any objects, by reference.
        shapes: The shape of each component, in the same structure as `dtypes`.
        capacity: The most complete keys that it holds. `None` or 0 means no limit.
        memory_limit: The most bytes that it holds. `None` or 0 means no limit.
        ordered: Whether `unstage_no_key` takes the smallest key, instead of the oldest.
        sizeof: A function that gives the bytes of a value that is neither an array nor text.
        ttl_ms: How long after its first part a key expires, complete or not.
        on_expire: A plain function that gets an `Expired` for each key that expires.
        remember_ms: Drop a part that its key already has, or whose key completed or expired within
            this time. Without it, a repeated part is an error.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    _rules: MapRules

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        memory_limit: int | None = None,
        ordered: bool = False,
        sizeof: Sizeof | None = None,
        ttl_ms: float | None = None,
        on_expire: OnExpire | None = None,
        remember_ms: float | None = None,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        self._parts = MapParts(names.label, dtypes, shapes, sizeof)
        limits = map_limits(capacity, memory_limit, ordered)
        keys = KeySettings(ttl_ms, on_expire, remember_ms)
        super().__init__(MapRules(names, self._parts, limits, keys), thread_safe)

    async def stage(
        self,
        key: K,
        values: Any,
        *,
        indices: Indices = None,
        timeout_ms: float | None = None,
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
        rules, writing = self._rules, self._writing
        entry = self._entry(key, values, indices)
        if writing.budget and rules.gives_aside(entry):
            writing.budget -= 1
        elif writing.budget and rules.can_put(entry):
            writing.budget -= 1
            rules.add(entry)
        else:
            await writing.run(Stage(rules, entry), timeout)

    def stage_nowait(self, key: K, values: Any, *, indices: Indices = None) -> None:
        """As `stage`, but raise `WouldBlockError` in place of waiting."""
        rules, entry = self._rules, self._entry(key, values, indices)
        if rules.gives_aside(entry):
            return
        if rules.lock is None and rules.can_put(entry):
            rules.add(entry)
        else:
            self._now(Stage(rules, entry))

    def _entry(self, key: K, values: Any, indices: Indices) -> Entry:
        parts = self._parts
        arguments.key(parts.label, key)
        if indices is None and parts.schema.single:
            cell = parts.schema.components[0].own(values) if parts.schema.typed else values
            nbytes = parts.weigh(0, cell)
            return Entry(key, {0: cell}, {0: nbytes}, nbytes)
        cells = parts.check(values, indices)
        sizes = {place: parts.weigh(place, cell) for place, cell in cells.items()}
        return Entry(key, cells, sizes, sum(sizes.values()))

    async def discard(self, key: K) -> bool:
        """Drop a key, complete or not, unreported. Return whether it was there. Never suspends."""
        arguments.key(self._parts.label, key)
        return self._rules.exclusively(self._rules.discard, key)

    async def clear(self) -> None:
        """Drop every key, unreported. Readers that were woken wait again. Never suspends."""
        self._rules.exclusively(self._rules.clear)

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
        rules, reading = self._rules, self._reading
        places = self._parts.positions(indices)
        arguments.key(rules.label, key)
        if reading.budget:
            if rules.can_take(key):
                reading.budget -= 1
                return rules.take(key, places)
            if indices is None:
                return await reading.run(AwaitReply(rules, key, places), timeout)
        return await reading.run(Unstage(rules, key, places), timeout)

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
        rules, reading = self._rules, self._reading
        places = self._parts.positions(indices)
        arguments.key(rules.label, key)
        if reading.budget and rules.can_take(key):
            reading.budget -= 1
            return rules.view(key, places)
        return await reading.run(Peek(rules, key, places), timeout)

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
    ) -> tuple[Any, Any]:
        """As `unstage`, of the oldest complete key (the smallest, if ordered): `(key, values)`.

        Raises:
            OutOfRangeError: The map is closed, and no key is there or can still come.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = arguments.timeout(timeout_ms)
        rules, reading = self._rules, self._reading
        places = self._parts.positions(indices)
        if reading.budget and (entry := rules.first_unclaimed()) is not None:
            reading.budget -= 1
            return entry.key, rules.take(entry.key, places)
        return await reading.run(UnstageNoKey(rules, places), timeout)

    def __read__(self) -> Operation[Any]:
        return self._for_a_task(UnstageNoKey(self._rules, self._parts.positions(None)))

    def _read_one(self) -> Coroutine[Any, Any, tuple[K, V]]:
        return self.unstage_no_key()

    async def size(self) -> int:
        """Count the complete keys. Never suspends."""
        return self.statistics_nowait().size

    async def incomplete_size(self) -> int:
        """Count the keys that lack a component. Never suspends."""
        return self.statistics_nowait().incomplete

    @cached_property
    def blocking(self) -> "BlockingStagingMap[K, V]":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingStagingMap(*self.__for_threads__())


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
    BlockingObject[MapStatistics], BlockingReadable[tuple[K, V]], BlockingWritable
):
    """`map.blocking`: a twin of each async method of `StagingMap`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    def __init__(self, target: StagingMap[K, V], runner: Runner) -> None:
        super().__init__(target, runner)
        self.stage = runner.twin(target.stage)
        self.discard = runner.twin(target.discard, waits=False)
        self.clear = runner.twin(target.clear, waits=False)
        self.size = runner.twin(target.size)
        self.incomplete_size = runner.twin(target.incomplete_size)
        # A twin would keep only the first of a method's overloads.
        self.unstage = cast("_ReadByKey[K, V]", runner.twin(target.unstage))
        self.peek = cast("_ReadByKey[K, V]", runner.twin(target.peek))
        self.unstage_no_key: Callable[..., tuple[K, V]] = runner.twin(self._target.unstage_no_key)

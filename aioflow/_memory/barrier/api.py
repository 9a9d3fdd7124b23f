"""`Barrier`: its arguments and its methods."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from aioflow._base import arguments
from aioflow._base.names import Names
from aioflow._base.statistics import KeyedStatistics
from aioflow._base.variables import K, V
from aioflow._memory.barrier.operations import Borrow, Insert, InsertMany, Take, TakeMany
from aioflow._memory.barrier.rules import BarrierRules
from aioflow._memory.primitive import Primitive
from aioflow._objects.barrier import (
    ReadableBarrier,
    Taken,
    TakenBatch,
    barrier_schema,
    check_parts,
)
from aioflow._objects.expiry import KeySettings, OnExpire
from aioflow._objects.lease import Lease
from aioflow._objects.leases import LoanTerms
from aioflow._objects.writers import Writable
from aioflow._waiting.seam import Operation
from aioflow._waiting.threads.blocking import (
    BlockingBorrowable,
    BlockingObject,
    BlockingWritable,
    Runner,
)


class Barrier(Primitive[KeyedStatistics], ReadableBarrier[K, V], Writable):
    """Joins the components of each key as they arrive, in any order, from any number of tasks.

    Ready keys leave in order of first insertion. After `close`, new keys are refused while the
    missing components of known keys still go in.

    Args:
        dtypes: The components: a list of dtypes, or a dict from names to dtypes.
        shapes: The shape of each component, in the same structure. Batches need them.
        capacity: The most keys that it holds, complete or not, or `None` for no limit.
        ttl_ms: How long after its first part an incomplete key expires.
        on_expire: A plain function that gets an `Expired` for each key that expires.
        remember_ms: Drop a part that its key already has, or whose key completed or expired within
            this time. Without it, a repeated part is an error.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    _rules: BarrierRules

    def __init__(
        self,
        dtypes: Any,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        ttl_ms: float | None = None,
        on_expire: OnExpire | None = None,
        remember_ms: float | None = None,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        self._schema = barrier_schema(names.label, dtypes, shapes)
        keys = KeySettings(ttl_ms, on_expire, remember_ms)
        super().__init__(BarrierRules(names, self._schema, capacity, keys), thread_safe)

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
        rules, writing = self._rules, self._writing
        place, cell = self._check_part(component, key, value)
        if writing.budget and rules.can_put(place, key):
            writing.budget -= 1
            rules.insert(place, key, cell)
        else:
            await writing.run(Insert(rules, place, [key], cell), timeout)

    def insert_nowait(self, component: int | str, key: K, value: Any) -> None:
        """As `insert`, but raise `WouldBlockError` in place of waiting."""
        rules = self._rules
        place, cell = self._check_part(component, key, value)
        if rules.lock is None and rules.can_put(place, key):
            rules.insert(place, key, cell)
        else:
            self._now(Insert(rules, place, [key], cell))

    def _check_part(self, component: int | str, key: K, value: Any) -> tuple[int, Any]:
        place = self._schema.position(component)
        arguments.key(self._rules.label, key)
        checker = self._schema.components[place]
        return place, checker.check(value) if checker.fixed else checker.own(value)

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
        rules, writing = self._rules, self._writing
        place, listed, block = check_parts(self._schema, component, keys, values)
        if writing.budget and (located := rules.can_put_many(place, listed)) is not None:
            writing.budget -= 1
            rules.insert_many(place, located, block)
        else:
            await writing.run(InsertMany(rules, place, listed, block), timeout)

    async def discard(self, key: K) -> bool:
        """Drop an incomplete key, unreported. Return whether there was one. Never suspends."""
        arguments.key(self._rules.label, key)
        return self._rules.exclusively(self._rules.discard, key)

    async def take(self, *, timeout_ms: float | None = None) -> Taken[K, V]:
        """Wait for a ready key, then remove and return `(insertion_index, key, values)`.

        Raises:
            OutOfRangeError: The barrier is closed and no key is ready or incomplete.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = arguments.timeout(timeout_ms)
        rules, reading = self._rules, self._reading
        if reading.budget and rules.can_take(1):
            reading.budget -= 1
            return rules.take()
        return await reading.run(Take(rules), timeout)

    async def _take_many(
        self,
        count: int,
        small: bool,
        awaits_incomplete: bool,
        linger: float | None,
        timeout: float | None,
    ) -> TakenBatch[K]:
        rules, reading = self._rules, self._reading
        if count and reading.budget and rules.can_take(count):
            reading.budget -= 1
            return rules.take_many(count)
        return await reading.run(TakeMany(rules, count, small, awaits_incomplete, linger), timeout)

    def __read__(self) -> Operation[Any]:
        return self._for_a_task(Take(self._rules))

    def __claim__(self, terms: LoanTerms) -> Operation[Any]:
        return self._for_a_task(Borrow(self._rules, terms.rows, terms))

    def _lease(self, n: int | None, timeout: float | None) -> Lease[Any]:
        return Lease(lambda: self._reading.run(Borrow(self._rules, n), timeout))

    async def ready_size(self) -> int:
        """Count the complete keys. Never suspends."""
        return self.statistics_nowait().size

    async def incomplete_size(self) -> int:
        """Count the keys that lack a component. Never suspends."""
        return self.statistics_nowait().incomplete

    @cached_property
    def blocking(self) -> "BlockingBarrier[K, V]":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingBarrier(*self.__for_threads__())


class BlockingBarrier(
    BlockingObject[KeyedStatistics],
    BlockingBorrowable[Taken[K, V], TakenBatch[K]],
    BlockingWritable,
):
    """`barrier.blocking`: a twin of each async method of `Barrier`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    def __init__(self, target: Barrier[K, V], runner: Runner) -> None:
        super().__init__(target, runner)
        self.insert = runner.twin(target.insert)
        self.insert_many = runner.twin(target.insert_many)
        self.discard = runner.twin(target.discard, waits=False)
        self.take = runner.twin(target.take)
        self.take_many = runner.twin(target.take_many)
        self.ready_size = runner.twin(target.ready_size)
        self.incomplete_size = runner.twin(target.incomplete_size)
        self.batches = runner.iterator(target.batches)

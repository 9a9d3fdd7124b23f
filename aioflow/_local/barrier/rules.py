"""A keyed join: a key is ready once every component has a value.

Invariants:
- Every part that went in is delivered, discarded or reported, exactly once.
- A waiting insert's `want` is the number of new keys it would bring now, and it does not fit.
- After a close, no take waits for more keys than could ever become ready.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from math import inf
from typing import Any

import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._contract.barrier import (
    ReadableBarrier,
    Taken,
    TakenBatch,
    barrier_schema,
    check_parts,
    given_twice,
    too_many_keys,
)
from aioflow._contract.statistics import KeyedStatistics
from aioflow._elements.casting import Array
from aioflow._local.barrier.table import NEW, JoinTable
from aioflow._local.counted_reads import CountedReads, Read, batch_read
from aioflow._local.expiry import Expired, Expiring, OnExpire, expired
from aioflow._waiting.first_fit import FirstFit
from aioflow._waiting.keyed_lines import KeyedWrite, KeyedWriters
from aioflow._waiting.line import Line


class _Insert(KeyedWrite):
    def __init__(self, component: int, keys: list[Hashable]) -> None:
        self.component = component
        self.rows = len(keys)
        self.keys = self.times = Counter(keys)
        self.costs: dict[Hashable, int] = {}

    def describe(self) -> str:
        keys = brief(list(self.keys))
        return f"insert of component {self.component} for {keys}, with {self.want} new keys"


class _Inserts(KeyedWriters[_Insert]):
    rows = 0
    """The most new keys that the waiting inserts could bring."""

    def add(self, waiter: _Insert) -> None:
        super().add(waiter)
        self.rows += waiter.rows

    def remove(self, waiter: _Insert) -> None:
        if waiter in self.waiting or waiter in self.woken:
            self.rows -= waiter.rows
        super().remove(waiter)


class _Takes(Line[Read]):
    def __init__(self) -> None:
        super().__init__()
        self.largest: FirstFit[Read] | None = None
        """From the close on, the waiting takes by minus the number of keys they must have."""

    def watch(self, read: Read) -> None:
        if self.largest is not None:
            self.largest.put(read, -1 if read.small else -read.want)

    def add(self, waiter: Read) -> None:
        super().add(waiter)
        self.watch(waiter)

    def remove(self, waiter: Read) -> None:
        super().remove(waiter)
        if self.largest is not None:
            self.largest.discard(waiter)


class Barrier(CountedReads, Expiring, ReadableBarrier):
    """Joins the components of each key as they arrive, in any order, from any number of tasks.

    Ready keys leave in order of first insertion. After `close`, new keys are refused while the
    missing components of known keys still go in.
    """

    _writers: _Inserts
    _readers: _Takes

    def __init__(
        self,
        dtypes: Any,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        ttl_ms: float | None = None,
        on_expire: OnExpire | None = None,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        super().__init__(name, shared_name, container)
        self._schema = barrier_schema(self._label, dtypes, shapes)
        capacity = arguments.limit("capacity", capacity)
        self._settings |= {"capacity": capacity, **self._schema.settings()}
        self._capacity = capacity or inf
        self._open_expiry(ttl_ms, on_expire)
        self._table = JoinTable(self._schema)
        self._writers, self._readers = _Inserts(), _Takes()
        self._total_out = 0

    # Writing

    async def insert(
        self, component: int | str, key: Hashable, value: Any, *, timeout_ms: float | None = None
    ) -> None:
        """Give one component of a key. A new key waits for room.

        Raises:
            InvalidArgumentError: The key already has this component.
            ClosedError: The barrier is closed and the key is new, or the close was cancelling.

        Cancellation:
            A call that is cancelled or times out inserts nothing.
        """
        timeout = arguments.timeout(timeout_ms)
        place, cell, fits = self._check_part(component, key, value)
        if fits and self._writers.budget:
            self._writers.budget -= 1
        else:
            await self._wait(self._writers, self._plan(place, [key]), timeout)
        self._store(place, key, cell)

    def insert_nowait(self, component: int | str, key: Hashable, value: Any) -> None:
        """As `insert`, but raise `WouldBlockError` in place of waiting."""
        place, cell, fits = self._check_part(component, key, value)
        if not fits:
            self._without_waiting(self._writers, self._plan(place, [key]))
        self._store(place, key, cell)

    def _check_part(self, component: int | str, key: Hashable, value: Any) -> tuple[int, Any, bool]:
        place = self._schema.position(component)
        arguments.key(self._label, key)
        checker = self._schema.components[place]
        cell = checker.check(value) if checker.fixed else checker.own(value)
        cost = self._table.cost(key, place, 1)
        if cost is None:
            raise given_twice(self._schema, place, key)
        return place, cell, self._admit(cost)

    def _store(self, place: int, key: Hashable, cell: Any) -> None:
        known = key in self._table.incomplete
        if self._table.insert(place, key, cell):
            self._stop_clocks((key,))
        elif not known:
            self._start_clocks((key,))
        self._recount((key,))
        self._settle()

    async def insert_many(
        self,
        component: int | str,
        keys: Iterable[Hashable],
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
        place, listed, block = check_parts(self._schema, component, keys, values)
        slots = self._locate(place, listed)
        if self._admit(int(np.count_nonzero(slots == NEW))) and self._writers.budget:
            self._writers.budget -= 1
        else:
            await self._wait(self._writers, self._plan(place, listed), timeout)
            slots = self._locate(place, listed)
        try:
            completed, started = self._table.insert_many(place, listed, slots, block)
            self._stop_clocks(completed)
            self._start_clocks(started)
            self._recount(listed)
        finally:
            self._settle()

    def _locate(self, place: int, keys: list[Hashable]) -> Array:
        try:
            slots = self._table.locate(place, keys)
        except TypeError:
            for key in keys:
                arguments.key(self._label, key)
            raise
        if slots is None:
            clashes = (k for k, n in Counter(keys).items() if self._table.cost(k, place, n) is None)
            raise given_twice(self._schema, place, next(clashes))
        return slots

    def _admit(self, new_keys: int) -> bool:
        """Refuse a write that can never go in. Return whether it fits now."""
        if self._closure.cancelled or (self._closure.closed and new_keys):
            raise self._closure.refused_write()
        if new_keys > self._capacity:
            raise too_many_keys(self._label, new_keys, self._capacity)
        self._guard()
        return not new_keys or new_keys <= self._room() - self._writers.held

    def _plan(self, place: int, keys: list[Hashable]) -> _Insert:
        write = _Insert(place, keys)
        write.costs = {k: self._table.cost(k, place, n) or 0 for k, n in write.times.items()}
        write.want = sum(write.costs.values())
        write.urgent = not write.want
        return write

    def _recount(self, keys: Iterable[Hashable]) -> None:
        """Count afresh what the waiting inserts of these keys need."""
        writers = self._writers
        if not writers.by_key or self._table.width == 1:
            return
        wants: dict[_Insert, int] = {}
        for key in keys:
            for write in list(writers.by_key.get(key, ())):
                cost = self._table.cost(key, write.component, write.times[key])
                if cost is None:
                    wants.pop(write, None)
                    writers.fail(write, given_twice(self._schema, write.component, key))
                elif cost != write.costs[key]:
                    wants[write] = wants.get(write, write.want) + cost - write.costs[key]
                    write.costs[key] = cost
        for write, want in wants.items():
            if want > self._capacity:
                writers.fail(write, too_many_keys(self._label, want, self._capacity))
            else:
                writers.recount(write, want, slot=False, urgent=not want)

    async def discard(self, key: Hashable) -> bool:
        """Drop an incomplete key, unreported. Return whether there was one. Never suspends."""
        arguments.key(self._label, key)
        self._guard()
        found = key in self._table.incomplete
        if found:
            self._drop([key])
            self._settle()
        return found

    def _drop(self, keys: list[Hashable]) -> list[Expired]:
        dropped = [expired(key, self._schema.names, self._table.drop(key)) for key in keys]
        self._stop_clocks(keys)
        self._recount(keys)
        return dropped

    def _expire(self, keys: list[Hashable]) -> None:
        self._report(self._drop(keys))

    # Reading

    async def take(self, *, timeout_ms: float | None = None) -> Taken:
        """Wait for a ready key, then remove and return `(insertion_index, key, values)`.

        Raises:
            OutOfRangeError: The barrier is closed and no key is ready or incomplete.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = arguments.timeout(timeout_ms)
        if not self._may_take(1):
            read = Read()
            read.call = "take()"
            await self._wait(self._readers, read, timeout)
        index, key, cells = self._table.pop()
        self._total_out += 1
        self._settle()
        return Taken(index, key, self._schema.pack(cells))

    async def _take_many(
        self, count: int, small: bool, patient: bool, linger: float | None, timeout: float | None
    ) -> TakenBatch:
        read = batch_read("take_many", count, small, linger)
        read.patient = patient
        if self._closure.closed and not self._within_reach(read.patient):
            raise self._closure.ended_read(f"{read.call} ({self._state()})")
        if not count:
            await self._readers.pause()
        elif not self._may_take(count):
            count = await self._wait_for_rows(read, timeout)
        indices, keys, blocks = self._table.pop_many(count)
        self._total_out += count
        self._settle()
        return TakenBatch(indices, keys, self._schema.pack(blocks))

    def _may_take(self, count: int) -> bool:
        self._guard()
        readers = self._readers
        if readers.waiting or not readers.budget or self._spare() < count:
            return False
        readers.budget -= 1
        return True

    # Looking

    async def ready_size(self) -> int:
        """Count the complete keys. Never suspends."""
        self._follow_loop()
        return len(self._table.ready)

    async def incomplete_size(self) -> int:
        """Count the keys that lack a component. Never suspends."""
        self._follow_loop()
        return len(self._table.incomplete)

    async def statistics(self) -> KeyedStatistics:
        """Return a snapshot. The totals count complete keys. Never suspends."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> KeyedStatistics:
        """As `statistics`, for callbacks."""
        self._follow_loop()
        ready = len(self._table.ready)
        counts = self._counts(ready, ready + self._total_out, self._total_out)
        return KeyedStatistics(
            *counts, incomplete=len(self._table.incomplete), expired=self._expired
        )

    def _leftovers(self) -> int:
        return len(self._table.ready) + len(self._table.incomplete)

    # The rules

    def _spare(self) -> int:
        return len(self._table.ready) - self._readers.held

    def _room(self) -> float:
        unclaimed = 0 if self._readers.waiting else self._spare()
        return self._capacity - len(self._table.incomplete) - unclaimed

    def _within_reach(self, patient: bool) -> int:
        """Return the most keys that a take on the closed barrier could ever get."""
        return (self._leftovers() if patient else len(self._table.ready)) + self._writers.rows

    def _settle(self) -> None:
        if self._readers.waiting:
            self._serve(self._readers)
        if self._writers.waiting:
            self._serve(self._writers)
            if self._closure.closed:  # it may have dropped a cancelled insert
                self._serve(self._readers)

    def _serve(self, line: Line[Any]) -> None:
        if line is self._writers:
            self._writers.serve(self._room())
            return
        largest = self._readers.largest
        while largest is not None and (read := largest.first(-self._within_reach(True) - 1)):
            self._end(read)
        self._serve_readers()

    def _serve_closed(self, read: Read, spare: int) -> bool:
        if not read.small or (read.patient and self._table.incomplete):
            return False
        if self._writers.waiting:
            self._serve(self._writers)
        if self._writers.woken:
            return False
        if spare:
            self._readers.grant(read, spare)
        elif not self._within_reach(read.patient):
            self._end(read)
        else:
            return False
        return True

    def _after_close(self) -> None:
        if self._readers.largest is None:
            self._readers.largest = FirstFit()
            for read in self._readers.waiting:
                self._readers.watch(read)
        self._expire(list(self._table.incomplete) if self._closure.cancelled else [])

"""A keyed join: a key is ready once every component has a value.

Invariants:
- Every part that went in is delivered, discarded or reported, exactly once.
- A waiting insert's `want` is the number of new keys it would bring now, and it does not fit.
- After a close, no take waits for more keys than could ever become ready.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from math import inf
from typing import Any, Self

import numpy as np

from aioflow._base import arguments
from aioflow._contract.barrier import Taken, TakenBatch, given_twice, too_many_keys
from aioflow._contract.expiry import Expired, OnExpire, expired
from aioflow._contract.names import Names
from aioflow._contract.statistics import KeyedStatistics
from aioflow._elements.casting import Array
from aioflow._elements.schema import Schema
from aioflow._local.barrier.lines import Inserts, Takes, WaitingInsert
from aioflow._local.barrier.table import NEW, JoinTable
from aioflow._local.expiry import Expiry
from aioflow._waiting.counted_line import CountedRead
from aioflow._waiting.line import Line
from aioflow._waiting.rules import Rules


class BarrierRules(Rules[KeyedStatistics]):
    writers: Inserts
    readers: Takes

    def __init__(
        self,
        names: Names,
        schema: Schema,
        capacity: int | None,
        ttl_ms: float | None,
        on_expire: OnExpire | None,
    ) -> None:
        capacity = arguments.limit("capacity", capacity)
        self.expiry = Expiry(names.label, ttl_ms, on_expire, self._expire)
        settings = {"capacity": capacity, **schema.settings(), "ttl_ms": self.expiry.ttl_ms}
        super().__init__(names, settings, Inserts(), Takes())
        self.timers = self.expiry.timers
        self._schema = schema
        self._capacity = capacity or inf
        self._table = JoinTable(schema)
        self._total_out = 0

    def adopt_callbacks(self, other: Self) -> None:
        self.expiry.on_expire = self.expiry.on_expire or other.expiry.on_expire

    # Writing

    def admits(self, place: int, key: Hashable) -> bool:
        """Refuse a part that can never go in. Return whether it need not wait."""
        cost = self._table.cost(key, place, 1)
        if cost is None:
            raise given_twice(self._schema, place, key)
        return self._has_room(cost)

    def admits_many(self, place: int, keys: list[Hashable]) -> Array | None:
        """As `admits`. Return the keys' slots if the parts need not wait."""
        slots = self.locate(place, keys)
        return slots if self._has_room(int(np.count_nonzero(slots == NEW))) else None

    def _has_room(self, new_keys: int) -> bool:
        if self.closure.cancelled or (self.closure.closed and new_keys):
            raise self.closure.refused_write()
        if new_keys > self._capacity:
            raise too_many_keys(self.label, new_keys, self._capacity)
        self.guard()
        return not new_keys or new_keys <= self._room() - self.writers.held

    def locate(self, place: int, keys: list[Hashable]) -> Array:
        try:
            slots = self._table.locate(place, keys)
        except TypeError:
            for key in keys:
                arguments.key(self.label, key)
            raise
        if slots is None:
            clashes = (k for k, n in Counter(keys).items() if self._table.cost(k, place, n) is None)
            raise given_twice(self._schema, place, next(clashes))
        return slots

    def plan(self, write: WaitingInsert) -> None:
        """Refuse an insert that can never go in, or work out the room that it needs."""
        place, keys = write.component, write.listed
        if len(keys) == 1:
            arguments.key(self.label, keys[0])
            self.admits(place, keys[0])
        else:
            self.admits_many(place, keys)
        write.keys = Counter(keys)
        write.costs = {key: self._table.cost(key, place, n) or 0 for key, n in write.keys.items()}
        write.want = sum(write.costs.values())
        write.urgent = not write.want

    def insert(self, place: int, key: Hashable, cell: Any) -> None:
        known = key in self._table.incomplete
        if self._table.insert(place, key, cell):
            self.expiry.stop((key,))
        elif not known:
            self.expiry.start((key,))
        self._recount((key,))
        self.settle()

    def insert_many(self, place: int, keys: list[Hashable], slots: Array, block: Array) -> None:
        completed, started = self._table.insert_many(place, keys, slots, block)
        self.expiry.stop(completed)
        self.expiry.start(started)
        self._recount(keys)
        self.settle()

    def _recount(self, keys: Iterable[Hashable]) -> None:
        """Count afresh what the waiting inserts of these keys need."""
        writers = self.writers
        if not writers.by_key or self._table.width == 1:
            return
        wants: dict[WaitingInsert, int] = {}
        for key in keys:
            for write in list(writers.by_key.get(key, ())):
                cost = self._table.cost(key, write.component, write.keys[key])
                if cost is None:
                    wants.pop(write, None)
                    writers.fail(write, given_twice(self._schema, write.component, key))
                elif cost != write.costs[key]:
                    wants[write] = wants.get(write, write.want) + cost - write.costs[key]
                    write.costs[key] = cost
        for write, want in wants.items():
            if want > self._capacity:
                writers.fail(write, too_many_keys(self.label, want, self._capacity))
            else:
                writers.recount(write, want, slot=False, urgent=not want)

    # Removing

    def offers(self, count: int) -> bool:
        """Whether a take need not wait."""
        self.guard()
        return not self.readers.waiting and self.spare() >= count

    def take(self) -> Taken:
        index, key, cells = self._table.pop()
        self._total_out += 1
        self.settle()
        return Taken(index, key, self._schema.pack(cells))

    def take_many(self, count: int) -> TakenBatch:
        indices, keys, blocks = self._table.pop_many(count)
        self._total_out += count
        self.settle()
        return TakenBatch(indices, keys, self._schema.pack(blocks))

    def discard(self, key: Hashable) -> bool:
        self.guard()
        return key in self._table.incomplete and bool(self._drop([key]))

    def _drop(self, keys: list[Hashable]) -> list[Expired]:
        dropped = [expired(key, self._schema.names, self._table.drop(key)) for key in keys]
        self.expiry.stop(keys)
        self._recount(keys)
        self.settle()
        return dropped

    def _expire(self, keys: list[Hashable]) -> None:
        self.expiry.report(self._drop(keys))

    # Counting

    def statistics(self) -> KeyedStatistics:
        ready, incomplete = len(self._table.ready), len(self._table.incomplete)
        counts = self.counts(ready, ready + self._total_out, self._total_out)
        return KeyedStatistics(*counts, incomplete, self.expiry.total)

    def leftovers(self) -> int:
        return len(self._table.ready) + len(self._table.incomplete)

    def spare(self) -> int:
        return len(self._table.ready) - self.readers.held

    def _room(self) -> float:
        unclaimed = 0 if self.readers.waiting else self.spare()
        return self._capacity - len(self._table.incomplete) - unclaimed

    def within_reach(self, with_incomplete: bool) -> int:
        """Return the most keys that a take on the closed barrier could ever get."""
        there = self.leftovers() if with_incomplete else len(self._table.ready)
        return there + self.writers.rows

    # Serving

    def settle(self) -> None:
        if self.readers.waiting:
            self.serve(self.readers)
        if self.writers.waiting:
            self.serve(self.writers)
            if self.readers.waiting and self.closure.closed:  # its last writer may have gone
                self.serve(self.readers)

    def serve(self, line: Line[Any]) -> None:
        if line is self.writers:
            self.writers.serve(self._room())
            return
        if self.closure.closed:
            self.readers.end_hopeless(self, self.within_reach(with_incomplete=True))
        self.readers.serve(len(self._table.ready), self)

    def once_closed(self, read: CountedRead[Any], spare: int) -> int | None:
        if not read.small or (read.awaits_incomplete and self._table.incomplete):
            return None
        if self.writers.waiting:
            self.serve(self.writers)
        if self.writers.woken or (not spare and self.within_reach(read.awaits_incomplete)):
            return None
        return spare

    def after_close(self) -> None:
        self._expire(list(self._table.incomplete) if self.closure.cancelled else [])

"""A keyed join: a key is ready once every component has a value.

Invariants:
- Every part that went in is delivered, discarded or reported, exactly once.
- A waiting insert's `want` is the number of new keys it would bring now, and it does not fit.
- After a close, no take waits for more keys than could ever become ready.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

from aioflow._base import arguments
from aioflow._base.statistics import KeyedStatistics
from aioflow._elements.casting import Array
from aioflow._memory.barrier.lines import Inserts, Takes, WaitingInsert
from aioflow._memory.barrier.table import NEW, JoinTable, Rows
from aioflow._memory.expiry import Expiry
from aioflow._memory.loan import PipelineLoans
from aioflow._memory.storage import MemoryStorage
from aioflow._objects.barrier import BarrierSettings, Taken, TakenBatch, given_twice, too_many_keys
from aioflow._objects.expiry import Expired, expired
from aioflow._waiting.counted_line import CountedRead
from aioflow._waiting.line import Line
from aioflow._waiting.seam import LoanTerms


class Located(NamedTuple):
    """The keys of an `insert_many` that go in, and their slots."""

    keys: list[Hashable]
    slots: Array
    rows: list[int] | None
    """Their rows in the batch, if some may have been dropped."""


class BarrierRules(MemoryStorage[KeyedStatistics]):
    settings: BarrierSettings
    writers: Inserts
    readers: Takes

    def __init__(self, settings: BarrierSettings) -> None:
        super().__init__(settings, Inserts(), Takes())
        self.expiry = Expiry(self.label, settings.options, self._expire, self._forgotten)
        self.timers = self.expiry.timers
        self.schema = settings.schema
        self._capacity = self.max_size or inf
        self._table = JoinTable(self.schema)
        self._total_in = self._total_out = self._leased = self._dropped = 0
        self.pipeline_loans = PipelineLoans()

    def apply_capacity(self, capacity: int | None) -> None:
        self._capacity = capacity or inf
        for write in [write for write in self.writers.waiting if write.want > self._capacity]:
            self.writers.fail(write, too_many_keys(self.label, write.want, self._capacity))
        self.settle()

    # Writing

    def can_put(self, place: int, key: Hashable) -> bool:
        """Refuse a part that can never go in. Return whether it need not wait."""
        cost = self._cost(key, place, 1)
        if cost is None:
            raise given_twice(self.schema, place, key)
        return self._has_room(cost)

    def can_put_many(self, place: int, keys: list[Hashable]) -> Located | None:
        """As `can_put`. Return where the parts go, if they need not wait."""
        located = self.locate(place, keys)
        return located if self._has_room(int(np.count_nonzero(located.slots == NEW))) else None

    def _cost(self, key: Hashable, place: int, times: int) -> int | None:
        """As the table's, unless parts that are repeated or late are dropped."""
        memory = self.expiry.memory
        if memory is None:
            return self._table.cost(key, place, times)
        return int(key not in memory and key not in self._table.incomplete)

    def _is_repeat(self, place: int, key: Hashable) -> bool:
        memory = self.expiry.memory
        return memory is not None and (key in memory or self._table.has(place, key))

    def _has_room(self, new_keys: int) -> bool:
        if self.closure.cancelled or (self.closure.closed and new_keys):
            raise self.closure.refused_write()
        if new_keys > self._capacity:
            raise too_many_keys(self.label, new_keys, self._capacity)
        self.guard()
        return not new_keys or new_keys <= self._room() - self.writers.held

    def locate(self, place: int, keys: list[Hashable]) -> Located:
        rows = None
        try:
            if self.expiry.memory is not None:
                firsts = {key: row for row, key in reversed(list(enumerate(keys)))}
                rows = sorted(row for key, row in firsts.items() if not self._is_repeat(place, key))
                keys = [keys[row] for row in rows]
            slots = self._table.locate(place, keys)
        except TypeError:
            for key in keys:
                arguments.key(self.label, key)
            raise
        if slots is None:
            if self.closure.cancelled:
                raise self.closure.refused_write()
            clashes = (k for k, n in Counter(keys).items() if self._table.cost(k, place, n) is None)
            raise given_twice(self.schema, place, next(clashes))
        return Located(keys, slots, rows)

    def plan(self, write: WaitingInsert) -> None:
        """Refuse an insert that can never go in, or work out the room that it needs."""
        place, keys = write.component, write.listed
        if len(keys) == 1:
            arguments.key(self.label, keys[0])
            self.can_put(place, keys[0])
        else:
            self.can_put_many(place, keys)
        write.keys = Counter(keys)
        write.costs = {key: self._cost(key, place, n) or 0 for key, n in write.keys.items()}
        write.want = sum(write.costs.values())
        write.urgent = not write.want

    def insert(self, place: int, key: Hashable, cell: object) -> None:
        known = key in self._table.incomplete
        if self._is_repeat(place, key):
            self._dropped += 1
        elif self._table.insert(place, key, cell):
            self._completed((key,))
        elif not known:
            self.expiry.start((key,))
        self._recount((key,))
        self.settle()

    def insert_many(self, place: int, located: Located, block: Array) -> None:
        keys, slots, rows = located
        if rows is not None:
            self._dropped += len(block) - len(rows)
            block = block[rows]
        completed, started = self._table.insert_many(place, keys, slots, block)
        self._completed(completed)
        self.expiry.start(started)
        self._recount(keys)
        self.settle()

    def _completed(self, keys: Sequence[Hashable]) -> None:
        self._total_in += len(keys)
        self.expiry.stop(keys)
        self.expiry.remember(keys)

    def _forgotten(self, keys: list[Hashable]) -> None:
        self._recount(keys)
        self.settle()

    def _recount(self, keys: Iterable[Hashable]) -> None:
        """Count afresh what the waiting inserts of these keys need."""
        writers = self.writers
        if not writers.by_key or (self._table.width == 1 and self.expiry.memory is None):
            return
        wants: dict[WaitingInsert, int] = {}
        for key in keys:
            for write in list(writers.by_key.get(key, ())):
                cost = self._cost(key, write.component, write.keys[key])
                if cost is None:
                    wants.pop(write, None)
                    writers.fail(write, given_twice(self.schema, write.component, key))
                elif cost != write.costs[key]:
                    wants[write] = wants.get(write, write.want) + cost - write.costs[key]
                    write.costs[key] = cost
        for write, want in wants.items():
            if want > self._capacity:
                writers.fail(write, too_many_keys(self.label, want, self._capacity))
            else:
                writers.recount(write, want, slot=False, urgent=not want)

    # Removing

    def can_take(self, count: int) -> bool:
        """Whether a take need not wait."""
        self.guard()
        return not self.readers.waiting and self.spare() >= count

    def take(self) -> Taken:
        index, key, cells = self._table.pop()
        self._total_out += 1
        self.settle()
        return Taken(index, key, self.schema.pack(cells))

    def take_many(self, count: int) -> TakenBatch:
        indices, keys, blocks = self._table.pop_many(count)
        self._total_out += count
        self.settle()
        return TakenBatch(indices, keys, self.schema.pack(blocks))

    def borrow(self, count: int, terms: LoanTerms) -> tuple[list[int], Rows]:
        """Return the ranks that the table keeps for the keys, and a copy of them."""
        borrowed = self._table.borrow(count)
        self._leased += count
        self.pipeline_loans.count(count, terms)
        self.settle()
        return borrowed

    def acknowledge(self, borrowed: list[int]) -> None:
        self._leased -= len(borrowed)
        self._total_out += len(borrowed)
        self._table.forget(borrowed)
        self.settle()

    def put_back(self, borrowed: list[int], failure: Exception | None) -> None:
        self._leased -= len(borrowed)
        self._table.take_back(borrowed)
        self.settle()

    def drop_key(self, key: Hashable) -> bool:
        self.guard()
        return key in self._table.incomplete and bool(self._drop([key]))

    def _drop(self, keys: list[Hashable]) -> list[Expired]:
        dropped = [expired(key, self.schema.names, self._table.drop(key)) for key in keys]
        self.expiry.stop(keys)
        self._recount(keys)
        self.settle()
        return dropped

    def _expire(self, keys: list[Hashable]) -> None:
        self.expiry.remember(keys)
        self.call_back(self.expiry.count(self._drop(keys)))

    # Counting

    def statistics(self) -> KeyedStatistics:
        ready, incomplete = len(self._table.ready), len(self._table.incomplete)
        counts = self.counts(ready, self._total_in, self._total_out)
        return KeyedStatistics(
            *counts, incomplete, self.expiry.total, leased=self._leased, dropped=self._dropped
        )

    def leftovers(self) -> int:
        return len(self._table.ready) + len(self._table.incomplete) + self._leased

    def spare(self) -> int:
        return len(self._table.ready) - self.readers.held

    def _room(self) -> float:
        unclaimed = 0 if self.readers.waiting else self.spare()
        leased = self._leased - self.pipeline_loans.rows + self.readers.held_in_room
        return self._capacity - len(self._table.incomplete) - unclaimed - leased

    def within_reach(self, with_incomplete: bool) -> int:
        """Return the most keys that a take on the closed barrier could ever get."""
        # An error must wake everyone, however long a lease's block takes.
        may_return = (
            self._leased - self.pipeline_loans.unawaited if self.closure.reason is None else 0
        )
        incomplete = len(self._table.incomplete) if with_incomplete else 0
        return len(self._table.ready) + incomplete + may_return + self.writers.rows

    # Serving

    def settle(self) -> None:
        if self.readers.waiting:
            self.serve(self.readers)
        if self.writers.waiting:
            self.serve(self.writers)
            if self.readers.waiting and self.closure.closed:  # its last writer may have gone
                self.serve(self.readers)
        if self.closure.closed and not self.writers.count():
            self.readers.tell_flushers()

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
        self.call_back(
            self.expiry.count(
                self._drop(list(self._table.incomplete) if self.closure.cancelled else [])
            )
        )

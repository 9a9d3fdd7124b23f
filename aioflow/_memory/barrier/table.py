"""A barrier's storage: one numpy array per component, with a row ("slot") for each key."""

import heapq
import struct
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress, repeat
from typing import Any

import numpy as np

from aioflow._elements.casting import Array
from aioflow._elements.component import object_array
from aioflow._elements.schema import Schema

_SLOT_BITS = 32
_SLOT_MASK = (1 << _SLOT_BITS) - 1
_LAST_ARRIVAL = 1 << 30
_KEPT_BYTES = 1 << 22
NEW = -1
Rows = tuple[Array, list[Hashable], list[Array]]
"""Insertion indices, keys, and a block for each component."""


def _int_array(numbers: Iterable[int], count: int) -> Array:
    """As `np.fromiter`, which takes up to twice as long."""
    array = np.empty(count, np.int64)
    struct.pack_into(f"{count}q", array.data, 0, *numbers)
    return array


def _scatter(column: Array, slots: Array, block: Array) -> None:
    if column.ndim > 1 and block.size and block.flags.c_contiguous and not column.dtype.hasobject:
        row = f"V{column.strides[0]}"  # as single items, rows are copied faster
        column, block = np.ndarray(len(column), row, column), np.ndarray(len(block), row, block)
    column[slots] = block


class JoinTable:
    """Joins parts by key, and gives complete keys out in order of first insertion.

    Full arrays grow eightfold up to 4 MB. Above that they double, and shrink once 3/4 is free.
    """

    def __init__(self, schema: Schema) -> None:
        self._components = schema.components
        self.width = schema.width
        self.incomplete: dict[Hashable, int] = {}
        self.ready: list[int] = []
        """A heap of ranks: a key's number in order of arrival, above its slot."""
        self._borrowed: dict[int, list[int]] = {}
        """The ranks of each loan, by the id of that list. Its keys keep their slots."""
        self._columns = [component.empty(0) for component in self._components]
        self._boxed = [c for c, column in enumerate(self._columns) if column.dtype.hasobject]
        self._keys: Array = np.empty(0, object)
        self._ranks: Array = np.empty(0, np.int64)
        self._indices: Array = np.empty(0, np.int64)
        self._missing: Array = np.empty(0, np.int64)
        self._present: list[Array] = [np.zeros(1, bool) for _ in self._columns]
        """Each ends in one more False, which is where `NEW` points."""
        self._free: list[int] = []
        self._arrivals = self._index = 0
        slot_bytes = 100 + sum(component.row_bytes for component in self._components)
        self._kept = _KEPT_BYTES // slot_bytes

    def cost(self, key: Hashable, component: int, times: int) -> int | None:
        """Count the new keys that giving a part `times` in a row brings; None if it would clash."""
        if self.width == 1:
            return times
        slot = self.incomplete.get(key)
        if slot is None:
            return 1 if times == 1 else None
        if self._present[component][slot] or times > (2 if self._missing[slot] == 1 else 1):
            return None
        return times - 1

    def has(self, component: int, key: Hashable) -> bool:
        return bool(self._present[component][self.incomplete.get(key, NEW)])

    def locate(self, component: int, keys: list[Hashable]) -> Array | None:
        """Return the slot of each key, or `NEW`; None if any part would clash."""
        if self.width == 1:
            hash(tuple(keys))
            return np.full(len(keys), NEW)
        slots = self._slots_of(keys)
        if len(set(keys)) == len(keys):
            return None if np.count_nonzero(self._present[component].take(slots)) else slots
        times: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            times[key] = times.get(key, 0) + 1
            if self.cost(key, component, times[key]) is None:
                return None
            if times[key] == 2:  # its first row completes the key, and this one starts it afresh
                slots[row] = NEW
        return slots

    def _slots_of(self, keys: list[Hashable]) -> Array:
        return _int_array(map(self.incomplete.get, keys, repeat(NEW)), len(keys))

    def insert(self, component: int, key: Hashable, cell: object) -> bool:
        """Store a part that does not clash. Return whether its key is now complete."""
        slot = self.incomplete.get(key)
        if slot is None:
            self._make_room(1)
            slot = self.incomplete[key] = self._free.pop()
            self._keys[slot], self._indices[slot] = key, self._index
            self._ranks[slot] = self._arrivals << _SLOT_BITS | slot
            self._arrivals += 1
            self._index += 1
            missing = self.width - 1
        else:
            missing = self._missing.item(slot) - 1
        self._columns[component][slot] = cell
        self._present[component][slot] = True
        self._missing[slot] = missing
        if not missing:
            del self.incomplete[key]
            heapq.heappush(self.ready, self._ranks.item(slot))
        return not missing

    def insert_many(
        self, component: int, keys: list[Hashable], slots: Array, block: Array
    ) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
        """Store parts at the slots from `locate`. Return the keys completed, and those started."""
        fresh = slots == NEW
        count = int(np.count_nonzero(fresh))
        started: Sequence[Hashable] = ()
        if count:
            if self._make_room(count):
                slots = self._slots_of(keys)
            started = keys if count == len(keys) else list(compress(keys, fresh.tobytes()))
            claimed = self._free[-count:]
            del self._free[-count:]
            new = slots[fresh] = _int_array(claimed, count)
            self._keys[new], self._indices[new] = object_array(started), self._index
            self._ranks[new] = np.arange(self._arrivals, self._arrivals + count) << _SLOT_BITS | new
            self._missing[new] = self.width
            self._arrivals += count
            self._index += 1
        _scatter(self._columns[component], slots, block)
        self._present[component][slots] = True
        missing = self._missing[slots] = self._missing[slots] - 1
        done = slots[missing == 0]
        completed: list[Hashable] = []
        if len(done):
            ranks = self._ranks[done]
            ranks.sort()
            if len(ranks) * 8 >= len(self.ready):
                self.ready += ranks.tolist()
                self.ready.sort()  # a sorted list is a heap
            else:
                deque(map(heapq.heappush, repeat(self.ready), ranks.tolist()), 0)
            if self.width == 1:
                return keys, ()
            completed = keys if len(done) == len(keys) else self._keys[done].tolist()
            deque(map(self.incomplete.pop, completed), 0)
        if count:
            self.incomplete.update(zip(started, claimed, strict=True))
        return completed, started

    def pop(self) -> tuple[int, Hashable, list[Any]]:
        slot = heapq.heappop(self.ready) & _SLOT_MASK
        cells = [self._cell(component, slot) for component in range(self.width)]
        row = self._indices.item(slot), self._keys[slot], cells
        self._release(slot, [slot])
        return row

    def pop_many(self, count: int) -> Rows:
        slots = _int_array(self._next_ranks(count), count) & _SLOT_MASK
        rows = self._copy(slots)
        self._release(slots, slots.tolist())
        return rows

    def borrow(self, count: int) -> tuple[list[int], Rows]:
        ranks = self._next_ranks(count)
        self._borrowed[id(ranks)] = ranks
        return ranks, self._copy(_int_array(ranks, count) & _SLOT_MASK)

    def forget(self, borrowed: list[int]) -> None:
        slots = _int_array(self._borrowed.pop(id(borrowed)), len(borrowed)) & _SLOT_MASK
        self._release(slots, slots.tolist())

    def take_back(self, borrowed: list[int]) -> None:
        for rank in self._borrowed.pop(id(borrowed)):
            heapq.heappush(self.ready, rank)

    def _next_ranks(self, count: int) -> list[int]:
        ready = self.ready
        if count * 8 >= len(ready):
            ready.sort()
            ranks = ready[:count]
            del ready[:count]
        else:
            ranks = list(map(heapq.heappop, repeat(ready, count)))
        return ranks

    def _copy(self, slots: Array) -> Rows:
        blocks = [column.take(slots, axis=0, mode="clip") for column in self._columns]
        return self._indices[slots], self._keys[slots].tolist(), blocks

    def drop(self, key: Hashable) -> dict[int, Any]:
        """Remove an incomplete key, and return its parts by position."""
        slot = self.incomplete.pop(key)
        parts = {c: self._cell(c, slot) for c in range(self.width) if self._present[c][slot]}
        self._release(slot, [slot])
        return parts

    def _cell(self, component: int, slot: int) -> Any:
        cell = self._columns[component][slot]
        return self._components[component].copy(cell) if self._components[component].fixed else cell

    def _release(self, slots: Array | int, listed: list[int]) -> None:
        self._keys[slots] = None
        for present in self._present:
            present[slots] = False
        for component in self._boxed:
            self._columns[component][slots] = None
        self._free += listed
        total = len(self._keys)
        if total > self._kept and len(self._free) * 4 > total * 3:
            self._resize(max(self._kept, 2 * (total - len(self._free))))

    def _make_room(self, count: int) -> bool:
        """Have `count` slots free. Return whether that moved the keys to other slots."""
        if count <= len(self._free) and self._arrivals < _LAST_ARRIVAL:
            return False
        used = len(self._keys) - len(self._free)
        self._resize(max(used + count, 2 * used, min(8 * (used + count), self._kept)))
        return True

    def _resize(self, total: int) -> None:
        """Move the keys to the first slots of new arrays, renumbered in order of arrival."""
        waiting = np.fromiter(self.incomplete.values(), np.int64)
        complete = np.fromiter(chain(self.ready, *self._borrowed.values()), np.int64)
        ranks = np.sort(np.concatenate([self._ranks[waiting], complete]))
        old, used = ranks & _SLOT_MASK, len(ranks)

        def moved(array: Array, make: Any = np.empty, rows: int = total) -> Array:
            new: Array = make((rows, *array.shape[1:]), array.dtype)
            array.take(old, axis=0, out=new[:used], mode="clip")
            return new

        self._columns = [moved(column) for column in self._columns]
        self._present = [moved(present, np.zeros, total + 1) for present in self._present]
        self._keys, self._indices = moved(self._keys), moved(self._indices)
        self._missing = moved(self._missing)
        self._ranks = np.arange(total, dtype=np.int64) * ((1 << _SLOT_BITS) + 1)
        waiting = np.flatnonzero(self._missing[:used])
        self.incomplete = dict(zip(self._keys[waiting].tolist(), waiting.tolist(), strict=True))
        for some in (self.ready, *self._borrowed.values()):
            some[:] = self._ranks[np.searchsorted(ranks, sorted(some))].tolist()
        self._free = list(range(total - 1, used - 1, -1))
        self._arrivals = used

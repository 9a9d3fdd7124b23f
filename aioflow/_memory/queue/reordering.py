"""The buffers of the priority queue and the shuffle queue."""

import heapq
import itertools
import random
from collections.abc import Iterable
from typing import Any

from aioflow._elements.ranking import check_rank, plain_ranks
from aioflow._elements.schema import Schema
from aioflow._memory.queue.buffers import Borrowed, Buffer
from aioflow._memory.queue.entries import Entry


class HeapBuffer(Buffer):
    """Smallest first component first, ties in order of arrival."""

    gathers = False

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        heap: list[tuple[Any, int, Any]] = []
        arrivals = itertools.count()
        self._heap, self._arrivals = heap, arrivals
        self.check = self._ranked
        self.push = lambda row: heapq.heappush(heap, (row[0], next(arrivals), row[1]))
        self.pop = self._unpacking(lambda: heapq.heappop(heap)[2])

    def _ranks(self, priorities: Iterable[Any]) -> list[Any]:
        """Check them. They must compare with each other, and with those in the heap."""
        first = self._heap[:1]  # another thread may empty it
        peer = first[0][0] if first else self.entries.any_rank()
        what, ranks = f"{self.schema.label}: priority", []
        for priority in priorities:
            peer = check_rank(what, priority, peer)
            ranks.append(peer)
        return ranks

    def _ranked(self, value: object) -> tuple[Any, Any]:
        if not self.schema.typed:
            return self._ranks([self.schema.priority_of(value)])[0], value
        cells = self.schema.check(value)
        priority = self.schema.components[0].copy(cells[0])
        return self._ranks([priority])[0], self._packer.pack(cells)

    def check_many(self, values: object) -> tuple[int, Any]:
        if not self.schema.typed:
            count, rows = super().check_many(values)
            return count, (self._ranks(map(self.schema.priority_of, rows)), rows)
        blocks = self.schema.check_many(values)
        ranks = plain_ranks(blocks[0]) or self._ranks(blocks[0].copy())
        return len(ranks), (ranks, self._packer.pack_many(blocks))

    def extend(self, rows: Any, start: int, stop: int) -> None:
        ranks, packed = rows
        for row in zip(ranks[start:stop], self._arrivals, packed[start:stop], strict=False):
            heapq.heappush(self._heap, row)

    def take(self, count: int) -> Any:
        return [heapq.heappop(self._heap) for _ in range(count)]

    def elements(self, taken: Any) -> list[Any]:
        return super().elements([row[2] for row in taken])

    def batch(self, taken: Any) -> Any:
        return super().batch([row[2] for row in taken])

    def restore(self, borrowed: Borrowed) -> None:
        """A row's place is its rank, so a more urgent one that came meanwhile stays ahead."""
        self.add(borrowed.entries)
        for row in borrowed.taken:
            heapq.heappush(self._heap, row)

    def new_entries(self, elements: list[Any]) -> list[Entry]:
        priorities = map(self.schema.priority_of, elements)
        return list(map(Entry, elements, self._ranks(priorities)))

    def give_places(self, entries: list[Entry], size: int) -> None:
        for entry, arrival in zip(entries, self._arrivals, strict=False):
            entry.arrival = arrival

    def _comes_first(self, entry: Entry) -> bool:
        return not self._heap or (entry.rank, entry.arrival) < self._heap[0][:2]

    def _as_entries(self, first_number: int, taken: Any) -> list[Entry]:
        pairs = zip(self.elements(taken), taken, strict=True)
        return [Entry(element, rank, arrival) for element, (rank, arrival, _) in pairs]


class ShuffleBuffer(Buffer):
    """Each row is equally likely to come out next."""

    gathers = False

    def __init__(self, schema: Schema, seed: int | None) -> None:
        super().__init__(schema)
        self._rows: list[Any] = []
        self._draw_bits = random.Random(seed).getrandbits
        self.push, self.pop = self._rows.append, self._unpacking(lambda: self.take(1)[0])

    def extend(self, rows: Any, start: int, stop: int) -> None:
        self._rows += rows[start:stop]

    def give_places(self, entries: list[Entry], size: int) -> None:
        """They have none: each joins the others when it is due."""

    def add_delayed(self, entries: list[Entry]) -> None:
        elements = [entry.element for entry in entries]
        self._rows += elements if self.check is None else map(self.check, elements)

    def take(self, count: int) -> Any:
        """It draws what `randrange` would, at a third of the cost. Seeded orders depend on that."""
        rows, size = self._rows, len(self._rows)
        left = size - count
        while size > left:
            bits = size.bit_length()
            until = max(left, (1 << bits - 1) - 1)  # from there on, a place has fewer bits
            for place in map(self._draw_bits, itertools.repeat(bits)):
                if place < size:
                    size -= 1
                    rows[place], rows[size] = rows[size], rows[place]
                    if size == until:
                        break
        taken = rows[left:][::-1]
        del rows[left:]
        return taken

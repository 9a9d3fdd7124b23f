"""Elements that a queue must know one by one, and the heap that keeps them in order."""

import heapq
from typing import Any

from aioflow._objects.queue_settings import UniqueKey


class Entry:
    """An element with its place, which is its `rank` and then its `arrival`."""

    __slots__ = ("arrival", "attempts", "element", "is_in_heap", "key", "rank")

    def __init__(self, element: object, rank: Any = 0, arrival: float = 0) -> None:
        self.element: Any = element
        self.rank, self.arrival = rank, arrival
        self.attempts = 0
        """How many of its leases have failed, if the queue counts them."""
        self.key: UniqueKey | None = None
        self.is_in_heap = False


class EntryHeap:
    """Entries by their places. One that is removed is only marked, and never comes back."""

    def __init__(self) -> None:
        self._heap: list[tuple[Any, float, Entry]] = []
        self._removed = 0

    def __len__(self) -> int:
        return len(self._heap) - self._removed

    def first(self) -> Entry:
        return self._heap[0][2]

    def any_rank(self) -> Any:
        """Return None if it is empty. Another thread may be changing it."""
        return next((item[0] for item in self._heap[:1]), None)

    def push(self, entry: Entry) -> None:
        entry.is_in_heap = True
        heapq.heappush(self._heap, (entry.rank, entry.arrival, entry))

    def pop(self) -> Entry:
        entry = heapq.heappop(self._heap)[2]
        entry.is_in_heap = False
        if self._removed:
            self._clear_out()
        return entry

    def remove(self, entries: list[Entry]) -> None:
        for entry in entries:
            entry.is_in_heap, entry.element = False, None
        self._removed += len(entries)
        self._clear_out()

    def _clear_out(self) -> None:
        """Leave no marked entry at the front, and fewer of them than of the others."""
        if 2 * self._removed >= len(self._heap):
            self._heap, self._removed = [item for item in self._heap if item[2].is_in_heap], 0
            heapq.heapify(self._heap)
        while self._removed and not self.first().is_in_heap:
            heapq.heappop(self._heap)
            self._removed -= 1

"""A staging map's storage: its entries, their bytes, and which complete key is next."""

import heapq
from collections.abc import Container, Hashable, Sequence
from typing import Any


class Entry:
    """One key's parts and their sizes, by position."""

    rank: Any = None
    """Its place among the keys of an ordered map."""
    completed = 0
    """Its number in order of completion, from 1."""
    listed = False
    peeked = False
    overdue = False

    def __init__(
        self, key: Hashable, parts: dict[int, Any], sizes: dict[int, int], nbytes: int
    ) -> None:
        self.key = key
        self.parts = parts
        self.sizes = sizes
        self.nbytes = nbytes


class MapStore:
    def __init__(self, width: int) -> None:
        self.width = width
        self.complete: dict[Hashable, Entry] = {}
        self.partial: dict[Hashable, Entry] = {}
        self.nbytes = 0
        self.completions = 0
        self._heap: list[tuple[Any, int, Entry]] | None = None
        """Complete keys in reading order, and some that have gone. Made for the first reader."""
        self._ties = 0

    def add(self, new: Entry) -> None:
        """Store parts that do not clash."""
        self.nbytes += new.nbytes
        entry = new
        if len(new.parts) < self.width:
            entry = self.partial.setdefault(new.key, new)
            if entry is not new:
                entry.parts |= new.parts
                entry.sizes |= new.sizes
                entry.nbytes += new.nbytes
            if len(entry.parts) < self.width:
                return
            del self.partial[new.key]
        if not entry.completed:  # a reply that was kept aside has its number
            entry.completed = self.completions = self.completions + 1
        self.complete[entry.key] = entry
        if self._heap is not None:
            self.offer(entry)

    def take(self, entry: Entry, places: Sequence[int]) -> list[Any]:
        """Remove parts of a complete key, and the key with its last part."""
        cells = []
        for place in places:
            cells.append(entry.parts.pop(place))
            size = entry.sizes.pop(place)
            entry.nbytes -= size
            self.nbytes -= size
        if not entry.parts:
            del self.complete[entry.key]
            if self._heap is not None:
                self._tidy(self._heap)
        return cells

    def drop(self, key: Hashable) -> dict[int, Any]:
        entry = self.partial.pop(key, None) or self.complete.pop(key)
        parts, entry.parts = entry.parts, {}
        self.nbytes -= entry.nbytes
        if self._heap is not None:
            self._tidy(self._heap)
        return parts

    def _tidy(self, heap: list[tuple[Any, int, Entry]]) -> None:
        if len(heap) > 2 * len(self.complete):
            heap[:] = [item for item in heap if item[2].parts]
            heapq.heapify(heap)

    def offer(self, entry: Entry) -> None:
        """Make a complete key a candidate for `first` again."""
        if self._heap is not None and not entry.listed:
            entry.listed = True
            rank = entry.completed if entry.rank is None else entry.rank
            self._ties += 1
            heapq.heappush(self._heap, (rank, self._ties, entry))

    def first(self, claimed: Container[Hashable]) -> Entry | None:
        """Return the oldest, or smallest, unclaimed key. Claimed ones must be offered anew."""
        if self._heap is None:
            self._heap = []
            for entry in self.complete.values():
                self.offer(entry)
        while self._heap:
            entry = self._heap[0][2]
            if entry.parts and entry.key not in claimed:
                return entry
            heapq.heappop(self._heap)
            entry.listed = False
        return None

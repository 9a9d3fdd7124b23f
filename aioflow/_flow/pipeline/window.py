"""The items that a step is working on, and the order in which they leave it.

Markers are no part of a window's length, or they could keep out an item that another waits for.
"""

from collections import deque
from collections.abc import Iterable

from aioflow._flow.pipeline.item import Item, Marker


class OrderedWindow:
    """Moves finished items to `output` in the order in which they were added."""

    def __init__(self, output: deque[Item]) -> None:
        self._output = output
        self._items: deque[Item] = deque()
        self._withheld: dict[Item, list[Item]] = {}
        self._marker_count = 0

    def __len__(self) -> int:
        return len(self._items) - self._marker_count

    def add(self, items: Iterable[Item]) -> None:
        self._items.extend(items)

    def add_marker(self, marker: Item) -> None:
        self._items.append(marker)
        self._marker_count += 1

    def next_out(self) -> Item | None:
        """Return the item that all the others must wait for, if there is one."""
        return self._items[0] if self._items else None

    def give(self, item: Item, results: list[Item]) -> None:
        """Pass on something that was made from an unfinished item, in that item's turn."""
        if item is self._items[0]:
            self._output.extend(results)
        else:
            self._withheld.setdefault(item, []).extend(results)

    def finish(self, finished: list[Item]) -> None:
        for item in finished:
            item.finished_in = self
        items, output, withheld = self._items, self._output, self._withheld
        while items:
            item = items[0]
            if withheld and item in withheld:
                output.extend(withheld.pop(item))
            if item.finished_in is not self:
                if type(item) is not Marker:
                    return
                self._marker_count -= 1
            items.popleft()
            if not item.is_dropped:
                output.append(item)


class UnorderedWindow:
    """Moves items to `output` as they finish. A marker still waits for those before it."""

    def __init__(self, output: deque[Item]) -> None:
        self._output = output
        self._items: set[Item] = set()
        self._markers: deque[tuple[Item, set[Item]]] = deque()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, items: Iterable[Item]) -> None:
        self._items.update(items)

    def add_marker(self, marker: Item) -> None:
        """Markers that wait for the same items come out together, so one of each kind will do."""
        distinct = {(each, len(waits_for)): (each, waits_for) for each, waits_for in self._markers}
        self._markers = deque([*distinct.values(), (marker, self._items.copy())])

    def next_out(self) -> Item | None:
        return None

    def give(self, item: Item, results: list[Item]) -> None:
        self._output.extend(results)

    def finish(self, finished: list[Item]) -> None:
        self._items.difference_update(finished)
        self._output.extend([item for item in finished if not item.is_dropped])
        for _, waits_for in self._markers:
            waits_for.difference_update(finished)
        while self._markers and not self._markers[0][1]:
            self._output.append(self._markers.popleft()[0])

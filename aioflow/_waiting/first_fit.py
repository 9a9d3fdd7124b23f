"""Find the oldest item whose size is within a bound, without looking at the others."""

from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")


class FirstFit(Generic[T]):
    """A tree of minima over items in order of arrival. Each operation is logarithmic."""

    def __init__(self) -> None:
        self._places: dict[T, int] = {}
        self._rebuild({})

    def _rebuild(self, sizes: dict[T, float]) -> None:
        leaves = self._leaves = 2 << len(sizes).bit_length()
        self._items: list[T | None] = list(sizes)
        self._places = {item: place for place, item in enumerate(sizes)}
        tree = self._tree = [inf] * leaves + list(sizes.values()) + [inf] * (leaves - len(sizes))
        while leaves > 1:
            level = tree[leaves : 2 * leaves]
            tree[leaves // 2 : leaves] = map(min, level[::2], level[1::2])
            leaves //= 2

    def put(self, item: T, size: float) -> None:
        """Add an item at the back, or change its size in place. Infinity hides it."""
        place = self._places.get(item)
        if place is None:
            if len(self._items) == self._leaves:
                self._rebuild({i: self._tree[self._leaves + p] for i, p in self._places.items()})
            place = self._places[item] = len(self._items)
            self._items.append(item)
        self._set(self._leaves + place, size)

    def discard(self, item: T) -> None:
        place = self._places.pop(item, None)
        if place is not None:
            self._items[place] = None
            self._set(self._leaves + place, inf)
            if not self._places and self._leaves > 64:
                self._rebuild({})

    def _set(self, node: int, size: float) -> None:
        tree = self._tree
        while node and tree[node] != size:
            tree[node] = size
            if tree[node ^ 1] < size:
                size = tree[node ^ 1]
            node >>= 1

    def first(self, bound: float) -> T | None:
        tree, node, leaves = self._tree, 1, self._leaves
        if tree[1] > bound or tree[1] == inf:
            return None
        while node < leaves:
            node *= 2
            if tree[node] > bound or tree[node] == inf:
                node += 1
        return self._items[node - leaves]

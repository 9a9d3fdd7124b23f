"""What a step holds: a slot for each item, from when it takes it until its results are taken."""

from collections import OrderedDict, deque
from collections.abc import Callable

from aioflow._flow.pipeline.item import Item, Marker
from aioflow._workers.calls import Call


class Slot(Call):
    """An item's place in a step, and the step's first call for it."""

    __slots__ = ("is_finished", "item", "results")

    def __init__(self, item: Item) -> None:
        self.argument, self.context, self.error, self.is_awaitable = item.value, None, None, False
        self.item = item
        self.results: list[Item] = []
        """Those that wait to be taken: at most one, or for a `flat_map` a few."""
        self.is_finished = False


class Window:
    """Gives results in the order of the items. `on_room` hears of a slot that gave none."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        self.slots: OrderedDict[Slot, None] = OrderedDict()
        self.last_taken_from: Slot | None = None
        self._on_room = on_room

    def add(self, slot: Slot) -> None:
        self.slots[slot] = None

    def add_marker(self, marker: Item) -> None:
        slot = Slot(marker)
        slot.results.append(marker)
        slot.is_finished = True
        self.slots[slot] = None

    def give(self, slot: Slot, result: Item) -> None:
        slot.results.append(result)

    def finish(self, slot: Slot) -> None:
        slot.is_finished = True

    def take(self) -> Item | None:
        while self.slots:
            slot = next(iter(self.slots))
            if slot.results:
                return self._take_from(slot)
            if not slot.is_finished:
                return None
            self._drop(slot)
        return None

    def _take_from(self, slot: Slot) -> Item:
        self.last_taken_from = slot
        result = slot.results.pop(0)
        if slot.is_finished and not slot.results:
            del self.slots[slot]
        return result

    def _drop(self, slot: Slot) -> None:
        del self.slots[slot]
        self._on_room()


class UnorderedWindow(Window):
    """Gives results as they come. A marker still waits for all that came before it."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        super().__init__(on_room)
        self._ready: deque[Slot] = deque()
        """A slot for each result."""
        self._markers = 0

    def add_marker(self, marker: Item) -> None:
        super().add_marker(marker)
        self._markers += 1

    def give(self, slot: Slot, result: Item) -> None:
        slot.results.append(result)
        self._ready.append(slot)

    def finish(self, slot: Slot) -> None:
        slot.is_finished = True
        if not slot.results:
            self._drop(slot)

    def take(self) -> Item | None:
        if self._markers and type((oldest := next(iter(self.slots))).item) is Marker:
            self._markers -= 1
            return self._take_from(oldest)
        return self._take_from(self._ready.popleft()) if self._ready else None

"""What the source and every running step have in common."""

from collections import deque

from aioflow._base.arguments import brief
from aioflow._base.exceptions import add_note
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item, Marker
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.steps import label_of


class Stage:
    """Its attributes and methods are those of `engine.StageLike`."""

    def __init__(self, engine: Engine, tally: Tally) -> None:
        self.engine, self.ledger, self.tally = engine, engine.ledger, tally
        self.label = label_of(tally.name)
        self.ready: deque[Item] = deque()

    def collect(self) -> None:
        pass

    def fill(self) -> None:
        raise NotImplementedError

    def room(self) -> int:
        """Count the items that it would take now."""
        return 0

    def halt(self) -> None:
        pass

    def close(self) -> None:
        pass

    def blame(self, item: Item, error: Exception) -> None:
        """End the run. That comes first, so that the run does not read the item again."""
        self.engine.fail(error)
        self.ledger.put_back(item.loans, error)
        add_note(error, f"In pipeline {self.label}, on the item {brief(item.value)}")


class KeepingStage(Stage):
    """A step that calls no `fn`. It takes items while at most `most_ahead` of its results wait."""

    def __init__(self, engine: Engine, name: str, upstream: Stage, most_ahead: int) -> None:
        super().__init__(engine, Tally(name))
        self._input, self._most_ahead = upstream.ready, most_ahead
        self.is_paused = False

    def fill(self) -> None:
        items, ready, most_ahead = self._input, self.ready, self._most_ahead
        while len(ready) <= most_ahead and not self.is_paused:
            if not items:
                self.on_waiting()
                return
            item = items.popleft()
            if type(item) is Marker:
                self.flush(item)
                ready.append(item)
            else:
                self.add(item)

    def room(self) -> int:
        return self.missing() if len(self.ready) <= self._most_ahead else 0

    def missing(self) -> int:
        """Count the items that it can take before it must pass something on."""
        raise NotImplementedError

    def add(self, item: Item) -> None:
        raise NotImplementedError

    def flush(self, marker: Item) -> None:
        """Pass on what it keeps."""
        raise NotImplementedError

    def on_waiting(self) -> None:
        """Hear that it has room, and that no item is there."""

"""What the source and every running step have in common."""

from collections import deque

from aioflow._base.arguments import brief
from aioflow._base.exceptions import add_note
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item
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

"""What the source and every running step have in common."""

from aioflow._base.arguments import brief
from aioflow._base.exceptions import add_note
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.steps import label_of


class Stage:
    """A part of a run that the next part takes items from."""

    def __init__(self, engine: Engine, tally: Tally) -> None:
        self.engine, self.ledger, self.tally = engine, engine.ledger, tally
        self.label = label_of(tally.name)
        self.handed_ahead = 0
        """Items that were taken for a plain `for` before it asked. They still take up room here."""

    def fill(self) -> bool:
        raise NotImplementedError

    def take(self) -> Item | None:
        """Return the next item or marker, or None if there is none yet. `END` comes repeatedly."""
        raise NotImplementedError

    def halt(self) -> None:
        pass

    def close(self) -> None:
        pass

    def blame(self, item: Item, error: Exception) -> None:
        """End the run. That comes first, so that the run does not read the item again."""
        self.engine.fail(error)
        self.ledger.charge(item.loans, error)
        add_note(error, f"In pipeline {self.label}, on the item {brief(item.value)}")

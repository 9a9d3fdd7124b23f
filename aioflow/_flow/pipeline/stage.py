"""What every running step has: where it reads, what it holds, and how it ends the run."""

from collections.abc import Awaitable, Callable
from typing import Any

from aioflow._base.arguments import brief
from aioflow._base.notes import add_note
from aioflow._flow.pipeline.ledger import Ledger
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.steps import label_of
from aioflow._flow.pipeline.window import Item, Window

Job = Callable[[], Awaitable[None]]


class Stage:
    def __init__(self, upstream: Window, ledger: Ledger, tally: Tally, size: int) -> None:
        self.upstream, self.ledger, self.tally = upstream, ledger, tally
        self.label = label_of(tally.name)
        self.window = Window(size)
        self.end_run: Callable[[BaseException], Any] = lambda error: None

    def jobs(self) -> list[Job]:
        """Return the work of its tasks. The last to finish closes the window."""
        raise NotImplementedError

    def blame(self, item: Item, error: Exception) -> None:
        """End the run. That comes first, so that the run does not read the item again."""
        self.end_run(error)
        self.ledger.charge(item[1], error)
        add_note(error, f"In pipeline {self.label}, on the item {brief(item[0])}")

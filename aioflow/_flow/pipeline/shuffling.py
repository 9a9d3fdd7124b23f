"""The running `shuffle`."""

import random

from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item
from aioflow._flow.pipeline.stage import KeepingStage, Stage
from aioflow._flow.pipeline.steps import Seed, ShuffleStep

_SHUFFLED_AHEAD = 16


def _seed_for_a_run(seed: Seed) -> int | None:
    """A generator is drawn from once, so that its next state does not depend on timing."""
    return seed if isinstance(seed, int | None) else int.from_bytes(seed.bytes(16))


class ShuffleStage(KeepingStage):
    def __init__(self, engine: Engine, step: ShuffleStep, upstream: Stage) -> None:
        super().__init__(engine, step.name, upstream, _SHUFFLED_AHEAD)
        self._size, self._draw = step.size, random.Random(_seed_for_a_run(step.seed)).randrange
        self._items: list[Item] = []

    def missing(self) -> int:
        return self._size - len(self._items) + self._most_ahead - len(self.ready)

    def add(self, item: Item) -> None:
        self._items.append(item)
        if len(self._items) == self._size:
            self._pass_one_on()

    def flush(self, marker: Item) -> None:
        while self._items:
            self._pass_one_on()

    def _pass_one_on(self) -> None:
        items = self._items
        place = self._draw(len(items))
        items[place], items[-1] = items[-1], items[place]
        self.tally.done += 1
        self.ready.append(items.pop())

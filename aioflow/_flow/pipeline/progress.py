"""A tqdm bar for each stage of a run."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from aioflow._base.extras import library
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.steps import CallStep, ShuffleStep, Step
from aioflow._workers.reader import NEVER_BLOCK

_REFRESH_SECONDS = 0.2


def _length(source: Any) -> int | None:
    if type(source) in NEVER_BLOCK:
        with contextlib.suppress(OverflowError):
            return len(source)
    return None


def _stages_that_count_elements(steps: Sequence[Step]) -> int:
    """Say how many stages, from the source on, get one item for each of its elements."""
    return 2 + len(list(itertools.takewhile(_is_one_for_one, steps)))


def _is_one_for_one(step: Step) -> bool:
    if isinstance(step, CallStep):
        return step.kind in ("map", "branch") and step.on_error == "raise"
    return isinstance(step, ShuffleStep)


class Progress:
    def __init__(self, source: object, steps: Sequence[Step]) -> None:
        tqdm = library("tqdm.auto", "progress").tqdm
        self._make_bar = type("Bar", (tqdm,), {"monitor_interval": 0})  # that would be a thread
        self._total, self._counting_elements = _length(source), _stages_that_count_elements(steps)

    def start(self, tallies: Sequence[Tally]) -> None:
        self._bars = []
        for place, tally in enumerate(tallies):
            total = self._total if place < self._counting_elements else None
            self._bars.append((tally, self._make_bar(desc=tally.name, total=total, position=place)))
        self._tick()

    def _tick(self) -> None:
        self._update()
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._tick)

    def _update(self) -> None:
        resumed = self._bars[0][0].resumed
        for place, (tally, bar) in enumerate(self._bars):
            if not bar.disable:
                _show(bar, tally, resumed if place < self._counting_elements else 0)

    def close(self) -> None:
        self._timer.cancel()
        self._update()
        for _, bar in self._bars:
            bar.close()


def _show(bar: Any, tally: Tally, resumed: int) -> None:
    """What was passed over counts as tqdm's `initial`, so that it is no part of the rate."""
    if bar.n == resumed + tally.done + tally.failed:
        return
    newly_resumed, bar.initial = resumed - bar.initial, resumed
    bar.n += newly_resumed
    bar.last_print_n += newly_resumed
    notes = {"passed over": resumed, "failed": tally.failed}
    bar.set_postfix_str(", ".join(f"{n} {what}" for what, n in notes.items() if n), refresh=False)
    bar.update(resumed + tally.done + tally.failed - bar.n)  # which redraws as tqdm is set to

"""A tqdm bar for each stage of a run."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from aioflow._base.extras import library
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.steps import CallStep, ShuffleStep, Step
from aioflow._workers.reader import NEVER_BLOCK

_REFRESH_SECONDS = 0.2


def _totals(source: Any, steps: Sequence[Step]) -> list[int | None]:
    """Say how many items each stage will get, as far as that is known."""
    total = None
    if type(source) in NEVER_BLOCK:
        with contextlib.suppress(OverflowError):
            total = len(source)
    totals = [total]
    for step in steps:
        totals.append(total)
        one_for_one = isinstance(step, ShuffleStep) or (
            isinstance(step, CallStep)
            and step.kind in ("map", "branch")
            and step.on_error == "raise"
        )
        total = total if one_for_one else None
    return [*totals, total]


class Progress:
    def __init__(self, source: object, steps: Sequence[Step]) -> None:
        tqdm = library("tqdm.auto", "progress").tqdm
        self._make_bar = type("Bar", (tqdm,), {"monitor_interval": 0})  # that would be a thread
        self._totals = _totals(source, steps)

    def start(self, tallies: Sequence[Tally]) -> None:
        self._bars = [
            (tally, self._make_bar(desc=tally.name, total=total, position=place))
            for place, (tally, total) in enumerate(zip(tallies, self._totals, strict=True))
        ]
        self._tick()

    def _tick(self) -> None:
        self._update()
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._tick)

    def _update(self) -> None:
        for tally, bar in self._bars:
            if not bar.disable and bar.n != tally.done + tally.failed:
                bar.set_postfix_str(f"{tally.failed} failed" if tally.failed else "", refresh=False)
                bar.update(tally.done + tally.failed - bar.n)  # which redraws as tqdm is set to

    def close(self) -> None:
        self._timer.cancel()
        self._update()
        for _, bar in self._bars:
            bar.close()

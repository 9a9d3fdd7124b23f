"""A tqdm bar for each stage of a run."""

import asyncio
from collections.abc import Sequence

from aioflow._base.extras import library
from aioflow._flow.pipeline.report import Tally

_REFRESH_SECONDS = 0.2


class Progress:
    def __init__(self, tallies: Sequence[Tally], totals: Sequence[int | None]) -> None:
        tqdm = library("tqdm.auto", "progress").tqdm
        threadless = type("Bar", (tqdm,), {"monitor_interval": 0})
        self._bars = [
            (tally, threadless(desc=tally.name, total=total, position=place))
            for place, (tally, total) in enumerate(zip(tallies, totals, strict=True))
        ]
        self._tick()

    def _tick(self) -> None:
        self._update()
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._tick)

    def _update(self) -> None:
        for tally, bar in self._bars:
            if bar.n != tally.done + tally.failed:
                bar.n = tally.done + tally.failed
                bar.set_postfix_str(f"{tally.failed} failed" if tally.failed else "")

    def close(self) -> None:
        self._timer.cancel()
        self._update()
        for _, bar in self._bars:
            bar.close()

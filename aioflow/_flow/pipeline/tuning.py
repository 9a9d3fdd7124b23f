"""`max_workers`: how many calls to make at once, learnt from which of them are refused.

As in TCP, the number doubles with each round of calls until the first overload. From then on it is
cut at an overload, and grows by one for each round. Latency is no signal, since heavier items would
look like an overload.
"""

import math

_CUT = 0.9
_SLOWER_AT_THE_CEILING = 8
_LEAST_SUCCESSES_AT_THE_CEILING = 64
"""Each step onto the ceiling costs a refusal, and with few workers a round is only a few calls."""


class Tuner:
    def __init__(self, workers: int, most: int) -> None:
        self._target, self._most = float(workers), most
        self._running = 0
        self._cuts = 0
        self._ceiling: int | None = None
        """How many were running at the last cut."""

    @property
    def workers(self) -> int:
        return math.floor(self._target)

    def begin(self) -> int:
        """Note the start of a try, and return what `fail` needs to know of it."""
        self._running += 1
        return self._cuts

    def succeed(self, do_items_wait: bool) -> None:
        self._running -= 1
        if do_items_wait:
            self._target = min(self._target + self._growth(), self._most)

    def _growth(self) -> float:
        if self._ceiling is None:
            return 1
        if self._ceiling - 1 <= self.workers <= self._ceiling:
            return 1 / max(_SLOWER_AT_THE_CEILING * self.workers, _LEAST_SUCCESSES_AT_THE_CEILING)
        return 1 / self.workers

    def fail(self, cuts_at_its_start: int, is_overload: bool) -> None:
        """A try that began before the last cut says nothing about the present number."""
        if is_overload and cuts_at_its_start == self._cuts:
            self._cuts += 1
            self._ceiling = min(self._running, self.workers)
            self._target = max(1, math.floor(_CUT * self._ceiling))
        self._running -= 1

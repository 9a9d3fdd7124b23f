"""Timers that ring with no loop running. They share one thread."""

import heapq
import itertools
import logging
import time
from collections.abc import Callable
from functools import partial

from aioflow._workers.forks import after_fork
from aioflow._workers.threads import Thread

_IDLE_SECONDS = 5.0
"""How long the thread stays with no timer to wait for."""


class Timer:
    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class _TimerThread(Thread):
    """Only the thread itself touches the heap, so a signal handler may start a timer."""

    def __init__(self) -> None:
        super().__init__("aioflow timers")
        self._heap: list[tuple[float, int, Timer]] = []
        self._starting: dict[Timer, float] = {}
        self._serials = itertools.count()
        self._tidy_at = 64

    def start_timer(self, when: float, timer: Timer) -> None:
        self._starting[timer] = when
        self.post(partial(self._push, timer))

    def restart(self) -> None:
        """A forked child has its parent's timers, but not its thread."""
        self.start_afresh()
        for timer, when in self._starting.copy().items():
            self.start_timer(when, timer)
        if self._heap:
            self.post(self._tidy)

    def _push(self, timer: Timer) -> None:
        if len(self._heap) >= self._tidy_at:
            self._tidy()
        heapq.heappush(self._heap, (self._starting[timer], next(self._serials), timer))
        del self._starting[timer]

    def _tidy(self) -> None:
        self._heap = sorted(entry for entry in self._heap if entry[2].callback)
        self._tidy_at = 64 + 2 * len(self._heap)

    def time_to_wait(self) -> float:
        while self._heap:
            when, _, timer = self._heap[0]
            if timer.callback is not None and (left := when - time.monotonic()) > 0:
                self.is_pinned = True
                return min(left, _IDLE_SECONDS)
            heapq.heappop(self._heap)
            _ring(timer)
        self.is_pinned = False
        return _IDLE_SECONDS


def _ring(timer: Timer) -> None:
    try:
        if callback := timer.callback:
            callback()
    except BaseException:  # even a SystemExit must not silence the other timers
        logging.getLogger("aioflow").exception("a timer's callback raised")


_thread = _TimerThread()
start_timer = _thread.start_timer
after_fork(_thread.restart)

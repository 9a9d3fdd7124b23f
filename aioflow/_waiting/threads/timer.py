"""The timers of thread-safe objects, which ring with no loop running. They share one thread."""

import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable

_IDLE_SECONDS = 5.0
"""How long the thread stays with no timer to wait for."""


class Timer:
    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class _TimerThread:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._serials = itertools.count()
        self._tidy_at = 64
        self.start_afresh()

    def start_afresh(self) -> None:
        self._changed = threading.Condition()
        self._is_running = False
        if self._heap:  # a forked child has its parent's timers, but not its thread
            self._start()

    def add(self, when: float, timer: Timer) -> None:
        with self._changed:
            if len(self._heap) >= self._tidy_at:
                self._heap = sorted(entry for entry in self._heap if entry[2].callback)
                self._tidy_at = 64 + 2 * len(self._heap)
            heapq.heappush(self._heap, (when, next(self._serials), timer))
            if not self._is_running:
                self._start()
            elif self._heap[0][2] is timer:
                self._changed.notify()

    def _start(self) -> None:
        threading.Thread(target=self._run, name="aioflow timers", daemon=True).start()
        self._is_running = True

    def _run(self) -> None:
        while timer := self._next_due():
            try:
                if callback := timer.callback:
                    callback()
            except Exception:
                logging.getLogger("aioflow").exception("a timer's callback raised")
            timer = callback = None  # or its object would stay alive until the next one

    def _next_due(self) -> Timer | None:
        with self._changed:
            while self._heap or self._changed.wait(_IDLE_SECONDS) or self._heap:
                left = self._heap[0][0] - time.monotonic() if self._heap else 0
                if self._heap and (left <= 0 or not self._heap[0][2].callback):
                    return heapq.heappop(self._heap)[2]
                self._changed.wait(min(left, _IDLE_SECONDS))
            self._is_running = False
            return None


_thread = _TimerThread()
start_timer = _thread.add
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread.start_afresh)

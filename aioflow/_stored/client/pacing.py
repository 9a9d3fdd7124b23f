"""A session's clocks: when its next tick is due, and how much that may carry."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context

_LEAST_CALLS, _CALLS_PER_SECOND = 32, 100_000
"""A tick takes about as many calls as fit in the time of an empty round trip. The server then
works on the next tick while the callers of the last one run."""


class Pacing:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, grace: float, tick: Callable[[], None]
    ) -> None:
        self._loop, self._grace, self._tick = loop, grace, tick
        self.grace_ms = int(grace * 1000)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = self._idle = 0.0
        self._sent_at = loop.time()
        self._round_trip = grace
        """The shortest time that a tick has taken."""
        self._tick_made = self._renewed = time.time()
        """When the latest tick, and the last answered one, were made. By the wall clock, which
        runs while the machine is suspended, as the server's does."""
        self._probing = False

    def tick_wanted(self) -> None:
        self._idle = self._loop.time() - self._sent_at

    def begin_tick(self, first_try: bool) -> int:
        """Return how many calls a new tick may take.

        After a stall, none: the server may have dropped this client, and a write that is sent
        under a dead id cannot be told from one whose answer was lost.
        """
        if first_try:  # any delay since it was wanted was this loop's, not the server's
            self.tick_wanted()
        self._tick_made = time.time()
        self._probing = not self._probing and self.has_stalled()
        return 0 if self._probing else max(_LEAST_CALLS, int(self._round_trip * _CALLS_PER_SECOND))

    def sending(self, store_was_away: bool) -> int:
        """Return the ms that this client let pass, by choice, since its last tick."""
        self._sent_at = self._loop.time()
        return 0 if store_was_away else int(self._idle * 1000)

    def not_run(self) -> None:
        self._probing = False

    def answered(self) -> None:
        self._renewed = self._tick_made
        self._round_trip = min(self._round_trip, self._loop.time() - self._sent_at)

    def silent_for(self) -> float:
        return time.time() - self._renewed

    def has_stalled(self) -> bool:
        return self.silent_for() > self._grace / 2

    def may_be_taken_for_dead(self) -> bool:
        return self.silent_for() > 0.9 * self._grace  # the clocks may drift

    def tick_within(self, seconds: float) -> None:
        due = self._loop.time() + max(0.001, min(seconds, self._grace / 3))
        if self._timer is None or due < self._timer_due - 0.001:
            self.stop()
            self._timer = self._loop.call_at(due, self._ring, context=Context())
            self._timer_due = due

    def _ring(self) -> None:
        self._timer = None
        self._tick()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

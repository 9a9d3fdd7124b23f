"""`max_stall_ms`: a thread that tells the store that a client lives, while its loop is blocked."""

import threading
import time
from collections.abc import Callable
from contextvars import Context

from aioflow._stored.client.session import Session
from aioflow._stored.home import Home
from aioflow._stored.store import Store

_LOOKS_PER_GRACE = 8


class Keepalive:
    """It only renews. Calls, verdicts and acknowledgements all wait for the loop."""

    def __init__(
        self, home: Home, store: Store, max_stall: float, sessions: Callable[[], list[Session]]
    ) -> None:
        self._home, self._store, self._sessions = home, store, sessions
        self._interval = home.grace / _LOOKS_PER_GRACE
        self._max_stall = max(max_stall, home.grace)
        self._stopping = threading.Event()
        self._note_that_the_loop_runs()
        threading.Thread(target=self._run, name="aioflow keepalive", daemon=True).start()

    def stop(self) -> None:
        self._timer.cancel()
        if not self._home.forked:  # there the thread is gone, and may have held the lock
            self._stopping.set()

    def _note_that_the_loop_runs(self) -> None:
        self._last_turn = time.monotonic()
        again = self._note_that_the_loop_runs
        self._timer = self._home.loop.call_later(self._interval, again, context=Context())

    def _run(self) -> None:
        grace = self._home.grace
        while not self._stopping.wait(self._interval) and not self._home.loop.is_closed():
            # The margin covers the age of `_last_turn`, and the first tick after the stall.
            left = self._last_turn + self._max_stall + 3 * self._interval - time.monotonic()
            overdue = [each for each in self._sessions() if each.pacing.silent_for() > 0.4 * grace]
            if left > 0:
                milliseconds = int(1000 * min(left, grace))
                runs = [
                    (
                        s.connection,
                        s.keys.prefix,
                        (s.keys.incarnation, s.machine.client, milliseconds),
                    )
                    for s in overdue
                ]
                self._store.run_blocking("renew", runs)
        self._store.close_blocking()

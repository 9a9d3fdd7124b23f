"""Getting the GIL back quickly during a transaction.

sqlite3 and lupa let go of the GIL at each step. Beside a thread that computes in Python, getting it
back takes a whole switch interval, 5 ms by default. A store's tick would hold the file's lock for
30 times as long or more, and hold up every other process. So the interval is short for that time.
"""

import sys
import threading

from aioflow._workers.forks import after_fork

_SHORT_SECONDS = 50e-6
_HALF_A_STEP = 0.5e-6
"""The interval is rounded down to whole microseconds."""


class _QuickSwitching:
    """A block that several threads may be in. The last to leave puts the interval back."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads = 0
        self._usual = self._short = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _SHORT_SECONDS) + _HALF_A_STEP)
                self._short = sys.getswitchinterval()
            self._threads += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                self._put_back()

    def _put_back(self) -> None:
        if sys.getswitchinterval() == self._short:  # or the program has set another meanwhile
            sys.setswitchinterval(self._usual + _HALF_A_STEP)

    def forget_threads(self) -> None:
        if self._threads:
            self._put_back()
        self._lock, self._threads = threading.RLock(), 0


quick_switching = _QuickSwitching()
after_fork(quick_switching.forget_threads)

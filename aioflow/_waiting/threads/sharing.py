"""What `thread_safe=True` gives an object: a lock, and a clock that needs no loop."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from aioflow._waiting.threads.timer import Timer, start_timer

T = TypeVar("T")
_TRIES = 20


class Sharing:
    """Objects that change each other, such as a topic and its subscriptions, have the same one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.afterwards: deque[Callable[[], object]] = deque()
        """Users' callbacks, which must not run under the lock."""
        self._holder = 0

    def run(self, step: Callable[..., T], *args: Any) -> T:
        """Take a step under the lock, and then call whatever it has left for afterwards."""
        me = threading.get_ident()
        if self._holder and self._holder != me:
            self._let_the_holder_finish()
        with self._lock:
            outer, self._holder = self._holder, me
            try:
                result = step(*args)
            finally:
                self._holder = outer
            if outer or not self.afterwards:
                return result
            callbacks, self.afterwards = self.afterwards, deque()
        for callback in callbacks:
            callback()
        return result

    def _let_the_holder_finish(self) -> None:
        """Blocking on the lock would hand it to this thread while it lacks the GIL. The two would
        then go on stopping each other at every call, at a tenth of the speed.
        """
        for _ in range(_TRIES):
            time.sleep(0)
            if not self._holder:
                return

    # The part of an event loop that timers use

    def time(self) -> float:
        return time.monotonic()

    def call_at(self, when: float, callback: Callable[..., object], *args: Any, **_: Any) -> Timer:
        def ring_unless_cancelled() -> None:
            if timer.callback is not None:
                timer.cancel()
                callback(*args)

        timer = Timer(lambda: self.run(ring_unless_cancelled))
        start_timer(when, timer)
        return timer

    def is_closed(self) -> bool:
        return False

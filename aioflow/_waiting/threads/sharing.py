"""What `thread_safe=True` gives an object: a lock, and a clock that needs no loop."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from aioflow._waiting.threads.timer import Timer, start_timer

T = TypeVar("T")


class Sharing:
    """Objects that change each other, such as a topic and its subscriptions, have the same one."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.afterwards: deque[Callable[[], object]] = deque()
        """Users' callbacks, which must not run under the lock."""
        self._depth = 0

    def run(self, step: Callable[..., T], *args: Any) -> T:
        """Take a step under the lock, and then call whatever it has left for afterwards."""
        with self.lock:
            outer, self._depth = self._depth, self._depth + 1
            try:
                result = step(*args)
            finally:
                self._depth = outer
            if outer or not self.afterwards:
                return result
            callbacks, self.afterwards = self.afterwards, deque()
        for callback in callbacks:
            callback()
        return result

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

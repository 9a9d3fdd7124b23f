"""What `thread_safe=True` gives an object: a lock, and a clock that needs no loop."""

import threading
import time
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import TypeVar

from aioflow._base.errors import WouldBlockError
from aioflow._workers.errands import gets_signals, uninterrupted
from aioflow._workers.locks import release_if_taken
from aioflow._workers.timer import Timer, start_timer

T = TypeVar("T")
_TRIES = 20


def inside_a_step() -> WouldBlockError:
    return WouldBlockError(
        "a signal handler or a finaliser interrupted another call on this object, and cannot wait "
        "for that to end; nothing was changed"
    )


class StepLock:
    """Objects that change each other, such as a topic and its subscriptions, have the same one.

    Steps do not nest. A thread that is in one can only get here again through a signal handler or
    a finaliser, which would find the object half changed.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.afterwards: list[Callable[[], object]] = []
        """What must not run under the lock: users' callbacks, and calls that were put off."""
        self._holder = 0

    def run(self, step: Callable[..., T], *args: object) -> T:
        """Take a step under the lock, and then call whatever it has left for afterwards."""
        me = get_ident()
        if self._holder:
            if self._holder == me:
                raise inside_a_step()
            self._let_the_holder_finish()
        callbacks, has_begun = None, False
        try:
            with self._lock:  # as `call_holding`, without the cost of its call
                self._holder, has_begun = me, True
                try:
                    return step(*args)
                finally:
                    self._holder = 0
                    if self.afterwards:
                        callbacks, self.afterwards = self.afterwards, []
        finally:
            if not has_begun:
                release_if_taken(self._lock)
            if callbacks is not None:
                for callback in callbacks:
                    callback()

    def is_in_a_step(self) -> bool:
        return self._holder == get_ident()

    def run_soon(self, step: Callable[..., object], *args: object) -> None:
        """Take a step now, or at the end of the one that this call has interrupted."""
        if self.is_in_a_step():
            self.afterwards.append(partial(self.run, step, *args))
        else:
            self.run(step, *args)

    def look(self, step: Callable[[], T]) -> T:
        """Take a step that changes nothing, and so may interrupt another."""
        return step() if self.is_in_a_step() else self.run(step)

    def run_whole(self, step: Callable[..., T], *args: object) -> T:
        """Take a step in such a way that Ctrl-C comes before it or after it."""
        if not gets_signals():
            return self.run(step, *args)
        return self.call_whole(lambda: self.run(step, *args))

    def call_whole(self, function: Callable[[], T]) -> T:
        """The same for a function that takes steps, and does not wait."""
        if self.is_in_a_step():  # then no other thread could get the lock
            return function()
        return uninterrupted(function)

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

    def call_at(
        self, when: float, callback: Callable[..., object], *args: object, **_: object
    ) -> Timer:
        def ring_unless_cancelled() -> None:
            if timer.callback is not None:
                timer.cancel()
                callback(*args)

        timer = Timer(lambda: self.run(ring_unless_cancelled))
        start_timer(when, timer)
        return timer

    def is_closed(self) -> bool:
        return False

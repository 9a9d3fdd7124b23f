"""Remembering the running loop, since asking for it is a system call on Python 3.11."""

import weakref
from asyncio import get_running_loop
from threading import get_ident

from aioflow._workers.forks import after_fork


class Place:
    """`loop` is the running one whenever `thread == get_ident() and loop.is_running()`."""

    def __init__(self) -> None:
        self.loop, self.thread = get_running_loop(), get_ident()
        self.is_inherited = False
        _places.add(self)


_places: weakref.WeakSet[Place] = weakref.WeakSet()


def _after_fork() -> None:
    """To a child, the loop that its parent forked from seems to run for ever, in its own thread."""
    for place in _places:
        place.thread, place.is_inherited = 0, True


after_fork(_after_fork)

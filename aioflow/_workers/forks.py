"""The one fork hook. A child has a copy of its parent's objects, but none of its other threads."""

import os
from collections.abc import Callable

_callbacks: list[Callable[[], None]] = []


def after_fork(callback: Callable[[], None]) -> None:
    """Call this in each forked child, for as long as the program runs."""
    _callbacks.append(callback)


def _in_child() -> None:
    for callback in _callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)

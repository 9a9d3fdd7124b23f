"""The one fork hook. A child has a copy of its parent's objects, but none of its other threads."""

import os
from collections.abc import Callable

Callback = Callable[[], object]
_before: list[Callback] = []
_in_parent: list[Callback] = []
_in_child: list[Callback] = []


def after_fork(callback: Callback) -> None:
    """Call this in each forked child, for as long as the program runs."""
    _in_child.append(callback)


def around_fork(before: Callback, after: Callback) -> None:
    """Call these in the parent."""
    _before.append(before)
    _in_parent.append(after)


def _call_all(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _call_all(_before),
        after_in_parent=lambda: _call_all(_in_parent),
        after_in_child=lambda: _call_all(_in_child),
    )

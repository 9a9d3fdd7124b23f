"""Holding a lock in a thread that may get Ctrl-C.

Python 3.14 can run a signal handler after `with lock:` has taken the lock, and before its block has
begun. What the handler raises then leaves the lock held: github.com/python/cpython/issues/148874.
"""

import contextlib
from _thread import RLock
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_holding(lock: RLock, function: Callable[..., T], *args: object) -> T:
    has_begun = False
    try:
        with lock:
            has_begun = True
            return function(*args)
    finally:
        if not has_begun:
            release_if_taken(lock)


def release_if_taken(lock: RLock) -> None:
    """For a `with lock:` that raised before its block began. It may have been waiting."""
    with contextlib.suppress(RuntimeError):
        lock.release()

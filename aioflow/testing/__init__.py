"""Tools for async test suites: virtual time, hangs that explain themselves, and leak checks."""

from aioflow.testing._cancellation import explore_cancellation
from aioflow.testing._idle import wait_until_idle
from aioflow.testing._leaks import assert_no_leaks
from aioflow.testing._virtual_time import DeadlockError, VirtualTimeLoop, run

__all__ = [
    "DeadlockError",
    "VirtualTimeLoop",
    "assert_no_leaks",
    "explore_cancellation",
    "run",
    "wait_until_idle",
]

DeadlockError.__module__ = VirtualTimeLoop.__module__ = __name__

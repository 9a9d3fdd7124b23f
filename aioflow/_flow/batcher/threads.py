"""What keeps a thread from waiting for ever on a batcher whose loop has stopped."""

import math
import time
from collections.abc import Callable

from aioflow._base import arguments
from aioflow._base.errors import DeadlineExceededError

_SLACK_SECONDS = 0.1
"""A loop that runs gets this long to report the timeout itself, with its statistics."""


def deadline_check(call: str, timeout_ms: float | None) -> Callable[[], None]:
    """Return a function that raises once the time is up."""
    timeout = arguments.timeout(timeout_ms)
    deadline = math.inf if timeout is None else time.monotonic() + timeout + _SLACK_SECONDS

    def check() -> None:
        if time.monotonic() > deadline:
            raise DeadlineExceededError(f"{call} timed out, and the batcher's loop does not answer")

    return check

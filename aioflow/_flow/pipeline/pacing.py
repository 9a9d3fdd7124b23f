"""When a step's tries may start: its rate limit, and the pauses before retries."""

import asyncio
import random
from collections.abc import Iterator

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 10.0
_jitter = random.Random()  # not the global one, which a user may have seeded


def back_offs() -> Iterator[float]:
    """Yield the pause before each retry, in seconds."""
    longest = _FIRST_BACK_OFF
    while True:
        yield longest * _jitter.uniform(0.5, 1)
        longest = min(2 * longest, _LONGEST_BACK_OFF)


class Pace:
    """Spaces the starts of all of a step's workers."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._next_start = 0.0
        self._one_at_a_time = asyncio.Lock()

    async def wait(self) -> None:
        now = asyncio.get_running_loop().time
        async with self._one_at_a_time:
            await asyncio.sleep(self._next_start - now())
            # A timer that is a little late must not lower the rate, nor a pause allow a burst.
            late = now() - self._next_start
            self._next_start += self._interval + (late if late > 0.002 else 0)

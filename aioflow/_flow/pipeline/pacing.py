"""When a step's tries may start: its rate limit, and the time that a server has asked for."""

import asyncio

from aioflow._workers.calls import Gate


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


class Hold:
    """Keeps a step's gate shut for a time, so that no try starts in any thread or process."""

    def __init__(self, gate: Gate) -> None:
        self._gate, self._loop = gate, asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._until = 0.0

    @property
    def is_on(self) -> bool:
        return self._timer is not None

    def extend(self, seconds: float) -> None:
        until = self._loop.time() + seconds
        if self._timer is None or until > self._until:
            self.halt()
            self._gate.shut(self)
            self._timer, self._until = self._loop.call_at(until, self._end), until

    def _end(self) -> None:
        self._timer = None
        self._gate.open(self)

    def halt(self) -> None:
        """Leave the gate as it is."""
        if self._timer is not None:
            self._timer.cancel()

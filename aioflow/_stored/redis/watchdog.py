"""Noticing a silent server, without arming and cancelling a timer for each round trip."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Silence:
    """The time for which an answer has been owed."""

    def __init__(self, timeout: float, scope: asyncio.Timeout) -> None:
        self._timeout, self._scope = timeout, scope
        self._loop = asyncio.get_running_loop()
        self._began: float | None = None
        self.timer: asyncio.TimerHandle | None = None

    def begin(self) -> None:
        self._began = self._loop.time()
        if self.timer is None:
            self._check()

    def end(self) -> None:
        self._began = None

    def since(self) -> float:
        """Return when it began. Any time beyond the timeout was this loop being blocked."""
        return max(self._began or 0, self._loop.time() - self._timeout)

    def _check(self) -> None:
        if self._began is None:
            self.timer = None
            return
        now = self._loop.time()
        if now > self._began + 1.25 * self._timeout:  # the loop was blocked, and could not listen
            self._began = now - 0.75 * self._timeout
        if now < self._began + self._timeout:
            self.timer = self._loop.call_at(self._began + self._timeout, self._check)
        else:
            self._scope.reschedule(now)


@asynccontextmanager
async def watchdog(timeout: float) -> AsyncIterator[Silence]:
    """Raise `TimeoutError` once a silence in the block has lasted `timeout` seconds."""
    async with asyncio.timeout(None) as scope:
        silence = Silence(timeout, scope)
        try:
            yield silence
        finally:
            if silence.timer is not None:
                silence.timer.cancel()

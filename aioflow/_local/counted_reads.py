"""Readers that wait for a number of rows, and may linger: those of queues and barriers."""

import math
from asyncio import TimerHandle, get_running_loop
from typing import Any

from aioflow._local.primitive import Primitive
from aioflow._waiting.line import Line, Waiter


class Read(Waiter):
    """A call that wants `want` rows and would now settle for `least`."""

    least = 1
    small = False
    """Whether it takes a short batch from a closed object."""
    patient = True
    """Whether it waits for the incomplete keys of a closed barrier."""
    linger: float | None = None
    timer: TimerHandle | None = None

    def stop_lingering(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None


def batch_read(method: str, rows: int, small: bool, linger: float | None) -> Read:
    read = Read()
    read.call = f"{method}({rows})"
    read.want = rows
    read.least = 1 if linger == 0 else rows
    read.small = small or linger is not None
    read.linger = linger
    return read


class CountedReads(Primitive):
    """Serves readers in order. The first that cannot be served holds up those behind it."""

    _readers: Line[Read]

    def _spare(self) -> int:
        """Count the rows that a reader could take and that are not held for one."""
        raise NotImplementedError

    def _serve_closed(self, read: Read, spare: int) -> bool:
        """Give the first reader a short batch or the end, if either is due. Say whether it was."""
        raise NotImplementedError

    def _linger_start(self, now: float) -> float:
        return now

    def _serve_readers(self) -> int:
        """Return how many more rows could come without affecting a reader that is left waiting."""
        readers = self._readers
        waiting, rows = readers.waiting, self._spare() + readers.held
        while waiting:
            spare = rows - readers.held
            if spare <= 0 and not self._closure.closed:
                break
            read = next(iter(waiting))
            if spare >= read.least:
                readers.grant(read, spare if spare < read.want else read.want)
            elif not (self._closure.closed and self._serve_closed(read, spare)):
                if spare > 0 and read.timer is None and read.linger not in (None, math.inf):
                    self._start_lingering(read)
                return read.least - spare - 1
        return 0

    def _start_lingering(self, read: Read) -> None:
        loop = get_running_loop() if read.future is None else read.future.get_loop()
        when = self._linger_start(loop.time()) + (read.linger or 0)
        read.timer = loop.call_at(when, self._lingered, read)

    def _lingered(self, read: Read) -> None:
        read.least = 1
        self._settle()

    def _last_chance(self, waiter: Any) -> None:
        if isinstance(waiter, Read) and waiter.linger is not None:
            waiter.least = 1

    async def _wait_for_rows(self, read: Read, timeout: float | None) -> int:
        """Wait as `_wait` does. Return how many rows to take, those that came since included."""
        try:
            await self._wait(self._readers, read, timeout)
        finally:
            read.stop_lingering()
        return min(read.want, max(read.held, self._spare()))

    def _end(self, read: Read) -> None:
        self._readers.fail(read, self._closure.ended_read(f"{read.call} ({self._state()})"))

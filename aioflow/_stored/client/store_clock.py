"""What the time is at the store, going by its answers and this loop's clock."""

import asyncio
import math


class StoreClock:
    """It may be ahead by the time that a tick takes to reach the store. Times are in ms."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._tick_made = 0.0
        self._offset = math.inf

    def _own_time(self) -> float:
        return 1000 * self._loop.time()

    def note_new_tick(self) -> None:
        self._tick_made = self._own_time()

    def note_answer(self, store_time: float) -> None:
        """The store read its clock between then and now. A slow tick says little, so an earlier
        estimate stands for as long as it fits.
        """
        least, most = store_time - self._own_time(), store_time - self._tick_made
        self._offset = max(least, min(self._offset, most))

    def now(self) -> float:
        return self._own_time() + self._offset

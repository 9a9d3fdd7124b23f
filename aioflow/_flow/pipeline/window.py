"""What a stage holds: its items, from when it takes them until the next stage takes the results.

A stage takes one from `room` for each item. An entry names the semaphore that gets one back when
the entry is taken.
"""

import asyncio
from collections import OrderedDict
from typing import Any

from aioflow._base.errors import OutOfRangeError
from aioflow._flow.pipeline.ledger import Loans
from aioflow._local.queue.kinds import FIFOQueue
from aioflow._waiting.tracking import untracked

Item = tuple[Any, Loans]
Entry = tuple[Item, asyncio.Semaphore]

END: Item = ("the end", ())
FLUSH: Item = ("pass on whatever came before this", ())
NOTHING: Item = ("only gives its room back", ())


class Turn:
    """An item's place in the order."""

    __slots__ = ("finished", "withheld")

    def __init__(self) -> None:
        self.finished = False
        self.withheld: list[Entry] = []


class Window:
    def __init__(self, name: str, size: int) -> None:
        self.room = asyncio.Semaphore(size)
        with untracked():
            self._ready: FIFOQueue[Entry] = FIFOQueue(name=f"the output of {name}")
        self._turns: OrderedDict[Turn, None] = OrderedDict()

    async def get(self, deadline: float | None = None) -> Item:
        """Return the next item, `FLUSH` or `END`, or raise `DeadlineExceededError`."""
        while True:
            left_ms = deadline and max(0, deadline - asyncio.get_running_loop().time()) * 1000
            try:
                item, room = await self._ready.dequeue(timeout_ms=left_ms)
            except OutOfRangeError:
                return END
            room.release()
            if item is not NOTHING:
                return item

    def put(self, entry: Entry, turn: Turn | None = None) -> None:
        """Pass an entry on: now, or with `turn`, once all earlier turns are finished."""
        if turn is not None and turn is not next(iter(self._turns)):
            turn.withheld.append(entry)
        elif not self._ready.closed:
            self._ready.enqueue_nowait(entry)

    async def send(self, item: Item) -> None:
        """Wait for room, and pass an item on."""
        await self.room.acquire()
        self.put((item, self.room))

    def begin(self) -> Turn:
        turn = Turn()
        self._turns[turn] = None
        return turn

    def finish(self, turn: Turn) -> None:
        turn.finished = True
        turns = self._turns
        if not turn.withheld:
            del turns[turn]
        while turns:
            first = next(iter(turns))
            for entry in first.withheld:
                self.put(entry)
            first.withheld.clear()
            if not first.finished:
                return
            del turns[first]

    def close(self) -> None:
        self._ready.close_nowait()

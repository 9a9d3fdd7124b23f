"""What a stage holds: its items, from when it takes them until the next stage takes the results.

A stage takes one place in its `room` for each item. An entry names the room that gets a place back
when the entry is taken.

A stage's workers are all alike, so waiting here is not fair, as it is in a queue or a semaphore:
a worker that is running goes ahead of one that was woken. That saves a task switch for each item.
"""

import asyncio
from collections import OrderedDict, deque
from typing import Any

from aioflow._flow.pipeline.ledger import Loans


class Sleepers:
    """Tasks that look again when woken. Where several wait, only the run's end cancels one."""

    def __init__(self) -> None:
        self.futures: deque[asyncio.Future[None]] = deque()

    async def sleep(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self.futures.append(future)
        try:
            await future
        except asyncio.CancelledError:
            if future in self.futures:
                self.futures.remove(future)
            raise

    def wake_one(self) -> None:
        while self.futures:
            if not (future := self.futures.popleft()).done():
                future.set_result(None)
                return


class Room(Sleepers):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._free = size

    async def acquire(self) -> None:
        while not self._free:
            await self.sleep()
        self._free -= 1

    def release(self) -> None:
        self._free += 1
        if self.futures:
            self.wake_one()


Item = tuple[Any, Loans]
Entry = tuple[Item, Room]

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
    def __init__(self, size: int) -> None:
        self.room = Room(size)
        self._ready: deque[Entry] = deque()
        self._readers = Sleepers()
        self._turns: OrderedDict[Turn, None] = OrderedDict()
        self._closed = self._abandoned = False

    async def get(self) -> Item:
        """Return the next item, `FLUSH` or `END`. A call that is cancelled takes nothing."""
        while True:
            if self._ready and not self._abandoned:
                item, room = self._ready.popleft()
                room.release()
                if item is not NOTHING:
                    return item
            elif self._closed:
                return END
            else:
                await self._readers.sleep()

    def put(self, entry: Entry, turn: Turn | None = None) -> None:
        """Pass an entry on: now, or with `turn`, once all earlier turns are finished."""
        if turn is not None and turn is not next(iter(self._turns)):
            turn.withheld.append(entry)
            return
        self._ready.append(entry)
        if self._readers.futures:
            self._readers.wake_one()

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

    def abandon(self) -> None:
        """End it here, so that no worker starts on another item."""
        self._abandoned = True
        self.close()

    def close(self) -> None:
        self._closed = True
        while self._readers.futures:
            self._readers.wake_one()

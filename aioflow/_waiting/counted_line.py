"""Readers that wait for a number of rows, and may linger: those of queues and barriers."""

import math
from typing import Any, Protocol, TypeVar

from aioflow._base.closing import Closure
from aioflow._waiting.deadlines import Cancellable
from aioflow._waiting.line import Ending, Line
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import RanDry

T = TypeVar("T")


class CountedRead(Waiter[T]):
    """A call that wants `want` rows and would now accept `least`."""

    least = 1
    small = False
    """Whether it takes a short batch from a closed object."""
    awaits_incomplete = True
    """Whether it waits for the incomplete keys of a closed barrier."""
    keeps_room = False
    """Whether the rows that it takes go on counting against the capacity, as a lease's do."""
    linger: float | None = None
    timer: Cancellable | None = None

    def ask_for(self, rows: int, small: bool, linger: float | None) -> None:
        self.want = rows
        self.least = min(rows, 1) if linger == 0 else rows
        self.small = small or linger is not None
        self.linger = linger

    def start_lingering(self) -> None:
        clock = self.rules.lock or self.caller.loop
        if self.timer is None and self.linger not in (None, math.inf) and clock:
            self.timer = clock.call_at(clock.time() + (self.linger or 0), self._lingered)

    def _lingered(self) -> None:
        self.least = 1
        self.rules.settle()

    def stop_lingering(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

    def rows_to_take(self, spare: int) -> int:
        """Count the rows that were held for this call, and those that came since."""
        self.stop_lingering()
        return min(self.want, max(self.held, spare))

    def last_chance(self) -> None:
        if self.linger is not None:
            self.least = 1
        super().last_chance()

    def withdraw(self) -> None:
        if self.timer is not None:
            self.stop_lingering()
        super().withdraw()


class Counted(Protocol):
    closure: Closure

    def state(self) -> str: ...

    def once_closed(self, read: CountedRead[Any], spare: int) -> int | None:
        """Return the short batch that the first reader gets: 0 for the end, None to wait on."""


class CountedLine(Line[CountedRead[Any]]):
    """Serves readers in order. The first that cannot be served holds up those behind it."""

    def __init__(self) -> None:
        super().__init__()
        self.flushers: dict[CountedRead[Any], None] = {}
        """The pipelines' reads that want to hear when the source runs dry."""
        self.held_in_room = 0
        """How many of the rows in `held` are for reads that keep their room."""

    def remove(self, waiter: CountedRead[Any]) -> None:
        if waiter.keeps_room and waiter in self.woken:
            self.held_in_room -= waiter.held
        super().remove(waiter)

    def revoke_all(self) -> None:
        for read in reversed(list(self.woken)):
            self.revoke(read)
        self.held_in_room = 0

    def tell_flushers(self) -> None:
        for read in [read for read in self.flushers if read in self.waiting]:
            self.fail(read, RanDry())

    def serve(self, rows: int, rules: Counted) -> int:
        """Share out `rows`, which includes those held already.

        Return how many more could come without affecting a reader that is left waiting.
        """
        waiting, ending = self.waiting, None
        while waiting:
            spare = rows - self.held
            if spare <= 0 and not rules.closure.closed:
                break
            read = next(iter(waiting))
            if spare >= read.least:
                amount = spare if spare < read.want else read.want
            elif not rules.closure.closed or (short := rules.once_closed(read, spare)) is None:
                if spare > 0:
                    read.start_lingering()
                return read.least - spare - 1
            elif short:
                amount = short
            else:
                ending = ending or Ending(rules.closure, rules.state())
                self.fail(read, ending)
                continue
            if self.grant(read, amount) and read.keeps_room:
                self.held_in_room += amount
        return 0

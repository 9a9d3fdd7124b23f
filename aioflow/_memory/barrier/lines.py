"""A barrier's two lines, which keep what its rules need to know once it is closed."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from aioflow._waiting.counted_line import Counted, CountedLine, CountedRead
from aioflow._waiting.first_fit import FirstFit
from aioflow._waiting.keyed_lines import KeyedWrite, KeyedWriters
from aioflow._waiting.line import Ending


class WaitingInsert(KeyedWrite):
    component: int
    listed: list[Hashable]
    keys: Counter[Hashable]
    costs: dict[Hashable, int]
    """How many new keys each of its keys would bring."""


class Inserts(KeyedWriters[WaitingInsert]):
    rows = 0
    """The most new keys that the waiting inserts could bring."""

    def add(self, waiter: WaitingInsert) -> None:
        super().add(waiter)
        self.rows += len(waiter.listed)

    def remove(self, waiter: WaitingInsert) -> None:
        if waiter in self.waiting or waiter in self.woken:
            self.rows -= len(waiter.listed)
        super().remove(waiter)


def _needed(read: CountedRead[Any]) -> int:
    return 1 if read.small else read.want


class Takes(CountedLine):
    _largest: FirstFit[CountedRead[Any]] | None = None
    """From the close on, the takes by minus the number of keys that they must have."""

    def add(self, waiter: CountedRead[Any]) -> None:
        super().add(waiter)
        if self._largest is not None:
            self._largest.put(waiter, -_needed(waiter))

    def remove(self, waiter: CountedRead[Any]) -> None:
        super().remove(waiter)
        if self._largest is not None:
            self._largest.discard(waiter)

    def end_hopeless(self, rules: Counted, within_reach: int) -> None:
        """End the takes that need more keys than can ever come, wherever they stand."""
        largest, ending = self._largest, Ending(rules.closure, rules.state())
        if largest is not None and within_reach:
            while read := largest.first(-within_reach - 1):
                self.fail(read, ending)
            return
        self._largest = None
        for read in [read for read in self.waiting if _needed(read) > within_reach]:
            self.fail(read, ending)
        self._largest = FirstFit()
        for read in self.waiting:
            self._largest.put(read, -_needed(read))

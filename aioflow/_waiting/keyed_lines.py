"""Lines whose waiters are found by key, so that a change to one key wakes only its own."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from itertools import takewhile
from math import inf
from typing import Any, TypeVar

from aioflow._waiting.first_fit import FirstFit
from aioflow._waiting.line import Line, WaitingCall


class KeyedWrite(WaitingCall):
    """A write that needs `want` room (keys in a barrier, bytes in a map) and maybe a slot."""

    keys: Collection[Hashable] = ()
    slot = False
    """Whether it also needs one of a map's places for a complete key."""
    urgent = False
    """Whether it goes in with or without room."""


Write = TypeVar("Write", bound=KeyedWrite)


class KeyedWriters(Line[Write]):
    """Wakes the oldest writer that fits, which may pass older ones that do not."""

    def __init__(self, slotted: bool = False) -> None:
        super().__init__()
        self.by_key: dict[Hashable, dict[Write, None]] = {}
        self.held_slots = 0
        self._all: FirstFit[Write] = FirstFit()
        self._slotless: FirstFit[Write] | None = FirstFit() if slotted else None

    def _index(self, write: Write) -> None:
        size = inf if write in self.woken else -inf if write.urgent else write.want
        self._all.put(write, size)
        if self._slotless is not None:
            self._slotless.put(write, inf if write.slot and not write.urgent else size)

    def add(self, waiter: Write) -> None:
        super().add(waiter)
        self._index(waiter)
        for key in waiter.keys:
            self.by_key.setdefault(key, {})[waiter] = None

    def remove(self, waiter: Write) -> None:
        if waiter in self.woken:
            self.held_slots -= waiter.slot
        elif waiter not in self.waiting:
            return
        super().remove(waiter)
        self._all.discard(waiter)
        if self._slotless is not None:
            self._slotless.discard(waiter)
        for key in waiter.keys:
            writes = self.by_key[key]
            del writes[waiter]
            if not writes:
                del self.by_key[key]

    def grant(self, waiter: Write, amount: int) -> bool:
        granted = super().grant(waiter, amount)
        if granted:
            self.held_slots += waiter.slot
            self._index(waiter)
        return granted

    def fail_all(self, make_error: Callable[[], BaseException]) -> None:
        self._all = FirstFit()  # cheaper than taking them out one by one
        self._slotless = self._slotless and FirstFit()
        super().fail_all(make_error)

    def recount(self, write: Write, want: int, slot: bool, urgent: bool) -> None:
        """Change what a writer needs. If it was woken for less, it waits again in its place."""
        if write in self.woken:
            if want <= write.held and slot <= write.slot:
                write.want = want
                return
            self.held_slots -= write.slot
            self.revoke(write)
        write.want, write.slot, write.urgent = want, slot, urgent
        self._index(write)

    def serve(self, room: float, slots: float = inf) -> None:
        """Wake all that fit. What woken writers hold is yet to be taken off both amounts."""
        while self.waiting:
            fitting = self._all
            if self._slotless is not None and slots <= self.held_slots:
                fitting = self._slotless
            write = fitting.first(room - self.held)
            if write is None:
                return
            self.grant(write, write.want)


ANY_KEY: Any = object()


class KeyedRead(WaitingCall):
    """A read of one key of a map, or of `ANY_KEY`."""

    key: Hashable = ANY_KEY
    claim: Hashable = ANY_KEY
    """The key that is held for it while it is woken."""
    shares = False
    """Whether it only looks, so that others who only look may be woken with it."""
    ticket = 0


class KeyedReaders(Line[KeyedRead]):
    """Keeps a line for each key. `changed` collects the keys that a settle must look at."""

    def __init__(self) -> None:
        super().__init__()
        self.by_key: dict[Hashable, OrderedDict[KeyedRead, None]] = {}
        self.claims: dict[Hashable, dict[KeyedRead, None]] = {}
        self.changed: list[Hashable] = []
        self._next_ticket = 0

    def first(self, key: Hashable) -> KeyedRead | None:
        line = self.by_key.get(key)
        return next(iter(line)) if line else None

    def add(self, waiter: KeyedRead) -> None:
        self.waiting[waiter] = None
        waiter.ticket = self._next_ticket
        self._next_ticket += 1
        self._enlist(waiter)

    def _enlist(self, read: KeyedRead) -> OrderedDict[KeyedRead, None]:
        line = self.by_key.get(read.key)
        if line is None:
            line = self.by_key[read.key] = OrderedDict()
        line[read] = None
        self.changed.append(read.key)
        return line

    def _drop(self, table: dict[Hashable, Any], key: Hashable, read: KeyedRead) -> None:
        reads = table[key]
        del reads[read]
        if not reads:
            del table[key]
        self.changed.append(key)

    def grant(self, waiter: KeyedRead, amount: int) -> bool:
        granted = super().grant(waiter, amount)
        if granted:
            self._drop(self.by_key, waiter.key, waiter)
            self.claims.setdefault(waiter.claim, {})[waiter] = None
        return granted

    def revoke(self, waiter: KeyedRead) -> None:
        super().revoke(waiter)
        self._drop(self.claims, waiter.claim, waiter)
        line = self._enlist(waiter)
        older = list(takewhile(lambda other: other.ticket < waiter.ticket, line))
        for read in reversed([*older, waiter]):
            line.move_to_end(read, last=False)

    def remove(self, waiter: KeyedRead) -> None:
        if waiter in self.woken:
            self._drop(self.claims, waiter.claim, waiter)
        elif waiter in self.waiting:
            self._drop(self.by_key, waiter.key, waiter)
        super().remove(waiter)

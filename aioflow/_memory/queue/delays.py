"""Elements that wait for their time: those written with a delay, and those that failed."""

from threading import get_ident
from typing import Any

from aioflow._base.statistics import Statistics
from aioflow._memory.queue.buffers import Buffer
from aioflow._memory.queue.entries import Entry
from aioflow._memory.queue.rules import QueueRules
from aioflow._objects.queue_settings import QueueSettings
from aioflow._waiting.deadlines import Deadlines, OnDue
from aioflow._workers.portal import running_loop

Numbered = list[tuple[int, Entry]]
"""Entries of a write, each with its index in the caller's batch."""


class DelayRules(QueueRules):
    __slots__ = ("_delays",)

    def __init__(self, settings: QueueSettings, buffer: Buffer) -> None:
        super().__init__(settings, buffer)
        self._delays: Deadlines | None = None

    def new_entries(self, elements: list[object]) -> list[Entry]:
        """Finish the check of a write. This may run users' code, so it is no part of a step."""
        return self.buffer.new_entries(elements)

    def without_repeats(self, numbered: Numbered) -> Numbered:
        """Return the entries of a write that would now go in."""
        return numbered

    def put_entries(self, entries: list[Entry], delay: float) -> None:
        """Add new entries. The caller must settle."""
        self.admit(entries, delay)

    def admit(self, entries: list[Entry], delay: float) -> None:
        """The same, once they are sure to stay."""
        self.buffer.give_places(entries, self.size)
        self.total_in += len(entries)
        self.place(entries, delay)

    def count_refused(self, count: int) -> None:
        """Count rows that are dropped as they are written."""
        self.total_in += count
        self.dropped += count

    def release(self, entries: list[Entry]) -> None:
        """Hear that these have left for good."""

    def forget(self, entries: list[Entry]) -> None:
        """Hear that these have left without being read."""

    def place(self, entries: list[Entry], delay: float) -> None:
        """Let entries take their places, now or later. The caller must settle."""
        if not delay:
            self.buffer.add(entries)
            self.size += len(entries)
        elif entries:
            if self._delays is None:  # not sooner, since any timer slows the waiting calls down
                self._delays = self.new_timer(self._come_due)
            self.start_timer(self._delays, entries, delay)
            self.count_delayed(len(entries))

    def _come_due(self, entries: list[Entry]) -> None:
        self.buffer.add_delayed(entries)
        self.size += len(entries)
        self.count_delayed(-len(entries))
        self.settle()

    def stop_delays(self, entries: list[Entry]) -> list[Entry]:
        """Take out those of the entries that are delayed, and return them."""
        if self._delays is None:
            return []
        delayed = [entry for entry in entries if entry in self._delays]
        self._delays.stop(delayed)
        self.count_delayed(-len(delayed))
        return delayed

    # Timers

    def new_timer(self, on_due: OnDue) -> Deadlines:
        deadlines = Deadlines(on_due, waits_for_a_loop=False)
        if self.lock is not None:
            deadlines.use(self.lock)
        self.timers = [*self.timers, deadlines]
        return deadlines

    def start_timer(self, deadlines: Deadlines, keys: list[Any], seconds: float) -> None:
        if self.lock is None and running_loop() is None and self.loop is not None:
            deadlines.use(self.loop)  # its waiting calls go on when that runs again
        else:
            deadlines.follow_loop()
        deadlines.start(keys, seconds)

    def snapshot_nowait(self) -> Statistics:
        if self.timers and self.lock is None and self._may_run_timers():
            self.run_due_timers()
        return super().snapshot_nowait()

    def _may_run_timers(self) -> bool:
        """Whether this is the queue's thread, and not another loop than that of waiting calls."""
        if self.thread != get_ident():
            return False
        return not self.has_waiters() or running_loop() in (None, self.loop)

    def discard(self) -> None:
        for deadlines in self.timers:
            deadlines.stop_all()
        self.count_delayed(-self.delayed)
        super().discard()

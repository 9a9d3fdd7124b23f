"""A queue with `ttl_ms` or `unique_by`, which follows each element from its write to its end.

Invariants:
- Every row is an entry, so no call takes a fast path.
- An entry is in `_lives` until it expires or ends. One that expires while it is borrowed is dropped
  if it comes back.
- A key is in `_claimed` from the moment that its entry goes in until that ends.
"""

import math
from typing import Any

from aioflow._base import arguments
from aioflow._memory.queue.buffers import Borrowed, Buffer
from aioflow._memory.queue.delays import Numbered
from aioflow._memory.queue.dropping import DroppingQueue
from aioflow._memory.queue.entries import Entry
from aioflow._memory.queue.operations import Borrow, Dequeue, DequeueMany, EnqueueEntries
from aioflow._memory.queue.storage import MemoryQueue
from aioflow._objects.queue import Rows
from aioflow._objects.queue_settings import QueueSettings
from aioflow._waiting.counted_line import CountedRead


class _Unexpired(CountedRead[Any]):
    """A read whose rows may expire between its wake-up and its turn."""

    rules: Any

    def ready(self) -> bool:
        self.rules.run_due_timers()
        return super().ready()


class _Dequeue(_Unexpired, Dequeue):
    pass


class _DequeueMany(_Unexpired, DequeueMany):
    pass


class _Borrow(_Unexpired, Borrow):
    pass


class TrackedQueue(MemoryQueue):
    __slots__ = ("_claimed", "_lives", "_remember", "_remembered", "_ttl")
    has_fast_writes = False
    dequeue_type, dequeue_many_type, borrow_type = _Dequeue, _DequeueMany, _Borrow

    def __init__(self, settings: QueueSettings, buffer: Buffer) -> None:
        super().__init__(settings, buffer)
        ttl_ms, remember_ms = settings.options["ttl_ms"], settings.options["remember_ms"] or 0
        self._ttl = None if ttl_ms is None else ttl_ms / 1000
        self._remember = remember_ms / 1000 if remember_ms < arguments.FOR_EVER_MS else math.inf
        self._lives = self.new_timer(self._expire)
        self._remembered = self.new_timer(self._forgotten)
        self._claimed: set[object] = set()
        self.check = lambda value: self.new_entries([settings.schema.own(value)])[0]

    # Writes

    def new_entries(self, elements: list[object]) -> list[Entry]:
        entries = super().new_entries(elements)
        if self.settings.is_unique:
            for entry in entries:
                entry.key = self.settings.key_of(entry.element)
        return entries

    def check_many(self, values: object) -> tuple[int, Rows]:
        entries = self.new_entries(self.buffer.own_elements(values))
        return len(entries), entries

    def try_put(self, row: Any) -> bool:
        return self.try_put_many([row], 1)

    def try_put_many(self, rows: Any, count: int) -> bool:
        self.run_due_timers()
        entries = [entry for _, entry in self.without_repeats(list(enumerate(rows)))]
        if not self.can_put(len(entries)):
            return False
        self.count_refused(count - len(entries))
        self.put_entries(entries, 0)
        self.settle()
        return True

    def enqueue_op(self, row: Rows) -> EnqueueEntries:
        return self.entry_write_op(row, 0)

    def enqueue_many_op(self, rows: Rows, count: int) -> EnqueueEntries:
        return EnqueueEntries(self, rows, 0)

    def without_repeats(self, numbered: Numbered) -> Numbered:
        if not self.settings.is_unique:
            return numbered
        firsts: dict[object, tuple[int, Entry]] = {}
        for index, entry in numbered:
            if entry.key not in self._claimed and entry.key not in self._remembered:
                firsts.setdefault(entry.key, (index, entry))
        return list(firsts.values())

    def admit(self, entries: list[Entry], delay: float) -> None:
        if self._ttl is not None:
            self.start_timer(self._lives, entries, delay + self._ttl)
        if self.settings.is_unique:
            keys = [entry.key for entry in entries]
            self._claimed.update(keys)
            if self._remember:
                self.start_timer(self._remembered, keys, self._remember)
        super().admit(entries, delay)

    def serve_writers(self) -> None:
        """The writes before the first may have brought its keys, and then it needs less room."""
        writers = self.writers
        if writers.waiting and not writers.woken:
            write = next(iter(writers.waiting))
            assert isinstance(write, EnqueueEntries)
            write.come_first()
            if not write.want:
                writers.grant(write, 0)
        super().serve_writers()

    # Reads

    def can_take(self, rows: int) -> bool:
        self.run_due_timers()
        return super().can_take(rows)

    def take(self, is_fast: bool = False) -> Any:
        borrowed = self.buffer.borrow(1)
        return self._finish_read(borrowed, borrowed.entries[0].element)

    def take_many(self, count: int, is_fast: bool = False) -> Any:
        borrowed = self.buffer.borrow(count)
        return self._finish_read(borrowed, self.buffer.batch_or_restore(borrowed))

    def _finish_read(self, borrowed: Borrowed, result: object) -> Any:
        self.size -= borrowed.rows
        self.total_out += borrowed.rows
        self.release(borrowed.entries)
        self.settle()
        return result

    # The end of an entry

    def acknowledge(self, borrowed: Borrowed) -> None:
        self.release(borrowed.entries)
        super().acknowledge(borrowed)

    def release(self, entries: list[Entry]) -> None:
        self._lives.stop(entries)
        for entry in entries:
            self._claimed.discard(entry.key)
            entry.element = None  # the timer may refer to the entry for a while yet
        if not self._claimed:
            self._claimed.clear()  # this gives its memory back

    def forget(self, entries: list[Entry]) -> None:
        self.release(entries)
        self._remembered.stop(entry.key for entry in entries)

    def restore(self, borrowed: Borrowed) -> None:
        self.place(borrowed.entries, 0)

    def place(self, entries: list[Entry], delay: float) -> None:
        if self._ttl is not None:
            expired = [entry for entry in entries if entry not in self._lives]
            entries = [entry for entry in entries if entry in self._lives]
            self.forget(expired)
            self.dropped += len(expired)
        super().place(entries, delay)

    def _expire(self, entries: list[Entry]) -> None:
        queued = [entry for entry in entries if entry.is_in_heap]
        self.buffer.remove(queued)
        self.size -= len(queued)
        expired = queued + self.stop_delays(entries)
        self.forget(expired)
        self.dropped += len(expired)
        if self.size < self.readers.held:
            self.readers.revoke_all()
        self.settle()

    def _forgotten(self, keys: list[object]) -> None:
        """Nobody waits for that."""


class TrackedDroppingQueue(TrackedQueue, DroppingQueue):
    pass


def new_queue(settings: QueueSettings, buffer: Buffer) -> MemoryQueue:
    """Return the simplest storage that has these settings."""
    drops = settings.options.get("overflow", "wait") != "wait"
    if settings.is_unique or settings.options["ttl_ms"] is not None:
        return (TrackedDroppingQueue if drops else TrackedQueue)(settings, buffer)
    return (DroppingQueue if drops else MemoryQueue)(settings, buffer)

"""The rules that all queues share: who may write, who may read, and when the end comes.

Invariants:
- `size` counts the rows in the buffer, those held for woken readers included.
- Delayed rows take up room, and leased ones from the moment that they are held for the lease.
- A reader waits only if it is not first, or if fewer rows are spare than it needs.
- Once the woken writers have run, a writer waits only if it is not first, or lacks room.
- No reader gets the clean end while a waiting write could satisfy it, or a row that is held,
  leased or delayed.
- A write while `size < fast_write_below`, or a read while `size > fast_read_above`, is on the *fast
  path*: it need not wait and affects no waiter, so it may go straight to the buffer.
"""

from threading import get_ident
from typing import Any

from aioflow._base.errors import InvalidArgumentError
from aioflow._base.statistics import Statistics
from aioflow._memory.loan import PipelineLoans
from aioflow._memory.queue.buffers import Borrowed, Buffer
from aioflow._memory.storage import MemoryStorage
from aioflow._objects.queue_settings import QueueSettings
from aioflow._waiting.counted_line import CountedLine, CountedRead
from aioflow._waiting.line import Line, WaitingCall
from aioflow._waiting.seam import NOT_YET, LoanTerms

_UNBOUNDED = 1 << 62
ALL_ROOM = 1 << 63
"""Wanted by a streaming write, so that no other writer gets in between its rows."""
_SMALL_INT = 1 << 29
"""Keeps a bound among the ints that CPython compares on its fast path."""


class QueueRules(MemoryStorage[Statistics]):
    # With over 30 names in an instance's dict, CPython would read each of them more slowly.
    __slots__ = (
        "_away",
        "_floor",
        "_gathers",
        "_open_room",
        "buffer",
        "capacity",
        "delayed",
        "fast_read_above",
        "fast_write_below",
        "size",
        "total_in",
        "total_out",
        "watched",
    )
    settings: QueueSettings
    writers: Line[WaitingCall]
    readers: CountedLine
    has_fast_writes = True
    _was_reset = _is_discarded = False

    def __init__(self, settings: QueueSettings, buffer: Buffer) -> None:
        super().__init__(settings, Line(), CountedLine())
        self.buffer = buffer
        self.size = self.total_in = self.total_out = self.dropped = self.dead = 0
        self.fast_write_below = self.fast_read_above = 0
        self.joiners: Line[WaitingCall] = Line()
        self.watched = False
        """Whether `serve_watchers` has anything to do."""
        self._floor: int = settings.shared.get("min_after_dequeue", 0)
        self._gathers = buffer.gathers
        self.leased = self.delayed = 0
        self.pipeline_loans = PipelineLoans()
        self._set_bounds(self.max_size)

    def _set_bounds(self, capacity: int | None) -> None:
        self.bound = capacity or _UNBOUNDED
        """How many rows it keeps."""
        waits = self.settings.options.get("overflow", "wait") == "wait"
        self.capacity = self.bound if waits else _UNBOUNDED
        """Beyond how many rows a writer waits."""
        for write in self.writers.waiting:
            write.refit(self.capacity)
        self.count_leased(0)

    def apply_capacity(self, capacity: int | None) -> None:
        if capacity is not None and capacity <= self._floor:
            raise InvalidArgumentError(
                f"{self.label}: capacity={capacity} must be over min_after_dequeue={self._floor}"
            )
        self._set_bounds(capacity)

    def reset(self) -> None:
        self._was_reset = True  # the close that follows serves the joiners
        super().reset()

    def delete(self) -> None:
        super().delete()
        self.discard()

    def discard(self) -> None:
        """Drop the rows of a closed queue, and end its readers at once."""
        self._is_discarded = True
        self.readers.revoke_all()
        self.buffer.borrow(self.size)
        self.size, self._floor = 0, _UNBOUNDED  # nor can a leased row that comes back be read
        self.settle()

    # Moving rows

    def can_put(self, rows: int) -> bool:
        """Whether a write need not wait."""
        if self.closure.closed:
            raise self.closure.refused_write()
        if self.writers.waiting or self.room() < rows:
            return False
        if self.thread != get_ident():
            self.guard()
        return True

    def try_put(self, row: object) -> bool:
        if self.size < self.fast_write_below:
            self.put(row, True)
        elif not self.writers.waiting and self.can_put(1):
            self.put(row)
        else:
            return False
        return True

    def try_put_many(self, rows: object, count: int) -> bool:
        is_fast = self.size + count <= self.fast_write_below
        if not (is_fast or self.can_put(count)):
            return False
        self.put_many(rows, 0, count)
        if not is_fast:
            self.settle()
        return True

    def put(self, row: object, is_fast: bool = False) -> None:
        push = self.buffer.push
        push(row)
        self.size += 1
        self.total_in += 1
        if not is_fast and (self.readers.waiting or not self.writers.woken):
            self.settle()  # or else the last woken writer does

    def put_many(self, rows: object, start: int, stop: int) -> None:
        """Add rows. The caller must settle, unless the write is on the fast path."""
        self.buffer.extend(rows, start, stop)
        self.size += stop - start
        self.total_in += stop - start

    def can_take(self, rows: int) -> bool:
        """Whether a read need not wait."""
        if self.delayed:
            self.run_due_timers()
        readers = self.readers
        if readers.waiting or self.size - self._floor - readers.held < rows:
            return False
        if self.thread != get_ident():
            self.guard()
        return True

    def try_take(self) -> Any:
        if self.size > self.fast_read_above:
            return self.take(True)
        return self.take() if not self.readers.waiting and self.can_take(1) else NOT_YET

    def try_take_many(self, count: int) -> Any:
        is_fast = self.size - count >= self.fast_read_above
        return self.take_many(count, is_fast) if is_fast or self.can_take(count) else NOT_YET

    def take(self, is_fast: bool = False) -> Any:
        buffer = self.buffer
        pop = buffer.pop_merged if buffer.must_merge else buffer.pop
        element = pop()
        self.size -= 1
        self.total_out += 1
        if is_fast:
            return element
        readers, writers = self.readers, self.writers
        if readers.waiting:
            if writers.waiting or not readers.woken:  # else the last woken reader settles
                self.settle()
        elif not writers.woken or self.lock:  # else the last woken writer does, in this thread
            self.settle()
        return element

    def take_many(self, count: int, is_fast: bool = False) -> Any:
        batch = self.buffer.pop_many(count)
        self.size -= count
        self.total_out += count
        if not is_fast:
            self.settle()
        return batch

    def borrow(self, count: int, terms: LoanTerms) -> Borrowed:
        borrowed = self.buffer.borrow(count)
        self.size -= count
        self.pipeline_loans.count(count, terms)
        self.count_leased(count)
        return borrowed

    def acknowledge(self, borrowed: Borrowed) -> None:
        self.total_out += borrowed.rows
        self.count_leased(-borrowed.rows)

    def count_leased(self, change: int) -> None:
        self.leased += change
        self._recount_room()
        self.settle()

    def count_delayed(self, change: int) -> None:
        """The caller must settle."""
        self.delayed += change
        self._recount_room()

    def _recount_room(self) -> None:
        if self.delayed:
            self.stop_fast_reads()
        self._away = self.leased + self.delayed - self.pipeline_loans.rows
        room = min(self.bound - self._away, _SMALL_INT)
        self._open_room = room if self.has_fast_writes and not self.closure.closed else 0

    def run_due_timers(self) -> None:
        """Do what has fallen due while the loop was blocked, or while there was none.

        It changes the counts, so a call does it before it looks at them.
        """
        self.guard()
        for deadlines in self.timers:
            deadlines.catch_up()

    # Counting

    def counted(self) -> int:
        """Count the rows that no reader has gathered."""
        if self._is_discarded:
            return 0
        if not self._gathers:
            return self.size
        return 0 if self.readers.waiting else self.size - self.readers.held

    def occupied(self) -> int:
        """Count the rows that take up room."""
        readers = self.readers
        if not self._gathers:
            return self.size + self._away
        ungathered = 0 if readers.waiting else self.size - readers.held
        return ungathered + readers.held_in_room + self._away

    def room(self) -> int:
        return self.capacity - self.occupied() - self.writers.held

    def spare(self) -> int:
        """Count the rows that a reader could take and that are not held for one."""
        return self.size - self._floor - self.readers.held

    def leftovers(self) -> int:
        return 0 if self._is_discarded else self.size + self.leased + self.delayed

    def statistics(self) -> Statistics:
        counts = self.counts(self.counted(), self.total_in, self.total_out)
        return Statistics(
            *counts, leased=self.leased, dropped=self.dropped, dead=self.dead, delayed=self.delayed
        )

    def waiters(self) -> list[WaitingCall]:
        return [*super().waiters(), *self.joiners.waiters()]

    def has_waiters(self) -> bool:
        return super().has_waiters() or bool(self.joiners.count())

    def state(self) -> str:
        gathered = self.size - self.counted()
        return super().state() + (f", gathered={gathered}" if gathered else "")

    # Serving

    def add_first_writer(self, write: WaitingCall) -> Any:
        """Let a write wait on the open queue. If that is full, there is nobody to serve."""
        self.writers.waiting[write] = None
        if self.readers.waiting or self.size - self.readers.held < self.capacity:
            self.settle()
            return None
        self.fast_write_below, self.fast_read_above = 0, _UNBOUNDED
        return NOT_YET

    def add_first_reader(self, read: CountedRead[Any]) -> Any:
        """Let a read wait on the open queue. If that is empty, there is nobody to serve."""
        self.readers.waiting[read] = None
        if self.writers.waiting or self.size > self.readers.held:
            self.settle()
            return None
        self.fast_write_below, self.fast_read_above = 0, _UNBOUNDED
        return NOT_YET

    def settle(self) -> None:
        """Serve both lines, and work out which calls may take the fast path."""
        writers, readers, too_few = self.writers, self.readers, 0
        if readers.waiting:
            if writers.waiting and not self._gathers:
                self.serve_writers()  # so that a priority reader sees every row that fits
            too_few = readers.serve(self.size - self._floor, self)
        if writers.waiting:
            too_few = 0
            self.serve_writers()
            if readers.waiting and self.closure.closed:  # its last writer may have gone
                readers.serve(self.size - self._floor, self)
        if readers.waiting:
            room = self._open_room - writers.held
            self.fast_write_below = too_few and min(self.size + too_few, room)
        elif writers.waiting:
            self.fast_write_below = 0
        else:
            leaving = readers.held - readers.held_in_room
            gathered = leaving if self._gathers and self._open_room else 0
            self.fast_write_below = self._open_room + gathered - writers.held
        # A writer that is already woken will wake the others when it runs, all in one go.
        has_entries = self.buffer.must_merge or self.delayed
        if readers.waiting or has_entries or (writers.waiting and not writers.woken):
            self.fast_read_above = _UNBOUNDED
        else:
            self.fast_read_above = self._floor + readers.held
        if self.watched:
            self.serve_watchers()

    def serve_watchers(self) -> None:
        """Serve those who wait for the queue to be empty, or forgotten."""
        joiners = self.joiners
        if self.closure.reason is not None:
            for joiner in list(joiners.waiting):
                joiners.fail(joiner, self.closure.broken())
        elif self._was_reset or self.is_drained():
            for joiner in list(joiners.waiting):
                joiners.grant(joiner, 0)
        if (joiners.waiting or self.closure.closed) and not self.writers.count():
            self.readers.tell_flushers()
        self.watched = bool(joiners.waiting or self.readers.flushers)
        self.fast_read_above = max(self.fast_read_above, 1)

    def is_drained(self) -> bool:
        return not (self.leftovers() or self.writers.count())

    def stop_fast_reads(self) -> None:
        self.fast_read_above = _UNBOUNDED

    def serve(self, line: Line[Any]) -> None:
        if line is self.writers:
            self.serve_writers()
        elif line is self.joiners:
            self.serve_watchers()
        else:
            self.readers.serve(self.size - self._floor, self)

    def serve_writers(self) -> None:
        writers = self.writers
        waiting, room = writers.waiting, self.capacity - self.occupied()
        if room <= writers.held and self._gathers:
            return
        while waiting:
            write = next(iter(waiting))
            want = write.want
            if want > room - writers.held:
                can_stream = want == ALL_ROOM and room > 0 and not writers.woken
                if not can_stream and (self._gathers or not self._deadlocked()):
                    return
            writers.grant(write, want)

    def _deadlocked(self) -> bool:
        """Whether only a write over the capacity can help the first reader."""
        readers = self.readers
        if not readers.waiting or readers.woken or self.writers.woken:
            return False
        return not self._away and next(iter(readers.waiting)).least > self.spare()

    def once_closed(self, read: CountedRead[Any], spare: int) -> int | None:
        if self._is_discarded:
            return 0
        if self.writers.count():
            return None
        if read.small and spare > 0:
            return spare
        # An error must wake everyone, however long a lease's block takes.
        awaited = self.leftovers() - self.pipeline_loans.unawaited
        within_reach = awaited if self.closure.reason is None else self.size
        return 0 if within_reach < (1 if read.small else read.want) else None

    def after_close(self) -> None:
        self._floor, self._open_room = _UNBOUNDED if self._is_discarded else 0, 0
        self.settle()

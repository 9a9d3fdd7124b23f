"""A queue's rules and operations, as the storage under its front."""

from collections.abc import Callable
from typing import Any

from aioflow._memory.queue import for_threads
from aioflow._memory.queue.buffers import Buffer, DequeBuffer
from aioflow._memory.queue.entries import Entry
from aioflow._memory.queue.operations import (
    Borrow,
    Dequeue,
    DequeueMany,
    Enqueue,
    EnqueueEntries,
    EnqueueEntry,
    EnqueueMany,
    EnqueueOverCapacity,
    Join,
)
from aioflow._memory.queue.retries import RetryRules
from aioflow._objects.front import writers_sources
from aioflow._objects.queue import AnyQueue, QueueStorage, Rows, ThreadSteps, WrapQueue
from aioflow._objects.queue_settings import QueueSettings
from aioflow._objects.reading import Poll
from aioflow._waiting.counted_line import CountedLine
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import NOT_YET, LoanTerms

_NOTHING, _UNSURE = Poll.NOTHING, Poll.UNSURE  # looking a member up takes as long as a poll


class MemoryQueue(RetryRules, QueueStorage):
    dequeue_type, dequeue_many_type, borrow_type = Dequeue, DequeueMany, Borrow
    _letters_front: AnyQueue

    def __init__(self, settings: QueueSettings, buffer: Buffer) -> None:
        super().__init__(settings, buffer)
        self.check = buffer.check

    def ends(self) -> tuple[Callable[[Rows], object], Callable[[], Any]]:
        return self.buffer.push, self.buffer.pop

    def thread_steps(self) -> ThreadSteps:
        return for_threads.thread_steps(self, checks_values=self.check is not None)

    def poll(self) -> Any:
        if self.lock is not None:
            return _UNSURE
        if (self.size or self.delayed) and (element := self.try_take()) is not NOT_YET:
            return element
        return _UNSURE if self.closure.closed else _NOTHING

    def line_to_stand_in(self) -> CountedLine | None:
        """With `min_after_dequeue`, a resting read would seem to starve, and let a writer in."""
        return self.readers if self.lock is None and self.spare() <= 0 and not self._floor else None

    def check_many(self, values: object) -> tuple[int, Rows]:
        return self.buffer.check_many(values)

    def enqueue_op(self, row: Rows) -> Waiter[bool | None]:
        write = EnqueueOverCapacity() if self in writers_sources.get() else Enqueue()
        write.rules, write.line, write.row = self, self.writers, row
        write.want, write.error = 1, None
        return write

    def enqueue_many_op(self, rows: Rows, count: int) -> EnqueueMany:
        return EnqueueMany(self, rows, count)

    def delayed_op(self, value: object, seconds: float) -> EnqueueEntry:
        [entry] = self.new_entries([self.settings.schema.own(value)])
        return self.entry_write_op(entry, seconds)

    def delayed_many_op(self, values: object, seconds: float) -> EnqueueEntries | None:
        entries = self.new_entries(self.buffer.own_elements(values))
        return EnqueueEntries(self, entries, seconds) if entries else None

    def entry_write_op(self, entry: Entry, delay: float) -> EnqueueEntry:
        write = EnqueueEntry(self, [entry], delay)
        write.ignores_capacity = self in writers_sources.get()
        return write

    def read_op(self) -> Dequeue:
        read = self.dequeue_type()
        read.rules, read.line, read.error = self, self.readers, None
        read.want = read.least = 1
        return read

    def dequeue_many_op(
        self, method: str, count: int, small: bool, linger: float | None
    ) -> DequeueMany:
        return self.dequeue_many_type(self, method, count, small, linger)

    def borrow_op(self, terms: LoanTerms) -> Borrow:
        return self.borrow_type(self, terms)

    def join_op(self) -> Join:
        return Join(self)

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        return self.exclusively(self._open_dead_letters, wrap)

    def _open_dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        if self.letters is None:
            name = f"{self.names.name} dead letters" if self.names.name else "dead letters"
            options = {"name": name, "container": self.names.container}
            settings = QueueSettings("FIFOQueue", None, None, None, options)
            self.letters = letters = MemoryQueue(settings, DequeBuffer(settings.schema))
            letters.use_lock(self.lock)
            self._letters_front = wrap(letters)
            self.serve_watchers()
        return self._letters_front

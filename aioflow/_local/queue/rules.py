"""The rules that all queues share: who may write, who may read, and when the end comes.

Invariants:
- `_size` counts the rows in the buffer, those held for woken readers included.
- A reader waits only if it is not first, or if fewer rows are spare than it needs.
- Once the woken writers have run, a writer waits only if it is not first, or lacks room.
- A write below `_write_gate`, or a read above `_read_gate`, affects no waiter.
- No reader gets the end while a waiting write, a held row or a leased row could satisfy it.
"""

import math
from asyncio import get_running_loop
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import FlowError
from aioflow._contract.queue import B, ReadableQueue, T
from aioflow._contract.statistics import Statistics
from aioflow._local.counted_reads import CountedReads, Read, batch_read
from aioflow._local.queue.buffers import Buffer
from aioflow._waiting.line import Line, Waiter

_UNBOUNDED = 1 << 62
_ALL_ROOM = 1 << 63
"""Held for a streaming write, so that no other writer gets in between its rows."""
_SHUT = _UNBOUNDED
_SMALL_INT = 1 << 29
"""Keeps a gate among the ints that CPython compares on its fast path."""


class _Enqueue(Waiter):
    call = "enqueue()"
    streams = False


class _EnqueueMany(_Enqueue):
    def __init__(self, rows: int, streams: bool) -> None:
        self.call = f"enqueue_many({rows} rows)"
        self.want = 1 if streams else rows
        self.streams = streams


class _Dequeue(Read):
    call = "dequeue()"


class Queue(CountedReads, ReadableQueue[T, B]):
    """A queue over any buffer."""

    _writers: Line[_Enqueue]
    _pop: Callable[[], T]

    def _open(self, capacity: int | None, buffer: Buffer, floor: int = 0) -> None:
        capacity = arguments.limit("capacity", capacity)
        self._settings |= {"capacity": capacity, **buffer.schema.settings()}
        self._capacity = capacity or _UNBOUNDED
        self._buffer, self._schema = buffer, buffer.schema
        self._check, self._push, self._pop = buffer.check, buffer.push, buffer.pop
        self._gathers = buffer.gathers
        self._floor = floor
        self._writers, self._readers = Line(in_order=True), Line(in_order=True)
        self._size = self._leased = self._total_out = self._write_gate = self._read_gate = 0
        self._count_leased(0)

    # Writing

    async def enqueue(self, value: T, *, timeout_ms: float | None = None) -> None:
        """Wait for room, then add one element.

        Raises:
            ClosedError: The queue is closed.

        Cancellation:
            A call that is cancelled or times out adds nothing, and passes its turn on.
        """
        if timeout_ms is not None:
            timeout_ms = arguments.timeout(timeout_ms)  # now in seconds
        if self._check is not None:
            value = self._check(value)
        writers = self._writers
        if self._size < self._write_gate and writers.budget:
            writers.budget -= 1
            self._push(value)
            self._size += 1
            return
        if self._closure.closed:
            raise self._closure.refused_write()
        if not writers.waiting and writers.budget and self._room() > 0:
            self._guard()
            writers.budget -= 1
        else:
            await self._wait(writers, _Enqueue(), timeout_ms)
        self._push(value)
        self._size += 1
        if self._readers.waiting or not writers.woken:  # else the last woken writer will settle
            self._settle()

    def enqueue_nowait(self, value: T) -> None:
        """As `enqueue`, but raise `WouldBlockError` in place of waiting."""
        if self._check is not None:
            value = self._check(value)
        quiet = self._size < self._write_gate
        if not quiet:
            if self._closure.closed:
                raise self._closure.refused_write()
            self._guard()
            if self._writers.waiting or self._room() < 1:
                self._without_waiting(self._writers, _Enqueue())
        self._push(value)
        self._size += 1
        if not quiet:
            self._settle()

    async def enqueue_many(self, values: B, *, timeout_ms: float | None = None) -> None:
        """Wait for room for a whole batch, then add it.

        A batch larger than the capacity streams in, with no other writer's rows in between.

        Raises:
            ClosedError: The queue is closed.

        Cancellation:
            A batch that fits the capacity goes in whole or not at all. A larger one keeps the
            rows that went in; after a timeout or a close, the error's `enqueued` counts them.
        """
        timeout = arguments.timeout(timeout_ms)
        count, rows = self._buffer.check_many(values)
        writers = self._writers
        if count and self._closure.closed:
            raise self._closure.refused_write()
        if count > self._capacity:
            await self._stream(count, rows, timeout)
            return
        if not count:
            await writers.pause()
            return
        if writers.budget and not writers.waiting and self._room() >= count:
            self._guard()
            writers.budget -= 1
        else:
            await self._wait(writers, _EnqueueMany(count, streams=False), timeout)
        try:
            self._buffer.extend(rows, 0, count)
            self._size += count
        finally:
            self._settle()

    async def _stream(self, count: int, rows: Any, timeout: float | None) -> None:
        write = _EnqueueMany(count, streams=True)
        if timeout == 0:
            raise self._too_late(write)
        clock = get_running_loop().time
        deadline = clock() + (math.inf if timeout is None else timeout)
        done = 0
        try:
            while done < count:
                if done:
                    write.future = None
                    timeout = None if timeout is None else max(0, deadline - clock())
                await self._wait(self._writers, write, timeout, first=done > 0)
                stop = min(count, done + max(1, self._room()))
                self._buffer.extend(rows, done, stop)
                self._size += stop - done
                done = stop
        except FlowError as error:
            error.enqueued = done
            raise
        finally:
            self._settle()

    # Reading

    async def dequeue(self, *, timeout_ms: float | None = None) -> T:
        """Wait for an element, then remove and return it.

        Raises:
            OutOfRangeError: The queue is closed and empty.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        if timeout_ms is not None:
            timeout_ms = arguments.timeout(timeout_ms)  # now in seconds
        readers = self._readers
        if self._size > self._read_gate and readers.budget:
            readers.budget -= 1
            self._size -= 1
            self._total_out += 1
            return self._pop()
        if not readers.waiting and readers.budget and self._spare() > 0:
            self._guard()
            readers.budget -= 1
        else:
            await self._wait(readers, _Dequeue(), timeout_ms)
        value = self._pop()
        self._size -= 1
        self._total_out += 1
        if readers.woken and readers.waiting and not self._writers.waiting:
            self._write_gate = 0  # until the last woken reader settles
        else:
            self._settle()
        return value

    def dequeue_nowait(self) -> T:
        """As `dequeue`, but raise `WouldBlockError` in place of waiting."""
        self._guard()
        if self._readers.waiting or self._spare() < 1:
            self._without_waiting(self._readers, _Dequeue())
        value = self._pop()
        self._size -= 1
        self._total_out += 1
        self._settle()
        return value

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> B:
        readers = self._readers
        if self._size - self._read_gate >= count > 0 and readers.budget:
            readers.budget -= 1
            rows: B = self._buffer.pop_many(count)
            self._size -= count
            self._total_out += count
            return rows
        if not count:
            await readers.pause()
        elif readers.budget and not readers.waiting and self._spare() >= count:
            self._guard()
            readers.budget -= 1
        else:
            count = await self._wait_for_rows(batch_read(method, count, small, linger), timeout)
        try:
            batch: B = self._buffer.pop_many(count)
            self._size -= count
            self._total_out += count
        finally:
            self._settle()
        return batch

    @asynccontextmanager
    async def _lease(self, n: int | None, timeout: float | None) -> AsyncIterator[Any]:
        count = await self._wait_for_rows(batch_read("lease", n or 1, True, 0), timeout)
        taken = self._buffer.take(count)
        self._size -= count
        self._count_leased(count)
        try:
            yield self._buffer.element(taken) if n is None else self._buffer.batch(taken)
        except BaseException:
            self._buffer.restore(taken)
            self._size += count
            raise
        else:
            self._total_out += count
        finally:
            self._count_leased(-count)

    def _count_leased(self, change: int) -> None:
        self._leased += change
        room = min(self._capacity - self._leased, _SMALL_INT)
        self._open_room = 0 if self._closure.closed else room
        self._settle()

    # Looking

    async def size(self) -> int:
        """Count the elements, less those that a waiting reader has gathered. Never suspends."""
        return self._counted()

    def statistics_nowait(self) -> Statistics:
        """As `statistics`, for callbacks."""
        total_in = self._total_out + self._leftovers()
        return Statistics(*self._counts(self._counted(), total_in, self._total_out))

    def _state(self) -> str:
        aside = {"gathered": self._size - self._counted(), "leased": self._leased}
        return super()._state() + "".join(f", {name}={n}" for name, n in aside.items() if n)

    def _leftovers(self) -> int:
        return self._size + self._leased

    # The rules

    def _counted(self) -> int:
        if not self._gathers:
            return self._size
        return 0 if self._readers.waiting else self._size - self._readers.held

    def _room(self) -> int:
        return self._capacity - self._counted() - self._leased - self._writers.held

    def _spare(self) -> int:
        return self._size - self._floor - self._readers.held

    def _settle(self) -> None:
        """Serve both lines. Then set the gates: the sizes at which a call needs no closer look."""
        writers, readers, too_few = self._writers, self._readers, 0
        if readers.waiting:
            if writers.waiting and not self._gathers:
                self._serve_writers()  # so that a priority reader sees every row that fits
            too_few = self._serve_readers()
        if writers.waiting:
            too_few = 0
            self._serve_writers()
            if readers.waiting and self._closure.closed:  # its last writer may have been cancelled
                self._serve_readers()
        if readers.waiting:
            self._write_gate = too_few and min(self._size + too_few, self._open_room - writers.held)
            self._read_gate = _SHUT
        elif writers.waiting:
            # A writer that is already woken will wake the others when it runs, all in one go.
            self._write_gate = 0
            self._read_gate = self._floor + readers.held if writers.woken else _SHUT
        else:
            gathered = readers.held if self._gathers and self._open_room else 0
            self._write_gate = self._open_room + gathered - writers.held
            self._read_gate = self._floor + readers.held

    def _serve(self, line: Line[Any]) -> None:
        if line is self._writers:
            self._serve_writers()
        else:
            self._serve_readers()
        self._write_gate, self._read_gate = 0, _SHUT  # until the next settle

    def _serve_writers(self) -> None:
        writers = self._writers
        waiting, room = writers.waiting, self._capacity - self._counted() - self._leased
        while waiting:
            write = next(iter(waiting))
            want = write.want
            if want > room - writers.held and (self._gathers or not self._deadlocked()):
                return
            if write.streams:
                if writers.woken:
                    return
                want = _ALL_ROOM
            writers.grant(write, want)

    def _deadlocked(self) -> bool:
        """Whether only a write over the capacity can help the first reader."""
        readers = self._readers
        if not readers.waiting or readers.woken or self._writers.woken:
            return False
        return not self._leased and next(iter(readers.waiting)).least > self._spare()

    def _serve_closed(self, read: Read, spare: int) -> bool:
        if self._writers.count():
            return False
        if read.small and spare > 0:
            self._readers.grant(read, spare)
        elif self._leftovers() < (1 if read.small else read.want):
            self._end(read)
        else:
            return False
        return True

    def _after_close(self) -> None:
        self._floor = self._open_room = 0
        self._settle()

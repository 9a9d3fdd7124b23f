"""The methods of the four queues, and of subscriptions.

A call takes the first of three ways that is open to it: a quiet one goes straight to the buffer,
one that need not wait goes through the rules, and any other becomes an operation.
"""

from collections.abc import Callable, Iterator
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import FlowError
from aioflow._base.statistics import Statistics
from aioflow._base.variables import B, T
from aioflow._memory.primitive import Primitive
from aioflow._memory.queue.for_threads import fast_dequeue, fast_enqueue
from aioflow._memory.queue.operations import (
    Borrow,
    Dequeue,
    DequeueMany,
    Enqueue,
    EnqueueMany,
    Join,
)
from aioflow._memory.queue.rules import QueueRules
from aioflow._objects.iteration import Poll, Reads
from aioflow._objects.lease import Lease
from aioflow._objects.leases import LoanTerms
from aioflow._objects.queue import DeadLetter, ReadableQueue
from aioflow._objects.writers import Writable
from aioflow._waiting.seam import NOT_YET, Operation
from aioflow._waiting.threads.blocking import (
    BlockingBorrowable,
    BlockingObject,
    BlockingWritable,
    Runner,
)

_NOTHING, _UNSURE = Poll.NOTHING, Poll.UNSURE  # looking a member up takes as long as a poll


class QueueReader(Primitive[Statistics], ReadableQueue[T, B]):
    """The read side, which is all that a subscription has."""

    _rules: QueueRules
    _pop: Callable[[], T]

    def __init__(self, rules: QueueRules, thread_safe: bool) -> None:
        super().__init__(rules, thread_safe)
        buffer = rules.buffer
        self._schema = buffer.schema
        self._check, self._push, self._pop = buffer.check, buffer.push, buffer.pop

    async def dequeue(self, *, timeout_ms: float | None = None) -> T:
        """Wait for an element, then remove and return it.

        Raises:
            OutOfRangeError: The queue is closed and empty.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        if timeout_ms is not None:
            timeout_ms = arguments.timeout(timeout_ms)  # now in seconds
        rules, reading = self._rules, self._reading
        size, budget = rules.size, reading.budget
        if size > rules.fast_read_above and budget:
            rules.size = size - 1
            reading.budget = budget - 1
            rules.total_out += 1
            pop = self._pop
            return pop()
        element: T
        if size and budget and not rules.readers.waiting and rules.can_take(1):
            reading.budget -= 1
            element = rules.take()
        else:
            element = await reading.run(Dequeue(rules), timeout_ms)
        return element

    def dequeue_nowait(self) -> T:
        """As `dequeue`, but raise `WouldBlockError` in place of waiting."""
        rules = self._rules
        element: T = (
            rules.take() if rules.lock is None and rules.can_take(1) else self._now(Dequeue(rules))
        )
        return element

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> B:
        rules, reading = self._rules, self._reading
        batch: B
        if not count:
            await reading.pause()
            batch = self._schema.stack([])
        elif rules.size - count >= rules.fast_read_above and reading.budget:
            reading.budget -= 1
            batch = rules.buffer.pop_many(count)
            rules.size -= count
            rules.total_out += count
        elif reading.budget and rules.can_take(count):
            reading.budget -= 1
            batch = rules.take_many(count)
        else:
            batch = await reading.run(DequeueMany(rules, method, count, small, linger), timeout)
        return batch

    def __port__(self) -> QueueRules:
        return self._rules

    def __read__(self) -> Operation[Any]:
        return self._for_a_task(Dequeue(self._rules))

    def __poll__(self) -> Any:
        rules = self._rules
        if rules.lock is not None:
            return _UNSURE
        if rules.size and rules.can_take(1):
            return rules.take()
        return _UNSURE if rules.closure.closed else _NOTHING

    def __claim__(self, terms: LoanTerms) -> Operation[Any]:
        return self._for_a_task(Borrow(self._rules, terms.rows, terms))

    def _lease(self, n: int | None, timeout: float | None) -> Lease[Any]:
        return Lease(lambda: self._reading.run(Borrow(self._rules, n), timeout))

    async def size(self) -> int:
        """Count the elements, less those that a waiting reader has gathered. Never suspends."""
        return self._rules.look(self._rules.counted)


class Queue(QueueReader[T, B], Writable):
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
            check = self._check  # as `self._check(value)`, Python 3.11 would look for a method
            value = check(value)
        rules = self._rules
        writing = self._writing
        size = rules.size
        budget = writing.budget
        if size < rules.fast_write_below and budget:
            push = self._push
            push(value)
            rules.size = size + 1
            writing.budget = budget - 1
            rules.total_in += 1
        elif budget and not rules.writers.waiting and rules.can_put(1):
            writing.budget -= 1
            rules.put(value)
        else:
            await writing.run(Enqueue(rules, value), timeout_ms)

    def enqueue_nowait(self, value: T) -> None:
        """As `enqueue`, but raise `WouldBlockError` in place of waiting."""
        if self._check is not None:
            value = self._check(value)
        rules = self._rules
        lock = rules.lock
        if lock is None and rules.put_if_fast(value):
            return
        write = Enqueue(rules, value)
        if (lock and lock.is_in_a_step()) or rules.exclusively(write.go_ahead) is NOT_YET:
            self._now(write)

    async def enqueue_many(self, values: B, *, timeout_ms: float | None = None) -> None:
        """Wait for room for a whole batch, then add it.

        A batch larger than the capacity streams in, with no other writer's rows in between.

        Raises:
            ClosedError: The queue is closed.

        Cancellation:
            A batch that fits the capacity goes in whole or not at all. A larger one keeps the
            rows that went in; after a timeout or a close, the error's `enqueued` counts them.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        rules, writing = self._rules, self._writing
        count, rows = rules.buffer.check_many(values)
        if not count:
            await writing.pause()
        elif rules.size + count <= rules.fast_write_below and writing.budget:
            writing.budget -= 1
            rules.put_many(rows, 0, count)
        elif writing.budget and rules.can_put(count):
            writing.budget -= 1
            rules.put_many(rows, 0, count)
            rules.settle()
        else:
            await self._stream(EnqueueMany(rules, rows, count), timeout)

    async def _stream(self, write: EnqueueMany, timeout: float | None) -> None:
        clock = self._writing.time
        deadline = None if timeout is None else clock() + timeout
        try:
            while True:
                await self._writing.run(write, timeout)
                if write.done == write.count:
                    return
                timeout = None if deadline is None else max(0, deadline - clock())
        except FlowError as error:
            error.enqueued = write.done
            raise

    async def join(self, timeout_ms: float | None = None) -> None:
        """Wait until the queue is empty, and nothing is leased or waiting for a retry.

        Raises:
            BrokenError: The queue was closed with an error.

        Cancellation:
            Changes nothing.
        """
        await self._reading.run(Join(self._rules), arguments.timeout(timeout_ms))


class BlockingSubscription(BlockingObject[Statistics], BlockingBorrowable[T, B]):
    """`subscription.blocking`: a twin of each async method of `Subscription`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    def __init__(self, target: QueueReader[T, B], runner: Runner) -> None:
        super().__init__(target, runner)
        self.dequeue = runner.twin(target.dequeue)
        self.dequeue_many = runner.twin(target.dequeue_many)
        self.dequeue_up_to = runner.twin(target.dequeue_up_to)
        self.size = runner.twin(target.size)
        self.batches = runner.iterator(target.batches)
        if isinstance(target, QueueReader):
            self.dequeue = fast_dequeue(target.__port__(), self.dequeue)

    def __iter__(self) -> Iterator[T]:
        if not isinstance(self._target, QueueReader):
            return super().__iter__()

        async def dequeue() -> T:  # so that a `for` has the fast path too
            return self.dequeue()

        return self._runner.iterator(lambda: Reads(self._target, dequeue))()


class BlockingQueue(BlockingSubscription[T, B], BlockingWritable):
    """`queue.blocking`: a twin of each async method of `FIFOQueue`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    def __init__(self, target: Queue[T, B], runner: Runner) -> None:
        super().__init__(target, runner)
        self.enqueue = runner.twin(target.enqueue)
        self.enqueue_many = runner.twin(target.enqueue_many)
        self.join = runner.twin(target.join)
        if isinstance(target, Queue) and target.__port__().buffer.check is None:
            self.enqueue = fast_enqueue(target.__port__(), self.enqueue)

    @property
    def dead_letters(self) -> "BlockingQueue[DeadLetter[T]]":
        return BlockingQueue(*self._runner.attribute("dead_letters"))

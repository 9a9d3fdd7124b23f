"""A queue, wherever it is kept: its storage's protocol, its methods and its twin."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from operator import attrgetter
from typing import (
    Any,
    Generic,
    NamedTuple,
    Protocol,
    runtime_checkable,
)

from aioflow._base import arguments
from aioflow._base.errors import OutOfRangeError, WouldBlockError
from aioflow._base.statistics import Statistics
from aioflow._base.variables import B, T
from aioflow._objects.blocking import (
    BlockingBorrowable,
    BlockingFront,
    BlockingReads,
    BlockingWritable,
    iterator_twin,
    twin,
)
from aioflow._objects.front import Front, Writable, WritableStorage, is_replaced
from aioflow._objects.queue_settings import QueueSettings
from aioflow._objects.reading import Borrowable, BorrowableStorage, Readable
from aioflow._waiting.seam import NOT_YET, Driver, Operation
from aioflow._waiting.threads.runner import Runner
from aioflow._workers.errands import put_off_ctrl_c

NO_DELAY = 0
"""The default of a pause. Telling it by identity is the fastest way to skip its check."""
Rows = Any
"""One checked element, or a checked batch, in its storage's own form."""


class DeadLetter(NamedTuple, Generic[T]):
    """An element that has used up its queue's `max_attempts`."""

    value: T
    """The element."""
    attempts: int
    """How many of its leases failed."""
    reason: str
    """The type and text of its last error, up to 2 kB."""


class ThreadSteps(NamedTuple):
    """The same as `try_put` and `try_take`, for a plain thread. The lists outlast a Ctrl-C."""

    run: Callable[[Callable[[list[Any]], None], list[Any]], None]
    """Takes one of the steps, with its list."""
    put: Callable[[list[Any]], None]
    """Moves the value out of its list, unless that must wait."""
    take: Callable[[list[Any]], None]
    """Moves an element into its list, unless that must wait."""


class ReaderStorage(BorrowableStorage, Protocol):
    """The read side of a queue."""

    settings: QueueSettings

    # The fast paths, which a storage opens by moving their bounds

    size: int = 0
    total_out: int = 0
    fast_read_above: int = 0
    """While `size` is above this, a read only has to `pop` its element and count it."""

    def ends(self) -> tuple[Callable[[Rows], object], Callable[[], Any]]:
        """Return `push`, for the writes of a `QueueStorage`, and `pop`."""
        return NotImplemented, NotImplemented

    # Calls that need not wait. A read that must wait gives `NOT_YET`.

    def try_take(self) -> Any:
        return NOT_YET

    def try_take_many(self, count: int) -> Any:
        return NOT_YET

    def thread_steps(self) -> ThreadSteps:
        return ThreadSteps(lambda step, argument: None, NotImplemented, NotImplemented)

    # The rest

    def dequeue_many_op(
        self, method: str, count: int, small: bool, linger: float | None
    ) -> Operation[Any]:
        """With `small`, it takes a short batch from a closed queue."""

    def dead_letters(self, wrap: "WrapQueue") -> "AnyQueue":
        """Return their front. `wrap` makes one, if there is none."""


class QueueStorage(ReaderStorage, WritableStorage[Any], Protocol):
    check: Callable[[Any], Rows] | None
    """Checks one element. It is None if a value needs no check, and is its own row."""
    total_in: int = 0
    fast_write_below: int = 0
    """While `size` is below this, a write only has to `push` its row and count it."""

    def try_put(self, row: Rows) -> bool:
        return False

    def try_put_many(self, rows: Rows, count: int) -> bool:
        return False

    def check_many(self, values: object) -> tuple[int, Rows]:
        """Check a batch, and count its elements."""

    def enqueue_op(self, row: Rows) -> Operation[object]: ...

    def enqueue_many_op(self, rows: Rows, count: int) -> Operation[object]:
        """It gives True if only some rows have gone in, and must then be driven again."""

    def delayed_op(self, value: object, seconds: float) -> Operation[object]:
        """Check one element, and return its write."""

    def delayed_many_op(self, values: object, seconds: float) -> Operation[object] | None:
        """Check a batch, and return a write like that of `enqueue_many_op`; None if it is empty."""

    def join_op(self) -> Operation[object]: ...


@runtime_checkable
class WritesInBulk(Protocol):
    """A storage for which one write of many elements is far cheaper than many of one."""

    async def enqueue_some(self, values: Sequence[object]) -> int:
        """Write the first value, as `enqueue` does, and the next that fit now. Return how many."""


class QueueReader(Front[Statistics], Borrowable[T, B]):
    """The read side, which is all that a subscription has."""

    _flow_storage: ReaderStorage

    def __init__(self, storage: ReaderStorage) -> None:
        super().__init__(storage)
        self._schema = storage.settings.schema
        self._push, self._pop = storage.ends()

    async def dequeue(self, *, timeout_ms: float | None = None) -> T:
        """Wait for an element, then remove and return it.

        Raises:
            OutOfRangeError: The queue is closed and empty.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        if timeout_ms is not None:
            timeout_ms = arguments.timeout(timeout_ms)  # now in seconds
        storage, reading = self._flow_storage, self._reading
        size, budget = storage.size, reading.budget
        element: T
        if size > storage.fast_read_above and budget:
            storage.size = size - 1
            reading.budget = budget - 1
            storage.total_out += 1
            pop = self._pop  # as `self._pop()`, Python 3.11 would look for a method
            element = pop()
        elif size and budget and (element := storage.try_take()) is not NOT_YET:
            reading.budget -= 1
        else:
            element = await reading.run(storage.read_op(), timeout_ms)
        return element

    async def dequeue_many(self, n: int, /, *, timeout_ms: float | None = None) -> B:
        """Wait for `n` elements, then remove and return exactly that many, as a batch.

        Raises:
            OutOfRangeError: The queue is closed with fewer than `n`. They stay.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        count = self._batch_size(n, 0)
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        return await self._dequeue_batch("dequeue_many", count, False, None, timeout)

    async def dequeue_up_to(
        self, n: int, /, *, linger_ms: float | None = None, timeout_ms: float | None = None
    ) -> B:
        """As `dequeue_many`, but take a short batch from a closed queue.

        With `linger_ms`, also accept fewer once that long has passed since the call first had a
        row, or when `timeout_ms` runs out with a row there.

        Raises:
            OutOfRangeError: The queue is closed and empty.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        count, timeout = self._batch_size(n, 0), arguments.timeout(timeout_ms)
        linger = arguments.linger(linger_ms)
        return await self._dequeue_batch("dequeue_up_to", count, True, linger, timeout)

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> B:
        storage, reading = self._flow_storage, self._reading
        batch: B
        if not count:
            await self._pass_over_an_empty_batch(reading)
            batch = self._schema.stack([])
        elif reading.budget and (batch := storage.try_take_many(count)) is not NOT_YET:
            reading.budget -= 1
        else:
            batch = await reading.run(
                storage.dequeue_many_op(method, count, small, linger), timeout
            )
        return batch

    async def _pass_over_an_empty_batch(self, driver: Driver) -> None:
        await self._flow_storage.snapshot()  # it fails if the queue is gone
        await driver.pause()

    def batches(self, n: int, *, linger_ms: float | None = None) -> AsyncIterator[B]:
        """Iterate over `dequeue_up_to(n, linger_ms=linger_ms)` until the clean end."""
        return self._batch_reads(lambda: self.dequeue_up_to(n, linger_ms=linger_ms), n, linger_ms)

    async def size(self) -> int:
        """Count the elements, less those that a waiting reader has gathered.

        In one process it never suspends.
        """
        size: int = (await self._flow_storage.snapshot()).size
        return size

    def _read_one(self) -> Coroutine[Any, Any, T]:
        return self.dequeue()

    @property
    def dead_letters(self) -> "QueueFront[DeadLetter[T]]":
        """The elements that have used up `max_attempts`. It closes when this queue has ended."""
        return self._flow_storage.dead_letters(self._wrap_dead_letters)

    def _wrap_dead_letters(self, storage: QueueStorage) -> "AnyQueue":
        return QueueFront(storage)


class QueueFront(QueueReader[T, B], Writable[Statistics]):
    _flow_storage: QueueStorage

    def __init__(self, storage: QueueStorage) -> None:
        super().__init__(storage)
        self._check = storage.check

    async def enqueue(
        self, value: T, *, timeout_ms: float | None = None, delay_ms: float = 0
    ) -> None:
        """Wait for room, then add one element. Readers get it no sooner than `delay_ms` later.

        Raises:
            ClosedError: The queue is closed.

        Cancellation:
            A call that is cancelled or times out adds nothing, and passes its turn on.
        """
        if timeout_ms is not None:
            timeout_ms = arguments.timeout(timeout_ms)  # now in seconds
        if delay_ms is not NO_DELAY and (delay := arguments.delay(delay_ms)):
            await self._writing.run(self._flow_storage.delayed_op(value, delay), timeout_ms)
            return
        if self._check is not None:
            check = self._check
            value = check(value)
        storage, writing = self._flow_storage, self._writing
        size, budget = storage.size, writing.budget
        if size < storage.fast_write_below and budget:
            push = self._push
            push(value)
            storage.size = size + 1
            writing.budget = budget - 1
            storage.total_in += 1
        elif budget and storage.try_put(value):
            writing.budget -= 1
        else:
            await writing.run(storage.enqueue_op(value), timeout_ms)

    async def enqueue_many(
        self, values: B, *, timeout_ms: float | None = None, delay_ms: float = 0
    ) -> None:
        """Wait for room for a whole batch, then add it. `delay_ms` is for each of its elements.

        A batch larger than the capacity streams in, with no other writer's rows in between.

        Raises:
            ClosedError: The queue is closed.

        Cancellation:
            A batch that fits the capacity goes in whole or not at all. A larger one keeps the
            rows that went in; after a timeout or a close, the error's `enqueued` counts them.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        storage, writing = self._flow_storage, self._writing
        if delay_ms is not NO_DELAY and (delay := arguments.delay(delay_ms)):
            write = storage.delayed_many_op(values, delay)
        else:
            count, rows = storage.check_many(values)
            if count and writing.budget and storage.try_put_many(rows, count):
                writing.budget -= 1
                return
            write = storage.enqueue_many_op(rows, count) if count else None
        if write is None:
            await self._pass_over_an_empty_batch(writing)
            return
        deadline = None if timeout is None else writing.time() + timeout
        while await writing.run(write, timeout):
            timeout = None if deadline is None else max(0, deadline - writing.time())

    async def join(self, timeout_ms: float | None = None) -> None:
        """Wait until the queue is empty, and nothing is leased or delayed.

        Raises:
            BrokenError: The queue was closed with an error.

        Cancellation:
            Changes nothing.
        """
        timeout = arguments.timeout(timeout_ms)
        await self._reading.run(self._flow_storage.join_op(), timeout)


AnyQueue = QueueFront[Any, Any]
WrapQueue = Callable[[QueueStorage], AnyQueue]


# Kept for `is_replaced`, since a user may patch a method on the class itself.
ORIGINAL_ENQUEUE, ORIGINAL_DEQUEUE = QueueFront.enqueue, QueueReader.dequeue


class BlockingSubscription(BlockingFront[Statistics], BlockingBorrowable[T, B]):
    """`subscription.blocking`: a twin of each async method of `Subscription`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    _dequeue = twin(QueueReader[T, B].dequeue)
    dequeue_many = twin(QueueReader[T, B].dequeue_many)
    dequeue_up_to = twin(QueueReader[T, B].dequeue_up_to)
    batches = iterator_twin(QueueReader[T, B].batches)
    size = twin(QueueReader.size)

    def __init__(self, target: QueueReader[T, B], runner: Runner) -> None:
        super().__init__(target, runner)
        self._run, self._put, self._take = target._flow_storage.thread_steps()

    def dequeue(self, *, timeout_ms: float | None = None) -> T:
        if timeout_ms is not None:
            arguments.timeout(timeout_ms)
        run = self._run
        taken: list[T] = []
        try:
            run(self._take, taken)
        except KeyboardInterrupt:
            if not taken:
                raise
            put_off_ctrl_c()
        return taken[0] if taken else self._dequeue(timeout_ms=timeout_ms)

    def __iter__(self) -> Iterator[T]:
        if any(is_replaced(self._target, each) for each in (ORIGINAL_DEQUEUE, Readable.__aiter__)):
            return super().__iter__()
        return _Dequeues(self)

    @property
    def dead_letters(self) -> "BlockingQueue[DeadLetter[T]]":
        return BlockingQueue(*self._flow_runner.derive(attrgetter("dead_letters")))


class _Dequeues(BlockingReads[T]):
    """It calls the twin's own `dequeue`, which is faster than running the front's."""

    def __init__(self, queue: BlockingSubscription[T, Any]) -> None:
        super().__init__(queue._flow_runner, queue._target, aiter)  # noqa: SLF001
        self._queue = queue

    def __next__(self) -> T:
        try:
            return self._queue.dequeue()
        except OutOfRangeError:
            raise StopIteration from None


class BlockingQueue(BlockingSubscription[T, B], BlockingWritable):
    """`queue.blocking`: a twin of each async method of `FIFOQueue`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks, and a plain
    `for` to iterate.
    """

    _enqueue = twin(QueueFront[T, B].enqueue)
    enqueue_many = twin(QueueFront[T, B].enqueue_many)
    join = twin(QueueFront.join)

    def enqueue(self, value: T, *, timeout_ms: float | None = None, delay_ms: float = 0) -> None:
        if delay_ms is not NO_DELAY:
            self._enqueue(value, timeout_ms=timeout_ms, delay_ms=delay_ms)
            return
        if timeout_ms is not None:
            arguments.timeout(timeout_ms)
        run, unwritten = self._run, [value]
        try:
            run(self._put, unwritten)
        except WouldBlockError:  # this has interrupted a step, and the usual path puts it off
            pass
        except KeyboardInterrupt:
            if unwritten:
                raise
            put_off_ctrl_c()
        if unwritten:
            self._enqueue(value, timeout_ms=timeout_ms)

"""A queue's waiting calls."""

from collections import deque
from typing import Any

from aioflow._base.errors import FlowError
from aioflow._memory.loan import Borrowing, LocalLoan
from aioflow._memory.queue.delays import DelayRules
from aioflow._memory.queue.entries import Entry
from aioflow._memory.queue.retries import RetryRules
from aioflow._memory.queue.rules import ALL_ROOM, QueueRules
from aioflow._waiting.counted_line import CountedRead
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import NOT_YET, Caller


class _Writing(Waiter[bool | None]):
    __slots__ = ()
    rules: QueueRules

    def validate(self) -> None:
        if self.rules.closure.closed:
            raise self.rules.closure.refused_write()

    def enlist(self, caller: Caller) -> Any:
        """A write that waits behind another affects nobody."""
        rules = self.rules
        if caller.loop is not rules.loop or not caller.may_wait or rules.closure.closed:
            return super().enlist(caller)
        self.caller = caller
        waiting = self.line.waiting
        if waiting:
            waiting[self] = None
            return NOT_YET
        return rules.add_first_writer(self)


class Enqueue(_Writing):
    """`enqueue_op` sets its attributes, which is faster than a constructor."""

    __slots__ = ("error", "held", "row", "want")
    row: object
    can_be_put_off = True

    def call(self) -> str:
        return "enqueue()"

    def go_ahead(self) -> Any:
        return None if self.rules.try_put(self.row) else NOT_YET

    def commit(self) -> None:
        if self.error is not None:
            raise self.take_error()
        line = self.line
        del line.woken[self]
        line.held -= 1
        self.rules.put(self.row)


class EnqueueOverCapacity(Enqueue):
    __slots__ = ()

    def enlist(self, caller: Caller) -> None:
        self.enlist_over_capacity(caller)


class EnqueueMany(_Writing):
    """A batch that is larger than the capacity streams: it is driven again until it is `done`."""

    def __init__(self, rules: QueueRules, rows: object, count: int) -> None:
        self.rules, self.line = rules, rules.writers
        self.rows, self.count = rows, count
        self.done = 0
        self.refit(rules.capacity)

    def refit(self, capacity: int) -> None:
        self.streams = self.count > capacity or self.done > 0
        self.want = ALL_ROOM if self.streams else self.count

    def call(self) -> str:
        return f"enqueue_many({self.count} rows)"

    def enlist(self, caller: Caller) -> None:
        if self.done:  # it has kept its place
            self.caller = caller
            self.rules.settle()
        elif self.streams and not caller.may_wait:
            self.validate()
            raise caller.out_of_time(f"{self.rules.label}: {self.call()}", self.rules.state())
        else:
            super().enlist(caller)

    def take_error(self) -> BaseException:
        error = super().take_error()
        if isinstance(error, FlowError):
            error.enqueued = self.done
        return error

    def move(self) -> bool:
        rules, stop = self.rules, self.count
        if self.streams:
            stop = min(stop, self.done + max(1, rules.room()))
        rules.put_many(self.rows, self.done, stop)
        return self._go_on_from(stop)

    def _go_on_from(self, done: int) -> bool:
        self.done = done
        if done < self.count:
            self.line.add(self)
            self.line.waiting.move_to_end(self, last=False)
        else:
            self.rules.settle()
        return done < self.count


class EnqueueEntries(EnqueueMany):
    """A write that is delayed, or whose queue follows each element. Repeats need no room.

    It looks for them as it begins, as it becomes first in line, and as its rows go in.
    """

    rules: DelayRules
    ignores_capacity = False

    def __init__(self, rules: DelayRules, entries: list[Entry], delay: float) -> None:
        self._left, self._delay = deque(enumerate(entries)), delay
        self._has_come_first = False
        super().__init__(rules, None, len(entries))

    def refit(self, capacity: int) -> None:
        self.streams = bool(self._left) and (len(self._left) > capacity or self.done > 0)
        self.want = ALL_ROOM if self.streams else len(self._left)

    def _drop_repeats(self) -> None:
        self._left = deque(self.rules.without_repeats(list(self._left)))
        self.refit(self.rules.capacity)

    def come_first(self) -> None:
        if not self._has_come_first:
            self._has_come_first = True
            self._drop_repeats()

    def enlist(self, caller: Caller) -> None:
        if not self.done:
            self.rules.run_due_timers()
            self._drop_repeats()
            if self.ignores_capacity or not self._left:
                return self.enlist_over_capacity(caller)
        return super().enlist(caller)

    def move(self) -> bool:
        rules, left = self.rules, self._left
        count = min(len(left), max(1, rules.room())) if self.streams else len(left)
        going = [left.popleft() for _ in range(count)]
        entries = [entry for _, entry in rules.without_repeats(going)]
        done = going[-1][0] + 1 if left else self.count
        rules.count_refused(done - self.done - len(entries))
        rules.put_entries(entries, self._delay)
        return self._go_on_from(done)


class EnqueueEntry(EnqueueEntries):
    can_be_put_off = True

    def call(self) -> str:
        return "enqueue()"


class _Reading(CountedRead[Any]):
    rules: QueueRules

    def validate(self) -> None:
        if self.rules.delayed:
            self.rules.run_due_timers()

    def enlist(self, caller: Caller) -> Any:
        """A read that waits behind another affects nobody. Delays may need their timer moved."""
        rules = self.rules
        if (
            caller.loop is not rules.loop
            or not caller.may_wait
            or rules.closure.closed
            or rules.delayed
        ):
            return super().enlist(caller)
        self.caller = caller
        if self.line.standing is not None:
            self.line.end_standing()
        waiting = self.line.waiting
        if waiting:
            waiting[self] = None
            return NOT_YET
        return rules.add_first_reader(self)


class Dequeue(_Reading):
    """`read_op` sets its attributes."""

    __slots__ = ("error", "held", "least", "want")  # read faster than the defaults on a class

    def call(self) -> str:
        return "dequeue()"

    def go_ahead(self) -> Any:
        return self.rules.try_take()

    def commit(self) -> Any:
        if self.error is not None:
            raise self.take_error()
        line = self.line
        del line.woken[self]
        line.held -= 1
        return self.rules.take()


class DequeueMany(_Reading):
    def __init__(
        self, rules: QueueRules, method: str, count: int, small: bool, linger: float | None
    ) -> None:
        self.rules, self.line = rules, rules.readers
        self.method = method
        self.ask_for(count, small, linger)

    def call(self) -> str:
        return f"{self.method}({self.want})"

    def move(self) -> Any:
        return self.rules.take_many(self.rows_to_take(self.rules.spare()))


class Borrow(Borrowing):
    rules: RetryRules

    def validate(self) -> None:
        if self.rules.timers:
            self.rules.run_due_timers()
        self.rules.watched |= self.terms.flushes

    def borrow(self, rows: int) -> LocalLoan:
        rules = self.rules
        borrowed = rules.borrow(rows, self.terms)
        loan = LocalLoan(rules, borrowed, borrowed.rows, self.terms)
        if borrowed.entries and rules.counts_attempts:
            loan.failed_before = any(entry.attempts for entry in borrowed.entries)
        copy = rules.buffer.copy_batch if self.terms.rows else rules.buffer.copy_one
        try:
            loan.value = copy(borrowed)
        except MemoryError:
            loan.put_back()
            raise
        return loan


class Join(Waiter[None]):
    rules: QueueRules

    def __init__(self, rules: QueueRules) -> None:
        self.rules, self.line = rules, rules.joiners

    def call(self) -> str:
        return "join()"

    def validate(self) -> None:
        self.rules.run_due_timers()
        self.rules.watched = True

    def move(self) -> None:
        pass

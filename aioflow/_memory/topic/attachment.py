"""One handle's way into a named subscription, which it can leave while the others stay."""

import dataclasses
import weakref
from typing import Any, TypeVar, cast

from aioflow._base.closing import Closure, reason_of
from aioflow._base.statistics import Statistics
from aioflow._memory.queue.operations import Borrow, Dequeue, DequeueMany
from aioflow._memory.queue.storage import MemoryQueue
from aioflow._objects.queue import AnyQueue, WrapQueue
from aioflow._objects.reading import Poll
from aioflow._objects.topic import SubscriptionStorage
from aioflow._waiting.counted_line import CountedLine, CountedRead
from aioflow._waiting.line import Ending
from aioflow._waiting.seam import NOT_YET, Caller, Driver, LoanTerms, Operation

T = TypeVar("T")
_NEVER = 1 << 62


class _AttachedRead(CountedRead[Any]):
    attachment: "Attachment"

    def go_ahead(self) -> Any:
        return NOT_YET if self.attachment.detached else super().go_ahead()

    def enlist(self, caller: Caller) -> Any:
        if self.attachment.detached is None:
            self.attachment.reads.add(self)
            return super().enlist(caller)
        self.guard()
        self.caller, self.error = caller, Ending(self.attachment.detached)
        return None


class AttachedDequeue(_AttachedRead, Dequeue):
    pass


class AttachedDequeueMany(_AttachedRead, DequeueMany):
    pass


class AttachedBorrow(_AttachedRead, Borrow):
    pass


class Attachment(SubscriptionStorage):
    """It passes all on to the subscription, except for a close. That makes the reads above."""

    is_remote = False
    fast_read_above = _NEVER

    def __init__(self, subscription: MemoryQueue) -> None:
        self.subscription, self.settings = subscription, subscription.settings
        self.lock, self.label = subscription.lock, subscription.label
        self.exclusively = subscription.exclusively
        self.is_thread_safe = subscription.is_thread_safe
        self.counts_attempts = subscription.counts_attempts
        self.detached: Closure | None = None
        """How this handle was closed."""
        self.reads: weakref.WeakSet[_AttachedRead] = weakref.WeakSet()

    @property
    def closure(self) -> Closure:  # type: ignore[override]
        return self.detached or self.subscription.closure

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.subscription.size

    def drivers(self) -> tuple[Driver, Driver]:
        return self.subscription.drivers()

    def for_any_task(self, operation: Operation[T]) -> Operation[T]:
        return self.subscription.for_any_task(operation)

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        return self.subscription.dead_letters(wrap)

    def __repr__(self) -> str:
        return repr(self.subscription)

    # Reads

    def poll(self) -> Any:
        return Poll.UNSURE if self.detached else self.subscription.poll()

    def line_to_stand_in(self) -> CountedLine | None:
        return None if self.detached else self.subscription.line_to_stand_in()

    def try_take(self) -> Any:
        return NOT_YET if self.detached else self.subscription.try_take()

    def try_take_many(self, count: int) -> Any:
        return NOT_YET if self.detached else self.subscription.try_take_many(count)

    def read_op(self) -> _AttachedRead:
        return self._own(self.subscription.read_op())

    def dequeue_many_op(
        self, method: str, count: int, small: bool, linger: float | None
    ) -> _AttachedRead:
        return self._own(self.subscription.dequeue_many_op(method, count, small, linger))

    def borrow_op(self, terms: LoanTerms) -> _AttachedRead:
        return self._own(self.subscription.borrow_op(terms))

    def _own(self, read: CountedRead[Any]) -> _AttachedRead:
        attached = cast(_AttachedRead, read)
        attached.attachment = self
        return attached

    # Its end

    async def snapshot(self) -> Statistics:
        return self.snapshot_nowait()

    def snapshot_nowait(self) -> Statistics:
        return dataclasses.replace(self.subscription.snapshot_nowait(), closed=self.closure.closed)

    async def close(self, cancel: bool, error: BaseException | None) -> None:
        self.close_nowait(cancel, error)

    async def end(self, error: BaseException | None) -> None:
        self.close_nowait(True, error)

    def close_nowait(self, cancel: bool, error: BaseException | None) -> None:
        reason_of(error)  # so that a close that is put off cannot fail
        self.subscription.exclusively_soon(self._detach, error)

    def _detach(self, error: BaseException | None) -> None:
        subscription = self.subscription
        if subscription.deleted:
            return
        subscription.guard()
        self.detached = closure = dataclasses.replace(self.closure, watchers=[])
        closure.close(True, error)
        for read in list(self.reads):
            if read in subscription.readers.waiting:
                subscription.readers.fail(read, Ending(closure))
        subscription.settle()

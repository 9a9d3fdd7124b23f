"""The last part of a run, which hands items to a task or to a plain thread.

The item that the consumer has in hand is *consumed* when it asks for the next, or when its block
ends cleanly. Only then are the elements behind it acknowledged.
"""

import asyncio
import contextlib
import queue
import time
from collections import deque
from typing import Any

from aioflow._base.errors import BackendError, BrokenError, ClosedError, EnqueueCancelledError
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import END, Item, Marker
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.source import Source
from aioflow._flow.pipeline.stage import Stage
from aioflow._workers.calls import resolve
from aioflow._workers.errands import LONGEST_SLEEP
from aioflow._workers.portal import Portal

_NOT_THE_ITEMS_FAULT = BackendError, BrokenError, ClosedError, EnqueueCancelledError
_MOST_HANDED_AHEAD = 16


def _second_consumer() -> RuntimeError:
    return RuntimeError("a run has one consumer: for several, run it into a queue")


class Consumer:
    def __init__(self, engine: Engine, source: Source, upstream: Stage) -> None:
        self.engine, self.source, self._upstream = engine, source, upstream
        self.tally = Tally("consumer")
        self._stopwatch = self.tally.new_stopwatch()
        self._in_hand: Item | None = None

    def _take(self) -> Item | None:
        while True:
            item = self._upstream.take()
            if type(item) is not Marker or item is END:
                return item
            self.engine.doorbell.ring()

    def consume(self) -> None:
        if self._in_hand is not None:
            self.tally.done += 1
            self.engine.ledger.settle(self._in_hand.loans)
            self._in_hand = None

    def leave(self, error: BaseException | None) -> None:
        """End the run, with what ended the consumer's block."""
        if error is None:
            self.consume()
        self.engine.halt()
        is_its_fault = isinstance(error, Exception) and not isinstance(error, _NOT_THE_ITEMS_FAULT)
        if is_its_fault and error is not self.engine.failure and self._in_hand is not None:
            assert isinstance(error, Exception)
            self.tally.failed += 1
            self.engine.ledger.charge(self._in_hand.loans, error)
        self._in_hand = None
        self.engine.stop()

    def raise_what_ended_it(self) -> None:
        """Return only if the run has ended cleanly."""
        if self.engine.failure is not None:
            raise self.engine.failure
        if self.source.error is not None and not self.engine.is_halted:
            raise self.source.error

    def close(self) -> None:
        pass


class TaskConsumer(Consumer):
    def __init__(self, engine: Engine, source: Source, upstream: Stage) -> None:
        super().__init__(engine, source, upstream)
        self._next: Item | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._handed_at = 0.0

    async def next(self) -> Item:
        """Consume the item in hand. Return another or `END`, or raise what ended the run."""
        engine = self.engine
        if self._waiter is not None:
            raise _second_consumer()
        self.consume()
        engine.doorbell.ring()
        item = None if engine.is_halted else self._next or self._take()
        if item is None and not engine.is_halted:
            self._waiter = engine.loop.create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
            item = self._next
        self._next = None
        if item is None or item is END or engine.is_halted:
            self.raise_what_ended_it()
            return END
        self._in_hand, self._handed_at = item, engine.loop.time()
        return item

    def consume(self) -> None:
        if self._in_hand is not None:
            self._stopwatch.seconds += self.engine.loop.time() - self._handed_at
            super().consume()

    def fill(self) -> bool:
        if self._waiter is None or self._next is not None:
            return False
        self._next = self._take()
        if self._next is None:
            return False
        resolve(self._waiter)
        return True

    def halt(self) -> None:
        if self._waiter is not None:
            resolve(self._waiter)


class ThreadConsumer(Consumer):
    """A trip to the loop for each item would be slow, so what is ready is handed over ahead.

    The thread only counts what it has asked for and got, and the loop does the rest. So
    `next_value` can be interrupted anywhere, and called again.
    """

    def __init__(self, engine: Engine, source: Source, upstream: Stage) -> None:
        super().__init__(engine, source, upstream)
        self._for_the_thread: deque[Item] = deque()
        self._unconsumed: deque[Item] = deque()
        """The loop's own record of what it has handed over."""
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._got = self._asked = 0
        self._handed_at: float | None = None
        self._has_ended = self._is_waiting = False

    def next_value(self, portal: Portal) -> Any:
        """In the consumer's thread."""
        portal.check_caller("next()")
        self._stop_the_stopwatch()
        self._asked = self._got + 1
        self.engine.doorbell.ring_from_a_thread()
        ready = self._for_the_thread
        if not ready:
            self._wait()
        if self.engine.is_halted or (item := ready[0]) is END:
            portal.check_loop()
            self.raise_what_ended_it()
            raise StopIteration
        self._handed_at = time.monotonic()
        del ready[0]
        self._got += 1
        return item.value

    def _wait(self) -> None:
        if self._is_waiting:
            raise _second_consumer()
        try:
            self._is_waiting = True
            while not self._for_the_thread and not self.engine.is_halted:
                with contextlib.suppress(queue.Empty):
                    self._wake_ups.get(timeout=LONGEST_SLEEP)
        finally:
            self._is_waiting = False

    def _stop_the_stopwatch(self) -> None:
        handed_at, self._handed_at = self._handed_at, None
        if handed_at is not None:
            self._stopwatch.seconds += time.monotonic() - handed_at

    def fill(self) -> bool:
        asked = self._catch_up()
        ahead = self.tally.done + len(self._unconsumed) - asked
        has_taken = False
        while ahead < _MOST_HANDED_AHEAD and not self._has_ended and (item := self._take()):
            self._for_the_thread.append(item)
            has_taken, self._has_ended = True, item is END
            if not self._has_ended:
                self._unconsumed.append(item)
                ahead += 1
        before, self._upstream.handed_ahead = self._upstream.handed_ahead, max(0, ahead)
        if has_taken:
            self._wake()
        return has_taken or self._upstream.handed_ahead < before

    def _catch_up(self) -> int:
        """Consume the items before the one that was last asked for, and return its number."""
        asked = self._asked
        while self.tally.done < asked - 1:
            self._in_hand = self._unconsumed.popleft()
            self.consume()
        return asked

    def leave(self, error: BaseException | None) -> None:
        self._catch_up()
        if self._got > self.tally.done:
            self._in_hand = self._unconsumed.popleft()
            self._stop_the_stopwatch()
        super().leave(error)

    def halt(self) -> None:
        self._wake()

    def _wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

"""The end of a run, which hands items to a task or to a plain thread.

The item that the consumer has in hand is *consumed* when it asks for the next, or when its block
ends cleanly. Only then are the elements behind it acknowledged.
"""

import asyncio
import contextlib
import logging
import queue
import time
from collections import deque
from itertools import islice, takewhile
from typing import Any

from aioflow._base.errors import BackendError, BrokenError, ClosedError, EnqueueCancelledError
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import END, Item, Marker
from aioflow._flow.pipeline.report import Tally
from aioflow._flow.pipeline.source import Source
from aioflow._flow.pipeline.stage import Stage
from aioflow._workers.blocks import end_this_thread_at_exit
from aioflow._workers.calls import resolve
from aioflow._workers.errands import longest_sleep
from aioflow._workers.portal import Portal

_NOT_THE_ITEMS_FAULT = BackendError, BrokenError, ClosedError, EnqueueCancelledError


def _second_consumer() -> RuntimeError:
    return RuntimeError("a run has one consumer: for several, run it into a queue")


class Consumer:
    def __init__(self, engine: Engine, source: Source, upstream: Stage) -> None:
        self.engine, self.source, self._input = engine, source, upstream.ready
        self.tally = Tally("consumer")
        self._stopwatch = self.tally.new_stopwatch()
        self._in_hand: Item | None = None
        self._handed_at = 0.0
        self._has_raised_failure = False

    def look(self) -> None:
        raise NotImplementedError

    def _let_go(self) -> None:
        """Be done with the item in hand, if there is one."""
        raise NotImplementedError

    def _consume(self, item: Item) -> None:
        self.tally.done += 1
        if item.loans:
            self.engine.ledger.acknowledge(item.loans)

    def _skip_markers(self) -> None:
        while self._input and type(self._input[0]) is Marker and self._input[0] is not END:
            del self._input[0]

    def leave(self, error: BaseException | None) -> None:
        """End the run, with what ended the consumer's block."""
        if error is None:
            self._let_go()
        self.look()
        self.engine.halt()
        item, self._in_hand = self._in_hand, None
        is_charged = error is not self.engine.failure and not isinstance(
            error, _NOT_THE_ITEMS_FAULT
        )
        if item is not None and isinstance(error, Exception) and is_charged:
            self.tally.failed += 1
            self.engine.ledger.put_back(item.loans, error)
        self.engine.stop()

    def report_unheard(self, error: BaseException | None) -> None:
        """At the very end, raise what has yet to come out. If `error` is in the way, log it."""
        heard = error, (self.engine.failure if self._has_raised_failure else None)
        unheard = [each for each in self.engine.unheard if all(each is not h for h in heard)]
        first = unheard.pop(0) if unheard and error is None else None
        for each in unheard:
            logging.getLogger("aioflow").error("a pipeline's clean-up failed", exc_info=each)
        if first is not None:
            raise first

    def _raise_what_ended_it(self) -> None:
        """Return only if the run has ended cleanly."""
        if self.engine.failure is not None:
            self._has_raised_failure = True
            raise self.engine.failure
        if self.source.error is not None and not self.engine.is_halted:
            raise self.source.error


class TaskConsumer(Consumer):
    _waiter: asyncio.Future[None] | None = None

    async def next(self) -> Item:
        """Consume the item in hand. Return another or `END`, or raise what ended the run."""
        engine, items = self.engine, self._input
        if self._waiter is not None:
            raise _second_consumer()
        self._let_go()
        while not engine.is_halted:
            engine.doorbell.ring()
            self._skip_markers()
            if items:
                break
            self._waiter = engine.loop.create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
        if engine.is_halted or items[0] is END:
            self._raise_what_ended_it()
            return END
        self._in_hand, self._handed_at = items.popleft(), engine.loop.time()
        return self._in_hand

    def _let_go(self) -> None:
        if self._in_hand is not None:
            item, self._in_hand = self._in_hand, None
            self._stopwatch.seconds += self.engine.loop.time() - self._handed_at
            self._consume(item)

    def following(self, most: int) -> list[Any]:
        """Return the values that are ready behind the item in hand, and leave them there."""
        items = takewhile(lambda item: type(item) is not Marker, islice(self._input, most))
        return [item.value for item in items]

    def consume_following(self, count: int) -> None:
        """Consume the item in hand, and so many of those."""
        self._let_go()
        for _ in range(count):
            self._consume(self._input.popleft())

    def look(self) -> None:
        if self._waiter is not None and (self._input or self.engine.is_halted):
            resolve(self._waiter)


class ThreadConsumer(Consumer):
    """The thread takes what is ready by itself, since a trip to the loop for each would be slow.

    Items move in statements that call nothing, so `next_value` can be interrupted by Ctrl-C
    anywhere, and then called again.
    """

    def __init__(self, engine: Engine, source: Source, upstream: Stage) -> None:
        super().__init__(engine, source, upstream)
        self._done_with: deque[Item] = deque()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_waiting = False

    def next_value(self, portal: Portal) -> Any:
        """In the consumer's thread."""
        engine, items = self.engine, self._input
        self._let_go()
        if not items or type(items[0]) is Marker:
            self._wait(portal)
        if engine.is_halted or items[0] is END:
            end_this_thread_at_exit()
            portal.check_loop()
            self._raise_what_ended_it()
            raise StopIteration
        self._handed_at = time.monotonic()
        self._in_hand = item = items[0]
        del items[0]
        try:
            engine.doorbell.ring_from_a_thread()
        except BaseException:
            self._in_hand = None
            items.appendleft(item)
            raise
        return item.value

    def _let_go(self) -> None:
        if self._in_hand is not None:
            self._done_with += (self._in_hand,)
            self._in_hand = None
            self._stopwatch.seconds += time.monotonic() - self._handed_at

    def _wait(self, portal: Portal) -> None:
        portal.check_caller("next()")
        if self._is_waiting:
            raise _second_consumer()
        try:
            self._is_waiting = True
            while True:
                self._skip_markers()
                self.engine.doorbell.ring_from_a_thread()
                if not self._input and not self.engine.is_halted:
                    with contextlib.suppress(queue.Empty):
                        self._wake_ups.get(timeout=longest_sleep())
                elif self.engine.is_halted or self._input[0] is END or type(self._input[0]) is Item:
                    return
        finally:
            self._is_waiting = False

    def look(self) -> None:
        while self._done_with:
            self._consume(self._done_with.popleft())
        if (self._input or self.engine.is_halted) and self._wake_ups.empty():
            self._wake_ups.put(None)

"""One run: what moves its items, its tasks, and its end.

A run is a row of *stages*, the source and then one for each step, with the consumer at its end. No
stage waits. Each leaves its results in its `ready` deque, and the next takes as many as it has room
for. `_move_items` has them all do so, whenever the `doorbell` has rung: for a call that is done, an
item that is consumed, or a timer. Only the workers, which call users' code, have tasks.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from aioflow._flow.pipeline.item import Item
from aioflow._flow.pipeline.ledger import Ledger
from aioflow._flow.pipeline.report import Report, Tally
from aioflow._workers.calls import Doorbell, resolve
from aioflow._workers.cancelling import wait_until_done
from aioflow._workers.worker import CannotWork, Stopped, Worker

_MOST_PASSES = 4
"""After so many in a row, other tasks get a turn."""


class StageLike(Protocol):
    tally: Tally
    ready: deque[Item]
    """Its results and markers. The next stage, or the consumer's thread, pops them."""

    def collect(self) -> None:
        """Pass on what its workers have done."""

    def fill(self) -> None:
        """Take in what it has room for."""

    def halt(self) -> None:
        """Stop its workers and timers, and start nothing more."""

    def close(self) -> None:
        """Free what it holds, once the run's tasks have ended."""


class ConsumerLike(Protocol):
    tally: Tally

    def look(self) -> None:
        """Wake the consumer, if there is an item for it or the run has halted."""


class Engine:
    """Add the stages and the consumer, and `start`. In the end call `stop`, and then `close`."""

    consumer: ConsumerLike

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        self.ledger = Ledger()
        self.doorbell = Doorbell(self._move_items)
        self.stages: list[StageLike] = []
        self.failure: BaseException | None = None
        self.unheard: list[BaseException] = []
        """The errors of `fail_at_any_time` that have yet to come out."""
        self.is_halted = False
        self.watchers: list[Callable[[], None]] = []
        """Called when items have moved, and when the run has halted."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._halted = self.loop.create_future()
        self._began = self.loop.time()
        self._ended: float | None = None

    def start(self) -> None:
        self._witness = asyncio.Task(self._watch(), loop=self.loop, name="pipeline")
        self._tasks.add(self._witness)
        self.doorbell.ring()

    def _move_items(self) -> None:
        try:
            for stage in self.stages:
                stage.collect()
            for _ in range(_MOST_PASSES):
                if not self._fill_stages():
                    break
            else:
                self.doorbell.ring()
            self._tell_watchers()
        except BaseException as error:
            self.fail(error)

    def _fill_stages(self) -> bool:
        """Go from the last to the first, as room does. Return whether a later one may now go on."""
        has_more = False
        for stage in reversed(self.stages):
            if self.is_halted:
                return False
            was_empty = not stage.ready
            stage.fill()
            if was_empty and stage.ready and stage is not self.stages[-1]:
                has_more = True
        return has_more

    def _tell_watchers(self) -> None:
        self.consumer.look()
        for watcher in self.watchers:
            watcher()

    def employ(self, worker: Worker, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a worker's task. Whatever `work` raises ends the run."""

        async def guarded() -> None:
            try:
                await work()
            except Stopped:
                pass
            except BaseException as error:
                if self.loop.is_closed():  # the task is being collected
                    raise
                self.fail(error)
            await worker.close()

        task = worker.start(guarded(), f"pipeline {worker.settings.label}")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def tallies(self) -> list[Tally]:
        return [*(stage.tally for stage in self.stages), self.consumer.tally]

    def seconds(self) -> float:
        return (self.loop.time() if self._ended is None else self._ended) - self._began

    def report(self) -> Report:
        seconds = self.seconds()
        source, *steps, consumer = (tally.report(seconds) for tally in self.tallies())
        return Report(tuple(steps), source, consumer, seconds, resumed=self.stages[0].tally.resumed)

    # The end

    async def _watch(self) -> None:
        """Run no code of the user's, so that a cancellation can only be the loop's shutdown."""
        try:
            await self._halted
        except asyncio.CancelledError as error:
            self.fail(error)

    def is_ending(self) -> bool:
        """Whether an error may come from the run's own end, and so is no item's fault."""
        if self._witness.cancelling():
            self.fail(asyncio.CancelledError())
        return self.is_halted

    def fail(self, error: BaseException) -> None:
        if not self.is_halted:
            self.failure = _for_the_consumer(error)
            self.halt()

    def fail_at_any_time(self, error: BaseException) -> None:
        """As `fail`, for an error that must come out even if the run has ended already."""
        self.unheard.append(error)
        self.fail(error)

    def halt(self) -> None:
        """Stop every worker, and wake the consumer."""
        if not self.is_halted:
            self.is_halted, self._ended = True, self.loop.time()
            resolve(self._halted)
            for stage in self.stages:
                stage.halt()
            self._tell_watchers()

    def stop(self) -> None:
        """Halt, and give back whatever is still borrowed."""
        self.halt()
        self.ledger.close()

    async def close(self) -> None:
        """Wait for the tasks. A cancellation is put off until they have ended."""
        cancellation = await wait_until_done(self._tasks)
        for stage in self.stages:
            stage.close()
        if cancellation is not None:
            raise cancellation


def _for_the_consumer(error: BaseException) -> BaseException:
    if isinstance(error, asyncio.CancelledError):
        return RuntimeError("a task of the pipeline was cancelled from outside")
    return error.error if isinstance(error, CannotWork) else error

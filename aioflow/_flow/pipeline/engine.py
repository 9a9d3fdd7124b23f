"""One run: its tasks, the item in the consumer's hands, and its end."""

import asyncio
from collections.abc import Callable, Sequence

import anyio

from aioflow._flow.pipeline.ledger import Loans
from aioflow._flow.pipeline.report import Report, Tally
from aioflow._flow.pipeline.source import Source
from aioflow._flow.pipeline.stage import Job, Stage
from aioflow._flow.pipeline.trying import CannotWork
from aioflow._flow.pipeline.window import END, FLUSH, Item


class Engine:
    """Call `start`, then `next` and `taken` in turn, then `stop` and `wait_for_tasks`."""

    def __init__(self, source: Source, stages: Sequence[Stage]) -> None:
        self.source, self._stages = source, stages
        self._output = (stages[-1] if stages else source).window
        self.consumer = Tally("consumer")
        self.tallies = [source.tally, *(stage.tally for stage in stages), self.consumer]
        self.loop = asyncio.get_running_loop()
        self.failure: BaseException | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._tasks: dict[asyncio.Task[None], anyio.CancelScope] = {}
        self._halted = False
        self._in_hand: Loans | None = None
        self._began = self._handed_at = self.loop.time()
        self._ended: float | None = None

    def start(self) -> None:
        self._spawn(self.source.feed, "source")
        for stage in self._stages:
            stage.end_run = self.fail
            for job in stage.jobs():
                self._spawn(job, stage.label)

    def _spawn(self, job: Job, name: str) -> None:
        # Not `create_task`: an eager task could fail before the others are known.
        scope = anyio.CancelScope()
        task = asyncio.Task(self._guarded(job, scope), loop=self.loop, name=f"pipeline {name}")
        self._tasks[task] = scope

    async def _guarded(self, job: Job, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await job()
        except BaseException as error:
            self.fail(error)
            if isinstance(error, asyncio.CancelledError | GeneratorExit):
                raise

    # The consumer's side

    async def next(self) -> Item:
        """Return an item or `END`, or raise what ended the run."""
        item = FLUSH
        while item is FLUSH:
            item = await self._output.get()
        if self.failure is not None:
            raise self.failure
        if item is not END:
            self._in_hand, self._handed_at = item[1], self.loop.time()
            return item
        if self.source.error is not None and not self._halted:
            raise self.source.error
        return END

    def taken(self) -> None:
        if self._in_hand is not None:
            self.consumer.done += 1
            self.consumer.stopwatches[0].seconds += self.loop.time() - self._handed_at
            self.source.ledger.settle(self._in_hand)
            self._in_hand = None

    def refused(self, error: Exception) -> None:
        """The consumer failed on the item in its hands, if it has one."""
        if self._in_hand is not None:
            self.consumer.failed += 1
            self.source.ledger.charge(self._in_hand, error)
            self._in_hand = None

    def report(self) -> Report:
        seconds = (self.loop.time() if self._ended is None else self._ended) - self._began
        source, *steps, consumer = (tally.report(seconds) for tally in self.tallies)
        return Report(tuple(steps), source, consumer, seconds)

    # The end

    def fail(self, error: BaseException) -> None:
        if not self._halted:
            self.failure = _for_the_consumer(error)
            self.halt()
            self.on_failure()

    def halt(self) -> None:
        """Cancel every task, and wake the consumer."""
        if not self._halted:
            self._halted, self._ended = True, self.loop.time()
            self.source.stop()
            for scope in self._tasks.values():
                scope.cancel()
            self.source.window.abandon()
            for stage in self._stages:
                stage.window.abandon()

    def stop(self) -> None:
        """Halt, and give back whatever is still borrowed."""
        self.halt()
        self.source.ledger.close()

    async def wait_for_tasks(self) -> None:
        """A cancellation is put off until they have ended."""
        cancellation = None
        with anyio.CancelScope(shield=True):
            while running := [task for task in self._tasks if not task.done()]:
                try:
                    await asyncio.wait(running)
                except asyncio.CancelledError as error:
                    cancellation = error
        if cancellation is not None:
            raise cancellation


def _for_the_consumer(error: BaseException) -> BaseException:
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        return RuntimeError("a task of the pipeline was cancelled from outside")
    return (error.__cause__ or error) if isinstance(error, CannotWork) else error

"""One run: what moves its items, its tasks, and its end.

A run is a row of *parts*: the source, a stage for each step, and the consumer. None of them waits.
Each has a `fill`, in which it takes what it has room for from the part before it, and `_move_items`
calls them all. Whatever may have made a move possible rings the `doorbell` for that: a call that is
done, an item that is taken, a timer. Only the workers, which call users' code, have tasks.
"""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

import anyio

from aioflow._flow.pipeline.ledger import Ledger
from aioflow._flow.pipeline.report import Report, Tally
from aioflow._workers.calls import Doorbell, resolve
from aioflow._workers.worker import CannotWork, Stopped, Worker

_MOST_PASSES = 4
"""After so many in a row, other tasks get a turn."""


class Part(Protocol):
    tally: Tally

    def fill(self) -> bool:
        """Move what can move, and return whether that may let the parts before it go on."""

    def halt(self) -> None:
        """Stop its workers and timers, and start nothing more."""

    def close(self) -> None:
        """Free what it holds, once the run's tasks have ended."""


class Engine:
    """Add the parts, and call `start`. In the end call `stop`, and then `close`."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        self.ledger = Ledger()
        self.doorbell = Doorbell(self._move_items)
        self.parts: list[Part] = []
        self.failure: BaseException | None = None
        self.is_halted = False
        self.on_move: Callable[[], None] = lambda: None
        self.on_failure: Callable[[], None] = lambda: None
        self._tasks: list[asyncio.Task[None]] = []
        self._halted = self.loop.create_future()
        self._began = self.loop.time()
        self._ended: float | None = None

    def start(self) -> None:
        self._witness = asyncio.Task(self._watch(), loop=self.loop, name="pipeline")
        self._tasks.append(self._witness)
        self.doorbell.ring()

    def _move_items(self) -> None:
        try:
            for _ in range(_MOST_PASSES):
                has_moved = False
                for part in self.parts:
                    if not self.is_halted and part.fill():
                        has_moved = True
                if not has_moved:
                    break
            else:
                self.doorbell.ring()
            self.on_move()
        except BaseException as error:
            self.fail(error)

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

        self._tasks.append(worker.start(guarded(), f"pipeline {worker.settings.label}"))

    def report(self) -> Report:
        seconds = (self.loop.time() if self._ended is None else self._ended) - self._began
        source, *steps, consumer = (part.tally.report(seconds) for part in self.parts)
        return Report(tuple(steps), source, consumer, seconds)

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
            self.on_failure()

    def halt(self) -> None:
        """Stop every worker, and wake the consumer."""
        if not self.is_halted:
            self.is_halted, self._ended = True, self.loop.time()
            resolve(self._halted)
            for part in self.parts:
                part.halt()

    def stop(self) -> None:
        """Halt, and give back whatever is still borrowed."""
        self.halt()
        self.ledger.close()

    async def close(self) -> None:
        """Wait for the tasks. A cancellation is put off until they have ended."""
        cancellation = None
        with anyio.CancelScope(shield=True):
            while running := [task for task in self._tasks if not task.done()]:
                try:
                    await asyncio.wait(running)
                except asyncio.CancelledError as error:
                    cancellation = error
        for part in self.parts:
            part.close()
        if cancellation is not None:
            raise cancellation


def _for_the_consumer(error: BaseException) -> BaseException:
    if isinstance(error, asyncio.CancelledError):
        return RuntimeError("a task of the pipeline was cancelled from outside")
    return error.error if isinstance(error, CannotWork) else error

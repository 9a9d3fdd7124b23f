"""One worker's tries at an item: where they run, how often, how fast, and for how long."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

import anyio

from aioflow._base.errors import DeadlineExceededError
from aioflow._flow.pipeline.crew import Crew, CrewLane
from aioflow._flow.pipeline.lanes import ExecutorLane, Function, Lane, ThreadLane
from aioflow._flow.pipeline.processes import ProcessLane
from aioflow._flow.pipeline.report import Stopwatch, Tally
from aioflow._flow.pipeline.steps import CallStep, label_of, needs_the_loop
from aioflow._flow.user_function import is_our_cancellation, ordinary

T = TypeVar("T")
Try = Callable[[Any], Awaitable[T]]
_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 10.0
_jitter = random.Random()  # not the global one, which a user may have seeded


class Pace:
    """Spaces the starts of all of a step's workers."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._next_start = 0.0
        self._one_at_a_time = asyncio.Lock()

    async def wait(self) -> None:
        now = asyncio.get_running_loop().time
        async with self._one_at_a_time:
            await asyncio.sleep(self._next_start - now())
            # A timer that is a little late must not lower the rate, nor a pause allow a burst.
            late = now() - self._next_start
            self._next_start += self._interval + (late if late > 0.002 else 0)


class Worker:
    def __init__(self, step: CallStep, tally: Tally, pace: Pace, crew: Crew | None) -> None:
        self._step, self._tally, self._pace, self._crew = step, tally, pace, crew
        functions = list(step.functions.values())
        self.lanes = list(map(self._lane, functions, tally.stopwatches))
        self.call: Try[Any] = (
            self._call_all if step.kind == "branch" else partial(self.lanes[0].call, functions[0])
        )
        """Makes one call of the step's function, or functions."""

    def _lane(self, fn: Function, stopwatch: Stopwatch) -> Lane:
        executor, label = self._step.executor, label_of(self._step.name)
        if self._crew is not None:
            return CrewLane(stopwatch, self._crew)
        if isinstance(executor, Executor):
            return ExecutorLane(stopwatch, executor)
        if executor == "process":
            return ProcessLane(stopwatch, label, fn)
        if executor == "inline" or needs_the_loop(fn):
            return Lane(stopwatch)
        return ThreadLane(stopwatch, label)

    async def _call_all(self, value: Any) -> dict[Any, Any]:
        functions = self._step.functions
        results, errors = dict.fromkeys(functions), []

        async def call(key: Any, lane: Lane) -> None:
            try:
                results[key] = await _reporting_stray_cancellation(
                    partial(lane.call, functions[key]), value
                )
            except Exception as error:
                errors.append(error)
                calls.cancel_scope.cancel()

        async with anyio.create_task_group() as calls:
            for key, lane in zip(functions, self.lanes, strict=True):
                calls.start_soon(call, key, lane)
        if errors:
            raise errors[0]
        return results

    def with_retries(self, attempt: Try[T], value: Any) -> Awaitable[T]:
        step = self._step
        if step.retries or step.interval or step.executor == "process":
            return self._tries(attempt, value)
        return self.within_timeout(attempt, value)

    async def _tries(self, attempt: Try[T], value: Any) -> T:
        step, back_off = self._step, _FIRST_BACK_OFF
        retries_left = step.retries
        while True:
            if step.executor == "process":
                await self._prepare()
            if step.interval:
                await self.lanes[0].wait_for(self._pace.wait())
            try:
                return await self.within_timeout(attempt, value)
            except Exception:
                if not retries_left:
                    raise
            await self.lanes[0].wait_for(asyncio.sleep(back_off * _jitter.uniform(0.5, 1)))
            retries_left, back_off = retries_left - 1, min(2 * back_off, _LONGEST_BACK_OFF)
            self._tally.retried += 1

    async def _prepare(self) -> None:
        try:
            for lane in self.lanes:
                await lane.prepare()
        except Exception as error:
            raise CannotWork from error

    def within_timeout(self, attempt: Try[T], value: Any) -> Awaitable[T]:
        if self._step.timeout is None:
            return _reporting_stray_cancellation(attempt, value)
        return self._until(self._step.timeout, attempt, value)

    async def _until(self, timeout: float, attempt: Try[T], value: Any) -> T:
        with anyio.move_on_after(timeout):
            return await _reporting_stray_cancellation(attempt, value)
        raise DeadlineExceededError(
            f"{label_of(self._step.name)} timed out after {timeout * 1000:g} ms"
        )

    async def close(self) -> None:
        for lane in self.lanes:
            await lane.close()


class CannotWork(BaseException):
    """Carries an error that is no item's fault past the retries and `on_error`."""


async def _reporting_stray_cancellation(attempt: Try[T], value: Any) -> T:
    """A function that awaits something that was cancelled has failed; nobody cancelled it."""
    try:
        return await attempt(value)
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if is_our_cancellation(error) or (task is not None and task.cancelling()):
            raise
        raise ordinary(error) from error

"""Running a scenario once for each point at which its task could be cancelled."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.exceptions import add_note
from aioflow.testing._diagnosis import place_of
from aioflow.testing._virtual_time import run

T = TypeVar("T")
Interrupt = Callable[[Awaitable[Any]], Awaitable[asyncio.Task[Any]]]


def explore_cancellation(
    scenario: Callable[[Interrupt], Coroutine[Any, Any, object]], max_runs: int = 1000
) -> int:
    """Run `scenario(interrupt)` afresh in virtual time, for each point of cancellation.

    `await interrupt(coroutine)` runs it as a task, cancels it at this run's point, and returns the
    task once it has finished. Each time that the task suspends gives two points: while it waits,
    and when it has been woken but has yet to run. The last run is undisturbed.

    Returns:
        The number of runs.

    Raises:
        Exception: Whatever a run raised, with a note that says where the task was cancelled.
        RuntimeError: There are more points than `max_runs` allows.
    """
    if not callable(scenario):
        raise InvalidArgumentError(f"scenario must be an async function; got {scenario!r}")
    for runs in range(1, arguments.count("max_runs", max_runs, least=1) + 1):
        plan = _Plan(suspension=(runs + 1) // 2, woken=runs % 2 == 0)
        try:
            run(scenario(plan.interrupt))
        except BaseException as error:
            add_note(error, f"In run {runs} of explore_cancellation, the task {plan.story}")
            raise
        if not plan.used:
            raise InvalidArgumentError(
                "the scenario never awaited interrupt(), so it tests nothing"
            )
        if plan.suspensions_left > 0:
            return runs
    raise RuntimeError(f"the task still has points of cancellation after max_runs={max_runs}")


class _Plan:
    def __init__(self, suspension: int, woken: bool) -> None:
        self.suspensions_left, self.woken = suspension, woken
        self.used = False
        self.story = "was not cancelled"

    async def interrupt(self, work: Awaitable[T]) -> asyncio.Task[T]:
        async def awaiting() -> T:
            return await work

        self.used = True
        coroutine = work if isinstance(work, Coroutine) else awaiting()
        task = asyncio.create_task(_Watched(coroutine, self), name="interrupted")
        await asyncio.wait([task])
        return task


class _Watched(Coroutine[Any, Any, T]):
    """Stands between a task and its coroutine, and so sees every suspension."""

    def __init__(self, inner: Coroutine[Any, Any, T], plan: _Plan) -> None:
        self._inner, self._plan = inner, plan
        self._cancel_when_woken = False
        self.cr_frame, self.cr_await = None, inner  # for reports, which follow these

    def send(self, value: Any) -> Any:
        return self._step(self._inner.send, value)

    def throw(self, error: Any, *_: Any) -> Any:
        return self._step(self._inner.throw, error)

    def _step(self, resume: Callable[[Any], Any], value: Any) -> Any:
        plan = self._plan
        if self._cancel_when_woken:
            self._cancel_when_woken = False
            self._cancel("when it had been woken")
            return None  # a bare yield, from which the task comes back with the cancellation
        awaited = resume(value)
        plan.suspensions_left -= 1
        if plan.suspensions_left == 0 and plan.woken:
            self._cancel_when_woken = True
        elif plan.suspensions_left == 0:
            self._cancel("while it waited")
        return awaited

    def _cancel(self, when: str) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._plan.story = f"was cancelled {when}, at{place_of(task)}"
        task.cancel()

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, T]:
        raise NotImplementedError("only a task runs this")

"""The driver for writes, which differs from a task's in what a cancellation does.

A write that was sent waits for its verdict. If it has happened it returns normally, and the task
is *owed* the cancellation, which arrives at its next wait.
"""

import asyncio
import re
import weakref
from typing import Any

import anyio

from aioflow._base.errors import BackendError, OutcomeUnknownError
from aioflow._stored.client.call import OVERTIME_SECONDS, Call
from aioflow._stored.client.messages import Code, Verdict
from aioflow._waiting.task_driver import TaskDriver

_FROM_ANYIO = re.compile(r"Cancelled (by|via) cancel scope")
_owed: dict[asyncio.Task[Any], "_OwedCancellation"] = {}
_spared: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
"""Tasks whose last write returned in spite of a cancellation, which may be an anyio scope's."""


async def run_write(driver: TaskDriver, call: Call, timeout: float | None) -> Verdict:
    task = asyncio.current_task(call.session.home.loop)
    assert task is not None
    if (task in _owed or task in _spared) and not call.is_shielded:
        _spared.discard(task)
        await asyncio.sleep(0)  # or a loop of writes could outrun its cancellation for ever
    baseline = _owed[task].baseline if task in _owed else task.cancelling()
    verdict: Verdict
    try:
        verdict = await driver.run(call, timeout)
    except asyncio.CancelledError as first:
        if not call.must_hear_verdict():
            raise
        baseline = min(baseline, max(0, task.cancelling() - 1))
        verdict, later = await _await_verdict(driver, call)
        happened = verdict.code is Code.OK or isinstance(verdict.value, OutcomeUnknownError)
        # An anyio scope cancels again by itself. One that is raised stands for all of asyncio's.
        native = [error for error in (first, *later) if not _is_from_anyio(error)]
        unexplained = task.cancelling() - baseline > 1 + len(later)  # two came in one turn
        if (native or unexplained) and (happened or _is_from_anyio(first)):
            _OwedCancellation(task, baseline, native[0].args if native else ())
        if not happened:
            raise
        _spared.add(task)
    return verdict


def _is_from_anyio(error: asyncio.CancelledError) -> bool:
    return bool(error.args and _FROM_ANYIO.match(str(error.args[0])))


async def _await_verdict(
    driver: TaskDriver, call: Call
) -> tuple[Verdict, list[asyncio.CancelledError]]:
    """Wait, whatever happens, for about a lease. Return the cancellations that came meanwhile."""
    home, cancellations = call.session.home, []
    silent = BackendError(f"{call.session.connection.name} did not answer a cancelled {call.what}")

    def give_up() -> None:
        call.decide(call.doubt(silent))
        call.session.cancel(call)

    timer = home.loop.call_later(home.grace + OVERTIME_SECONDS, give_up)
    with anyio.CancelScope(shield=True):
        while call.verdict is None:
            try:
                await driver.run(call, None)
            except asyncio.CancelledError as error:
                cancellations.append(error)
    timer.cancel()
    assert call.verdict is not None
    return call.verdict, cancellations


class _OwedCancellation:
    """Cancels a task at its next wait, unless the scope that asked for that has ended by then.

    `asyncio.timeout` and its kin withdraw their request as they end, which brings
    `task.cancelling()` back to `baseline`. A task that is cancelled twice before it runs gets one
    exception, and a scope that it entered since the write would take that for its own. So this
    waits for any other cancellation to pass, and tries again if one came on top of it. asyncio
    shows neither in public.
    """

    def __init__(self, task: asyncio.Task[Any], baseline: int, message: tuple[Any, ...]) -> None:
        self._task: Any = task
        self._loop = task.get_loop()
        self.baseline = baseline
        self._message = message[0] if message else "cancelled while a write was committing"
        _owed[task] = self
        self._loop.call_soon(self._deliver)

    def _deliver(self) -> None:
        task = self._task
        if _owed.get(task) is not self:
            return
        waiter = getattr(task, "_fut_waiter", None)
        if task.done() or task.cancelling() <= self.baseline:
            del _owed[task]
        elif getattr(task, "_must_cancel", False) or (waiter is not None and waiter.cancelled()):
            self._loop.call_soon(self._deliver)
        else:
            del _owed[task]
            task.cancel(self._message)
            task.uncancel()  # it is the same request, and `asyncio.timeout` counts them
            task._cancel_message = self._message  # noqa: SLF001 - another `cancel` replaces it
            self._loop.call_soon(self._loop.call_soon, self._check, task.cancelling())

    def _check(self, requests: int) -> None:
        task = self._task
        overtaken = task._cancel_message is not self._message  # noqa: SLF001
        if overtaken and not task.done() and task.cancelling() <= requests and task not in _owed:
            _owed[task] = self
            self._deliver()

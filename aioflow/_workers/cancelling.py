"""Running users' async code: in a context of its own, and cancelled once.

An anyio scope cancels at every `await`, so a `finally: await conn.close()` never finishes. A bare
`task.cancel()` does it once, but pierces a shielded scope. `Canceller` does neither.
"""

import asyncio
import sys
import types
from collections.abc import Awaitable, Collection, Generator
from contextvars import Context
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
PATIENCE_SECONDS = 5.0
"""How long cancelled code may run on before it is cancelled at every `await`."""
_REPEAT_SECONDS = 0.1
_STEPPED = types.CoroutineType, types.GeneratorType


class OutOfTime(Exception):
    """Unlike a `TimeoutError`, it cannot be the awaited code's own."""


class Canceller:
    """Cancels what its task awaits through `run`, and nothing else that the task does."""

    task: asyncio.Task[Any]

    def __init__(self) -> None:
        self.is_due = False
        """Whether a cancellation is wanted, and has yet to be delivered."""
        self.has_cancelled = False
        """Whether one was delivered in the last `run`."""
        self._is_stopped = self._is_suspended = self._insists = self._is_timeout = False
        self._awaits: Any = None
        """The future that the task waits for, if it has not merely yielded its turn."""
        self._delivered = self._cancelling_before = 0
        self._timer: asyncio.TimerHandle | None = None
        self._outer_scope: object = None

    def attach(self, task: asyncio.Task[Any]) -> None:
        """Serve this task from now on. The scopes that it is in already shield nothing."""
        self.task, self._outer_scope = task, _innermost_scope(task)
        self.is_due = self._is_stopped

    def cancel(self, *, is_timeout: bool = False) -> None:
        """Cancel the present `run`, or else the next. What it has been given already, it gets."""
        if not self._delivered:
            self.is_due, self._is_timeout = True, is_timeout
            if self._awaits is None or not self._awaits.done():
                self._deliver()

    def stop(self) -> None:
        """Cancel the present `run` at once, and all later ones."""
        self._is_stopped = True
        if not self._delivered:
            self.is_due, self._is_timeout = True, False
            self._deliver()

    @types.coroutine
    def run(self, awaitable: Awaitable[T], context: Context) -> Generator[Any, Any, T]:
        """Await it, with each of its steps in `context`.

        Our own code may yield another context to go on in. That does not suspend, and is much
        faster than another `run`.
        """
        coroutine: Any = awaitable if isinstance(awaitable, _STEPPED) else awaited(awaitable)
        step: Any = coroutine.send
        sent = None
        self.has_cancelled = False
        self._cancelling_before = self.task.cancelling()
        try:
            while True:
                try:
                    future = context.run(step, sent)
                except StopIteration as end:
                    result: T = end.value
                    return result
                if type(future) is Context:
                    context, step, sent = future, coroutine.send, None
                    continue
                self._is_suspended, self._awaits = True, future
                if self.is_due:
                    self._deliver()
                try:
                    sent = yield future
                    step = coroutine.send
                except BaseException as error:
                    step, sent = coroutine.throw, error
                self._is_suspended = False
        finally:
            sent = self._awaits = None
            if self.is_due or self._delivered:
                self._reset()

    def _deliver(self) -> None:
        if not self._is_suspended or self._is_shielded():
            return
        # The loop's shutdown cancels every task, and a second cancellation would cut a clean-up.
        # A timeout does not ask, since on Python 3.11 a failed TaskGroup leaves the count raised.
        is_unwinding = self.task.cancelling() > self._cancelling_before
        if self._insists or self._is_timeout or not is_unwinding:
            self.task.cancel()
            self._delivered += 1
            self.has_cancelled, self.is_due = True, self._insists
        if self._timer is None:
            delay = _REPEAT_SECONDS if self._insists else PATIENCE_SECONDS
            self._timer = self.task.get_loop().call_later(delay, self._insist)

    def _insist(self) -> None:
        self._timer = None
        self._insists = self.is_due = True
        self._deliver()

    def _reset(self) -> None:
        for _ in range(self._delivered):
            self.task.uncancel()
        if self._timer is not None:
            self._timer.cancel()
        self._delivered, self._timer, self._insists = 0, None, False
        self.is_due = self._is_stopped

    def _is_shielded(self) -> bool:
        scope = _innermost_scope(self.task)
        while scope is not None and scope is not self._outer_scope:
            if scope.shield:
                return True
            scope = scope._parent_scope  # noqa: SLF001
        return False


async def run_uncancelled(
    awaitable: Awaitable[T], context: Context, timeout: float | None = None
) -> T:
    """Await it in `context`, out of the reach of any other `Canceller`.

    After `timeout` it is cancelled all the same, and `OutOfTime` comes out.
    """
    canceller, task = Canceller(), asyncio.current_task()
    assert task is not None
    canceller.attach(task)
    if timeout is None:
        return await canceller.run(awaitable, context)
    timer = task.get_loop().call_later(timeout, lambda: canceller.cancel(is_timeout=True))
    try:
        return await canceller.run(awaitable, context)
    except asyncio.CancelledError:
        if canceller.has_cancelled:
            raise OutOfTime from None
        raise
    finally:
        timer.cancel()


async def wait_until_done(tasks: Collection[asyncio.Future[Any]]) -> asyncio.CancelledError | None:
    """Wait for tasks, whatever happens. Return any cancellation, for the caller to raise."""
    cancellation = None
    with anyio.CancelScope(shield=True):
        while running := [task for task in tasks if not task.done()]:
            try:
                await asyncio.wait(running)
            except asyncio.CancelledError as error:
                cancellation = error
    return cancellation


def _innermost_scope(task: asyncio.Task[Any]) -> Any:
    """anyio has no public way to see another task's scopes. It loads this module for its first."""
    backend = sys.modules.get("anyio._backends._asyncio")
    state = getattr(backend, "_task_states", {}).get(task)
    return None if state is None else state.cancel_scope


async def awaited(awaitable: Awaitable[T]) -> T:
    """Make a coroutine of any awaitable."""
    return await awaitable

"""The driver for calls that a task awaits: futures, deadlines, and letting the loop turn."""

import types
from asyncio import get_running_loop
from collections.abc import Generator
from threading import get_ident, local
from typing import Any, TypeVar

from aioflow._waiting.seam import NOT_YET, Operation
from aioflow._waiting.sleeper import Sleeper, Wakeups

T = TypeVar("T")

BUDGET = 128
"""How many calls of one driver may run without suspending before each must yield to the loop."""


class TaskDriver:
    """An object has one for its writes and one for its reads."""

    def __init__(self) -> None:
        self.budget = BUDGET
        self._yielding = False
        self._wakeups: Wakeups | None = None

    @types.coroutine
    def run(self, operation: Operation[T], timeout: float | None) -> Generator[Any, None, T]:
        wakeups = self._wakeups
        if wakeups is None or wakeups.thread != get_ident() or not wakeups.loop.is_running():
            wakeups = self._wakeups = Wakeups()
        caller = Sleeper()
        caller.loop = caller._loop = wakeups.loop  # noqa: SLF001
        caller.wakeups = wakeups
        caller.resume = None
        caller.gone = False
        caller.may_wait = timeout is None or timeout > 0
        try:
            if operation.enlist(caller) is not NOT_YET:
                if not caller.may_wait:
                    operation.last_chance()
                if operation.ready():
                    yield from self.pause()
                    if operation.ready():
                        return operation.commit()
            deadline = None if timeout is None else caller.loop.time() + timeout
            while True:
                caller._asyncio_future_blocking = True  # noqa: SLF001
                if deadline is None:
                    yield caller
                else:
                    timer = caller.loop.call_at(deadline, operation.last_chance)
                    try:
                        yield caller
                    finally:
                        timer.cancel()
                wakeups.any_woken = False
                if not self._yielding:
                    self.budget = BUDGET
                if operation.ready():
                    return operation.commit()
        except BaseException:
            operation.withdraw()
            raise

    @types.coroutine
    def pause(self) -> Generator[None, None, None]:
        """Count a call that need not wait, and let the loop turn if the budget is spent.

        Only the first call to yield refills the budget, so that they all keep their order.
        """
        if self.budget:
            self.budget -= 1
            return
        if self._wakeups is not None:
            self._wakeups.seal()
        first, self._yielding = not self._yielding, True
        try:
            yield
        finally:
            if first:
                self._yielding, self.budget = False, BUDGET

    def time(self) -> float:
        return get_running_loop().time()


class _PerThread(local):
    def __init__(self) -> None:
        self.driver = TaskDriver()


this_thread = _PerThread()
"""Has the driver for calls that belong to no one object, or to one that threads share."""

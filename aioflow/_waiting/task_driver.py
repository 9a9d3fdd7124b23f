"""The driver for calls that a task awaits: futures, deadlines, and letting the loop turn."""

import types
from asyncio import AbstractEventLoop, Future, InvalidStateError, get_running_loop
from collections.abc import Generator
from threading import get_ident
from typing import TypeVar

from aioflow._waiting.seam import Caller, Operation

T = TypeVar("T")

BUDGET = 128
"""How many calls of one driver may run without suspending before each must yield to the loop."""


class TaskCaller(Caller):
    future: Future[None] | None

    def wake(self) -> bool:
        future = self.future
        if future is not None:
            try:
                future.set_result(None)
            except InvalidStateError:  # cancelled, or woken already for a grant that was revoked
                return not future.cancelled()
            except RuntimeError:  # its loop is closed
                return False
        return True

    def has_gone(self) -> bool:
        return self.future is not None and self.future.cancelled()


class TaskDriver:
    """An object has one for its writes and one for its reads.

    A call that need not wait may skip `run`, if it takes one from a `budget` that is not 0.
    """

    def __init__(self) -> None:
        self.budget = BUDGET
        self._yielding = False
        self._loop: AbstractEventLoop | None = None
        self._thread = 0

    async def run(self, operation: Operation[T], timeout: float | None) -> T:
        loop = self._loop
        if loop is None or self._thread != get_ident() or not loop.is_running():
            loop = self._loop = get_running_loop()  # a system call on Python 3.11
            self._thread = get_ident()
        caller = TaskCaller()
        caller.loop, caller.future, caller.patient = loop, None, timeout is None or timeout > 0
        try:
            operation.enlist(caller)
            if not caller.patient:
                operation.last_chance()
            ready = operation.ready()
            if ready:
                await self.pause()
                ready = operation.ready()
            deadline = None if timeout is None else loop.time() + timeout
            while not ready:
                future = caller.future = Future(loop=loop)
                if deadline is None:
                    await future
                else:
                    timer = loop.call_at(deadline, operation.last_chance)
                    try:
                        await future
                    finally:
                        timer.cancel()
                if not self._yielding:
                    self.budget = BUDGET
                ready = operation.ready()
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
        first, self._yielding = not self._yielding, True
        try:
            yield
        finally:
            if first:
                self._yielding, self.budget = False, BUDGET

"""The drivers of a thread-safe object: for a task on any loop, and for a thread that blocks.

Both take the same operations through the same steps as the plain task driver, each step under the
object's lock. Their `budget` is 0, so no call takes a shortcut past the lock.
"""

import os
import sys
import threading
import time
from asyncio import get_running_loop
from typing import Any, Generic, TypeVar

from aioflow._waiting.deadlines import running_loop
from aioflow._waiting.seam import NOT_YET, Caller, Operation
from aioflow._waiting.task_driver import this_thread
from aioflow._waiting.threads.sharing import Sharing

T = TypeVar("T")
LONGEST_SLEEP = 0.1 if sys.platform == "win32" else threading.TIMEOUT_MAX
"""On Windows, Ctrl-C does not interrupt the wait for a lock."""
_A_TURN = 0.001
"""A thread's shortest sleep, in seconds, which stands for a turn of the loop."""


class _Relay(Caller):
    """Wakes a task from any thread."""

    def __init__(self, task: Caller) -> None:
        self.task, self.loop, self.patient = task, task.loop, task.patient
        self._thread, self._process = threading.get_ident(), os.getpid()

    def wake(self) -> bool:
        if self.has_gone() or self.loop is None:
            return False
        if threading.get_ident() == self._thread:
            return self.task.wake()
        try:
            self.loop.call_soon_threadsafe(self.task.wake)
        except RuntimeError:  # its loop has closed meanwhile
            return False
        return True

    def has_gone(self) -> bool:
        closed = self.loop is None or self.loop.is_closed()
        return closed or self.task.has_gone() or self._process != os.getpid()


class Locked(Generic[T]):
    """An operation for a task. Another thread can revoke its grant just before it commits."""

    remote = False

    def __init__(self, operation: Operation[T], sharing: Sharing) -> None:
        self._operation, self._run = operation, sharing.run
        self._relay: _Relay | None = None

    def enlist(self, caller: Caller) -> None:
        if self._relay is None:
            self._relay = _Relay(caller)
            self._run(self._operation.enlist, self._relay)
        else:  # it has kept its place, and is driven again
            self._relay.task = caller

    def ready(self) -> bool:
        return self._run(self._operation.ready)

    def succeeded(self) -> bool:
        return self._run(self._operation.succeeded)

    def last_chance(self) -> None:
        self._run(self._operation.last_chance)

    def commit(self) -> Any:
        return self._run(_commit_if_ready, self._operation)

    def withdraw(self) -> None:
        self._run(self._operation.withdraw)

    def describe(self) -> str:
        return self._run(self._operation.describe)


def _commit_if_ready(operation: Operation[Any]) -> Any:
    return operation.commit() if operation.ready() else NOT_YET


class SharedTaskDriver:
    budget = 0

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing

    async def run(self, operation: Any, timeout: float | None) -> Any:
        driver = this_thread.driver
        if driver.budget and (result := self._sharing.run(operation.go_ahead)) is not NOT_YET:
            driver.budget -= 1
            return result
        locked: Locked[Any] = Locked(operation, self._sharing)
        deadline = None if timeout is None else self.time() + timeout
        while (result := await driver.run(locked, timeout)) is NOT_YET:
            timeout = None if deadline is None else max(0, deadline - self.time())
        return result

    async def pause(self) -> None:
        await this_thread.driver.pause()

    def time(self) -> float:
        return get_running_loop().time()


class _Thread(Caller):
    def __init__(self, patient: bool) -> None:
        self.patient = patient
        self.asleep = threading.Lock()
        self.asleep.acquire()
        self._process = os.getpid()

    def wake(self) -> bool:
        if self.asleep.locked():
            self.asleep.release()
        return not self.has_gone()

    def has_gone(self) -> bool:
        """A forked child has its parent's waiters, but not their threads."""
        return self._process != os.getpid()


def would_block_a_loop(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} would have to wait, and so stop this thread's event loop: await the "
        "object's own method in place of .blocking, or call it from another thread"
    )


class _ThreadOfALoop(_Thread):
    def out_of_time(self, call: str, state: str) -> Exception:
        return would_block_a_loop(call)


class ThreadDriver:
    """Its `run` is a coroutine that never suspends, so that the async methods can use it."""

    budget = 0

    def __init__(self, sharing: Sharing, may_block_a_loop: bool) -> None:
        self._run, self._may_block_a_loop = sharing.run, may_block_a_loop

    async def run(self, operation: Any, timeout: float | None) -> Any:
        result = self._run(operation.go_ahead)
        return self._wait(operation, timeout) if result is NOT_YET else result

    def _wait(self, operation: Operation[Any], timeout: float | None) -> Any:
        refuse = timeout != 0 and not self._may_block_a_loop and running_loop() is not None
        caller = _ThreadOfALoop(patient=False) if refuse else _Thread(patient=timeout != 0)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            result = self._run(_begin, operation, caller)
            while result is NOT_YET:
                left = LONGEST_SLEEP if deadline is None else deadline - time.monotonic()
                woken = caller.asleep.acquire(timeout=max(_A_TURN, min(left, LONGEST_SLEEP)))
                if not woken and deadline is not None and time.monotonic() >= deadline:
                    self._run(operation.last_chance)
                result = self._run(_commit_if_ready, operation)
        except BaseException:
            self._run(operation.withdraw)
            raise
        return result

    async def pause(self) -> None:
        pass

    def time(self) -> float:
        return time.monotonic()


def _begin(operation: Operation[Any], caller: Caller) -> Any:
    operation.enlist(caller)
    if not caller.patient:
        operation.last_chance()
    return _commit_if_ready(operation)

"""The drivers of a thread-safe object: for a task on any loop, and for a thread that blocks.

Both take the same operations through the same steps as the plain task driver, each step under the
object's lock. Their `budget` is 0, so no call takes a fast path past the lock.
"""

import logging
import math
import os
import threading
import time
from asyncio import get_running_loop
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from aioflow._waiting.seam import NOT_YET, Caller, Operation
from aioflow._waiting.task_driver import this_thread
from aioflow._waiting.threads.lock import StepLock, inside_a_step
from aioflow._workers.errands import in_the_background, longest_sleep
from aioflow._workers.portal import running_loop, would_block_a_loop

T = TypeVar("T")
_A_TURN = 0.001
"""A thread's shortest sleep, in seconds, which stands for a turn of the loop."""


class LocalOperation(Operation[Any], Protocol):
    """What these drivers use of a `Waiter`."""

    can_be_put_off: bool

    def go_ahead(self) -> Any: ...


class _Relay(Caller):
    """Wakes a task from any thread."""

    def __init__(self, task: Caller) -> None:
        self.task, self.loop, self.may_wait = task, task.loop, task.may_wait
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

    def __init__(self, operation: Operation[T], lock: StepLock) -> None:
        self._operation, self._lock, self._run = operation, lock, lock.run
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
        self._lock.run_soon(self._operation.withdraw)  # its task may have been collected

    def describe(self) -> str:
        return self._lock.look(self._operation.describe)


def _commit_if_ready(operation: Operation[Any]) -> Any:
    return operation.commit() if operation.ready() else NOT_YET


class SharedTaskDriver:
    budget = 0

    def __init__(self, lock: StepLock) -> None:
        self._lock = lock

    async def run(self, operation: Any, timeout: float | None) -> Any:
        driver = this_thread.driver
        if driver.budget and (result := self._lock.run(operation.go_ahead)) is not NOT_YET:
            driver.budget -= 1
            return result
        locked: Locked[Any] = Locked(operation, self._lock)
        deadline = None if timeout is None else self.time() + timeout
        while (result := await driver.run(locked, timeout)) is NOT_YET:
            timeout = None if deadline is None else max(0, deadline - self.time())
        return result

    async def pause(self) -> None:
        await this_thread.driver.pause()

    def time(self) -> float:
        return get_running_loop().time()


class _Thread(Caller):
    def __init__(self, may_wait: bool) -> None:
        self.may_wait = may_wait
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


class _ThreadOfALoop(_Thread):
    def out_of_time(self, call: str, state: str) -> Exception:
        return would_block_a_loop(call)


class ThreadDriver:
    """Its `run` is a coroutine that never suspends, so that the async methods can use it.

    Between the step that commits and the return there is no point at which Ctrl-C can land.
    """

    budget = 0

    def __init__(self, lock: StepLock, may_block_a_loop: bool) -> None:
        self._lock, self._may_block_a_loop = lock, may_block_a_loop

    async def run(self, operation: Any, timeout: float | None) -> Any:
        if self._lock.is_in_a_step():
            put_off(operation, self._lock)
            return None
        refuse = timeout != 0 and not self._may_block_a_loop and running_loop() is not None
        caller = _ThreadOfALoop(may_wait=False) if refuse else _Thread(may_wait=timeout != 0)
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            result = self._lock.run_whole(_begin, operation, caller)
            if result is NOT_YET:
                result = _wait(operation, self._lock, caller, deadline)
        except BaseException:
            self._lock.run_whole(operation.withdraw)
            raise
        return result

    async def pause(self) -> None:
        pass

    def time(self) -> float:
        return time.monotonic()


def _begin(operation: LocalOperation, caller: Caller) -> Any:
    if (result := operation.go_ahead()) is not NOT_YET:
        return result
    operation.enlist(caller)
    return _look_again(operation, is_late=not caller.may_wait)


def _look_again(operation: LocalOperation, is_late: bool) -> Any:
    if is_late:
        operation.last_chance()
    try:
        return _commit_if_ready(operation)
    except BaseException:
        operation.withdraw()  # in this step, since Ctrl-C could prevent another
        raise


def _wait(
    operation: LocalOperation, lock: StepLock, caller: _Thread, deadline: float | None
) -> Any:
    while True:
        left = math.inf if deadline is None else deadline - time.monotonic()
        woken = caller.asleep.acquire(timeout=max(_A_TURN, min(left, longest_sleep())))
        is_late = not woken and deadline is not None and time.monotonic() >= deadline
        if (result := lock.run_whole(_look_again, operation, is_late)) is not NOT_YET:
            return result


def put_off(operation: LocalOperation, lock: StepLock) -> None:
    """Make the call of a signal handler or a finaliser that has interrupted a step.

    A write begins at that step's end. If it must then wait, it does so in a thread of ours.
    """
    if not operation.can_be_put_off:
        raise inside_a_step()

    def begin() -> None:
        caller = _Thread(may_wait=True)
        try:
            if lock.run(_begin, operation, caller) is NOT_YET:
                in_the_background(partial(_wait, operation, lock, caller, None))
        except Exception:  # it must not come out of the call that was interrupted
            logging.getLogger("aioflow").exception("a write that was put off has failed")

    lock.afterwards.append(begin)

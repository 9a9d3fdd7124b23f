"""An event loop that skips the time in which nothing would happen."""

import asyncio
import math
import selectors
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aioflow._base.errors import FlowError
from aioflow._workers.outside import is_waiting_outside
from aioflow.testing._diagnosis import describe_death, describe_tasks

T = TypeVar("T")
_Events = list[tuple[selectors.SelectorKey, int]]
_THREAD_CHECK_SECONDS = 0.002
_CLOCK_RESOLUTION = 1e-9


class DeadlockError(FlowError):
    """Every task is waiting, and no timer, worker thread or socket is left to wake one."""


class _Selector(selectors.DefaultSelector):
    """Hands the loop's every wait for I/O to `instead`."""

    instead: Callable[[float | None], _Events]
    poll = selectors.DefaultSelector.select

    def select(self, timeout: float | None = None) -> _Events:
        return self.instead(timeout)


def _loop_served_by(worker: Any) -> object:
    """Newer anyio shares its workers among loops. This is None as such a job begins or ends."""
    if hasattr(worker, "loop"):
        return worker.loop
    if worker.queue.unfinished_tasks > 1:  # the next job waits behind one that is ending
        return None
    frame = sys._current_frames().get(worker.ident)  # noqa: SLF001
    while frame is not None and frame.f_code is not worker._run_job.__code__:  # noqa: SLF001
        frame = frame.f_back
    return frame and frame.f_locals.get("loop")


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock starts at 0 and jumps to the next timer when every task waits.

    The clock stands still while a worker of aioflow's, asyncio's or anyio's runs. Other threads
    are not seen. With nothing left to wake any task, running the loop raises `DeadlockError`.
    """

    def __init__(self) -> None:
        self.__now = 0.0
        self.__jobs = 0
        self.__tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self.__reported: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self.__deaths: list[str] = []
        self.__selector = _Selector()
        self.__selector.instead = self.__select
        super().__init__(self.__selector)
        # asyncio runs every timer that is due within this, and takes it from the real clock.
        self._clock_resolution = _CLOCK_RESOLUTION
        self.__own_sockets = len(self.__selector.get_map())

    def time(self) -> float:
        return self.__now

    def __select(self, timeout: float | None) -> _Events:
        if self.__now + _CLOCK_RESOLUTION == self.__now:
            # After half a year, asyncio's `when < now + resolution` would never hold for `now`.
            self.__now = math.nextafter(self.__now, math.inf)
        if timeout == 0:
            return self.__selector.poll(0)
        # Threads before sockets: one that ends in between has by then written to the loop's own.
        if self.__jobs or self.__anyio_is_working() or is_waiting_outside(self):
            return self.__selector.poll(_THREAD_CHECK_SECONDS)
        if events := self.__selector.poll(0):
            return events
        if timeout is not None:
            self.__now += timeout
            return []
        if len(self.__selector.get_map()) > self.__own_sockets:
            return self.__selector.poll(None)
        if self.__cancel_again():
            return []
        self.__reported.update(asyncio.all_tasks(self))
        raise DeadlockError(self.__diagnosis())

    def __cancel_again(self) -> bool:
        """Let a runner clean up after a deadlock: anyio 4.4's swallows its first cancellation."""
        stubborn = [task for task in self.__reported if task.cancelling() and task.cancel()]
        self.__reported.clear()
        return bool(stubborn)

    def __anyio_is_working(self) -> bool:
        """anyio has no hook for this, but each of its workers has a `queue.Queue`."""
        return any(
            type(thread).__module__.startswith("anyio.")
            and getattr(getattr(thread, "queue", None), "unfinished_tasks", 0)
            and _loop_served_by(thread) in (self, None)
            for thread in threading.enumerate()
        )

    def __diagnosis(self) -> str:
        deaths = self.__deaths + [
            describe_death(task.get_name(), error)
            for task in list(self.__tasks)
            # The flag is true until someone has fetched the task's exception.
            if task.done() and not task.cancelled() and getattr(task, "_log_traceback", True)
            if (error := task.exception()) is not None
        ]
        heading = f"every task is waiting at {self.__now:g} s, and nothing is left to wake one"
        return "\n\n".join([heading, describe_tasks(asyncio.all_tasks(self)), *deaths]).rstrip()

    def call_at(self, when: float, callback: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        if when == math.inf:  # `anyio.sleep_forever` sets such a timer, which can wake nobody
            return asyncio.TimerHandle(when, callback, args, self)
        return super().call_at(when, callback, *args, **options)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = super().create_task(coro, **options)
        self.__tasks.add(task)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """A task that died with nobody holding it is reported here as it is collected."""
        task, error = context.get("future"), context.get("exception")
        if isinstance(task, asyncio.Task) and error is not None:
            self.__deaths.append(describe_death(task.get_name(), error))
        super().call_exception_handler(context)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future: asyncio.Future[Any] = super().run_in_executor(executor, func, *args)
        self.__jobs += 1
        future.add_done_callback(self.__job_done)
        return future

    def __job_done(self, _: object) -> None:
        self.__jobs -= 1

    async def shutdown_default_executor(self, *args: Any, **options: Any) -> None:
        self.__jobs += 1  # it waits for a thread of its own
        try:
            await super().shutdown_default_executor(*args, **options)
        finally:
            self.__jobs -= 1


def run(coro: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, on a new `VirtualTimeLoop`."""
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(coro)

"""A worker makes one call at a time. This one does so on the loop; its subclasses, elsewhere.

Every worker has a task, and all are used in the same way. `work` takes calls from a backlog for as
long as they simply succeed, and hands back the first that needs more. `finish` then awaits its
result or raises its error, and `call` makes one more call, such as a retry.
"""

import asyncio
import logging
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aioflow._base.errors import DeadlineExceededError, ResourceExhaustedError
from aioflow._base.exceptions import add_note
from aioflow._workers.calls import Backlog, Call, Function, Gate, call_on_the_loop, resolve
from aioflow._workers.cancelling import Canceller, awaited
from aioflow._workers.functions import as_the_cause, is_awaitable
from aioflow._workers.loop_resource import LoopResource
from aioflow._workers.outside import hold_virtual_time
from aioflow._workers.resources import Resource, Setup, TakesResource, bound

T = TypeVar("T")
GRACE_SECONDS = 1.0
"""How long the end of a run waits for a thread's call, or for a process to exit."""
MOST_ABANDONED = 1000
CLOCK_RESOLUTION = 1e-6
"""A timer may ring this much before its time."""
LIKE_AN_END = StopIteration, asyncio.CancelledError
"""Raised as they are, these would end an iteration or a task."""


class Stopped(BaseException):
    """The worker was stopped or interrupted. What it was doing has no outcome."""


class CannotWork(BaseException):
    """Carries an error that is no call's fault past the retries and `on_error`."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Stopwatch:
    seconds = 0.0


@dataclass
class Abandoned:
    """The calls that a timeout gave up, in threads that nothing can stop."""

    total = 0
    running: set[Future[Any]] = field(default_factory=set)
    has_warned = False
    cure: str = 'give the function a timeout of its own, or use executor="process"'


@dataclass(frozen=True)
class WorkerSettings:
    """What the workers of one pool have in common."""

    label: str
    context: Context
    """The variables that calls start with."""
    workers: int = 1
    timeout: float | None = None
    waits_for_threads: bool = True
    """Whether `close` gives a call that is still running its second of grace."""
    shares_threads: bool = False
    """Whether nothing will close its workers, which then give their threads back in `rest`."""
    allows_from_thread: bool = False
    """Whether a plain function may call `anyio.from_thread`."""
    setup: Setup | None = None
    gate: Gate = field(default_factory=Gate)
    abandoned: Abandoned = field(default_factory=Abandoned)


class Alarm:
    """One timer for call after call. It is set again when it rings, and not for each call.

    `check` ends a call that is out of time. It returns how long the present one has left, if any.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, check: Callable[[], float | None]) -> None:
        self._loop, self._check = loop, check
        self._timer: asyncio.TimerHandle | None = None
        self._when = 0.0

    def ring_by(self, when: float) -> None:
        if self._timer is None or when < self._when:
            self.cancel()
            self._timer, self._when = self._loop.call_at(when, self._ring, context=Context()), when

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        if (left := self._check()) is not None:
            self.ring_by(self._loop.time() + left)


class Worker:
    _awaited_outside: asyncio.Future[None]

    def __init__(self, settings: WorkerSettings) -> None:
        self.settings, self.gate = settings, settings.gate
        self.context = settings.context
        """Each call runs in a copy of this. It has what `setup` has set."""
        self.stopwatch = Stopwatch()
        self.loop = asyncio.get_running_loop()
        self.is_stopped = False
        self.timeouts = 0
        """How many of its calls have run out of time."""
        self.is_timeout_fatal = False
        """Whether a timeout of its present call would end the run."""
        self.is_ready = settings.setup is None
        """Whether it has all that a call needs, such as its process and its resource."""
        self._resource: Resource | LoopResource | None = None
        self._last_abandoned: Future[Any] | None = None
        self._canceller = Canceller()
        self._alarm = Alarm(self.loop, self._check_deadline)
        self._deadline: float | None = None
        self._is_late = False
        self._calling: Call | None = None

    # Its life

    def start(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        """Make the task in which its methods are awaited."""
        # Not `create_task`: an eager task would run before its caller is ready for that.
        task = asyncio.Task(work, loop=self.loop, name=name, context=self.settings.context.copy())
        self._canceller.attach(task)
        return task

    def adopt_current_task(self) -> None:
        """Have its methods awaited in this task, in place of one of its own."""
        task = asyncio.current_task()
        assert task is not None
        self._canceller.attach(task)

    def interrupt(self) -> None:
        """Cancel what it waits for. That raises `Stopped` in its task."""
        self._canceller.cancel()

    def stop(self) -> None:
        """Interrupt it, now and from now on."""
        self.is_stopped = True
        self._canceller.stop()

    def rest(self) -> None:
        """Hear that it has no more calls for now."""
        self._alarm.cancel()

    def clean_up(self, step: Callable[[], object]) -> None:
        """Take a step where the calls run, after the last of them."""
        step()

    async def close(self) -> None:
        """Leave its resource, and end its thread or process. Nothing cancels this."""
        self._alarm.cancel()
        if isinstance(self._resource, LoopResource):
            resource, self._resource = self._resource, None
            await resource.close()
            self.log_unwanted_setup(resource.take_error())

    # Its resource

    async def get_ready(self) -> None:
        """Set `is_ready`, or raise `CannotWork`."""
        assert self.settings.setup is not None
        setup = self.settings.setup._replace(on_failure=self.report_failed_exit)
        name = f"{self.settings.label} setup"
        self.context = self.settings.context.copy()
        self._resource = resource = LoopResource(setup, self.context, name)
        await self.wait_for_ours(resource.wait_for_opening())
        self.end_setup(resource.take_error())

    def end_setup(self, error: BaseException | None) -> None:
        if error is not None:
            error = _unlike_an_end(error)
            add_note(error, f"In the setup of pipeline {self.settings.label}")
            raise CannotWork(error)
        self.is_ready = True

    def log_unwanted_setup(self, error: BaseException | None) -> None:
        """Take the outcome of a set-up that its step has not waited for."""
        if error is not None and not isinstance(error, asyncio.CancelledError):
            text = "%s: a set-up failed after the step had ended"
            logging.getLogger("aioflow").error(text, self.settings.label, exc_info=error)

    def log_late_clean_up(self) -> None:
        text = "%s: a generator's clean-up ran out of time, and was given up"
        logging.getLogger("aioflow").warning(text, self.settings.label)

    def report_failed_exit(self, error: BaseException) -> None:
        assert self.settings.setup is not None
        error = _unlike_an_end(error)
        add_note(error, f"In leaving the setup of pipeline {self.settings.label}")
        self.settings.setup.on_failure(error)

    # Between calls

    def open_gate(self) -> None:
        """Let the other workers go on, since this one's failure does not end the run."""
        self.gate.open(self)

    async def recover(self) -> None:
        """Wait for what is left of a call that was interrupted."""

    async def prepare(self) -> None:
        """Wait until it may start a call. That does not count against the timeout."""
        while True:
            if self.gate.shut_by:
                self.open_gate()
                await self.wait_for_ours(self.gate.wait())
            if self._canceller.is_due:
                raise Stopped
            if len(self.settings.abandoned.running) >= MOST_ABANDONED:
                raise CannotWork(ResourceExhaustedError(self._abandoned_text()))
            if self.is_ready:
                return
            await self.get_ready()

    # Calls

    async def call(
        self,
        fn: Function | TakesResource,
        argument: Any,
        *,
        context: Context | None = None,
        awaits: bool = True,
        spent: float = 0,
        on_the_loop: bool = False,
    ) -> Any:
        """Make one call, and return its result."""
        backlog, call = Backlog(fn, awaits=awaits, spent=spent), Call(argument, context)
        backlog.waiting.append(call)
        work = self.work_on_the_loop if on_the_loop else self.work
        while backlog.waiting:
            await self.prepare()
            await work(backlog)
        return await self.finish(call, spent)

    def work(self, backlog: Backlog) -> Awaitable[Call | None]:
        """Make calls until one is handed back, none is waiting, or the gate is shut."""
        return self.work_on_the_loop(backlog)

    async def work_on_the_loop(self, backlog: Backlog) -> Call | None:
        try:
            await self.wait_for(self._make_calls(backlog), self.context.copy())
        except Stopped:
            raise
        except BaseException as error:
            failed, self._calling = self._calling, None
            if failed is None:
                raise
            failed.error = error
            return failed
        return None

    @types.coroutine
    def _make_calls(self, backlog: Backlog) -> Generator[Any, None, None]:
        waiting, done, doorbell = backlog.waiting, backlog.done, backlog.doorbell
        fn, awaits, workers_context = (
            bound(backlog.fn, self._resource),
            backlog.awaits,
            self.context,
        )
        shut_by, canceller, stopwatch = self.gate.shut_by, self._canceller, self.stopwatch
        timeout, now = self.settings.timeout, self.loop.time
        began, context = now(), None
        while waiting and not (shut_by or canceller.is_due or canceller.has_cancelled):
            self._calling = call = waiting.popleft()
            if call.context is not None:
                if call.context is not context:
                    yield (context := call.context)
            elif context is None or context or workers_context:  # else no variable is set in either
                yield (context := workers_context.copy())
            try:
                result = fn(call.value)
                is_coroutine = type(result) is types.CoroutineType
                if awaits and (is_coroutine or is_awaitable(result)):
                    if timeout is not None:
                        self._deadline = began + timeout - backlog.spent
                        self._alarm.ring_by(self._deadline)
                    steps: Any = result if is_coroutine else awaited(result)
                    result = yield from steps
            except StopIteration as error:  # which cannot leave a coroutine
                raise as_the_cause(error) from error
            finally:
                ended = now()
                stopwatch.seconds += ended - began
                began = ended
            call.result = result
            done.append(call)
            if doorbell is None:
                break
            if waiting:
                doorbell.ring_later()
            else:
                doorbell.ring()
        self._calling = None

    async def finish(self, call: Call, spent: float = 0) -> Any:
        """Return the result of a call that was made, awaited if it must be, or raise its error."""
        began = self.loop.time()
        try:
            if call.error is not None:
                raise _take_error(call)
            if not call.is_awaitable:
                return call.result
            context = self.context.copy() if call.context is None else call.context
            return await self.wait_for(call.result, context, began - call.seconds - spent)
        except BaseException:
            self.gate.shut(self)
            raise
        finally:
            self.stopwatch.seconds += self.loop.time() - began
            call.context, call.is_awaitable = None, False  # a pipeline's item is called again

    # Waiting

    async def wait_for(
        self, awaitable: Awaitable[T], context: Context, timed_from: float | None = None
    ) -> T:
        """Await users' code. With `timed_from`, the timeout applies."""
        if timed_from is not None and (timeout := self.settings.timeout) is not None:
            self._deadline = timed_from + timeout
            self._alarm.ring_by(self._deadline)
        try:
            return await self._canceller.run(awaitable, context)
        except asyncio.CancelledError as error:
            if not self._canceller.has_cancelled:  # it has awaited something that was cancelled
                raise as_the_cause(error) from error
            if self.is_stopped or not self._is_late:
                raise Stopped from None
            raise self.timeout_error() from None
        finally:
            self._deadline, self._is_late = None, False

    async def wait_for_ours(self, awaitable: Awaitable[T]) -> T:
        """Await something of aioflow's own, which may be interrupted."""
        try:
            return await self._canceller.run(awaitable, Context())
        except asyncio.CancelledError:
            if self._canceller.has_cancelled:
                raise Stopped from None
            raise

    async def pause(self, awaitable: Awaitable[None]) -> None:
        """Wait out a back-off or a rate limit, which counts as being busy."""
        began = self.loop.time()
        await self.wait_for_ours(awaitable)
        self.stopwatch.seconds += self.loop.time() - began

    async def wait_outside(self, future: asyncio.Future[None], *, interruptible: bool) -> None:
        """Wait for a thread or a process."""
        self._awaited_outside = future
        hold_virtual_time(self)
        await (self.wait_for_ours(future) if interruptible else future)

    async def wait_for_thread(
        self, future: Future[Any], *, interruptible: bool, until: float | None = None
    ) -> None:
        """Wait until it is done, or until the loop's time is `until`."""
        woken = self.loop.create_future()
        future.add_done_callback(lambda _: call_on_the_loop(self.loop, resolve, woken))
        timer = None if until is None else self.loop.call_at(until, resolve, woken)
        try:
            await self.wait_outside(woken, interruptible=interruptible)
        finally:
            if timer is not None:
                timer.cancel()

    def is_waiting_outside(self) -> bool:
        return not self._awaited_outside.done()

    # Timeouts

    def _check_deadline(self) -> float | None:
        if self._deadline is None:
            return None
        if (left := self._deadline - self.loop.time()) > CLOCK_RESOLUTION:
            return left
        self._is_late = True
        if self.is_timeout_fatal:  # and so not only once the call has cleaned up
            self.gate.shut(self)
        self._canceller.cancel(is_timeout=True)
        return None

    def timeout_error(self) -> Exception:
        self.timeouts += 1
        milliseconds = (self.settings.timeout or 0) * 1000
        return DeadlineExceededError(f"{self.settings.label} timed out after {milliseconds:g} ms")

    def abandon(self, running: Future[Any]) -> BaseException:
        """Count a call that runs on past its timeout, and return the error for it."""
        abandoned = self.settings.abandoned
        abandoned.total += 1
        abandoned.running.add(running)
        running.add_done_callback(abandoned.running.discard)
        self._last_abandoned = running
        count, text = len(abandoned.running), self._abandoned_text()
        if count >= MOST_ABANDONED:
            return CannotWork(ResourceExhaustedError(text))
        if count > self.settings.workers and not abandoned.has_warned:
            abandoned.has_warned = True
            logging.getLogger("aioflow").warning("%s; %s", text, abandoned.cure)
        return self.timeout_error()

    def take_abandoned(self) -> list[Future[Any]]:
        """Return what a timeout has left running of its last try."""
        running, self._last_abandoned = self._last_abandoned, None
        return [] if running is None else [running]

    def _abandoned_text(self) -> str:
        label, count = self.settings.label, len(self.settings.abandoned.running)
        return f"{label}: {count:,} calls that timed out are still running in their threads"


def _take_error(call: Call) -> BaseException:
    """Hand it over, so that its traceback forms no cycle through the call."""
    error, call.error = call.error, None
    assert error is not None
    return _unlike_an_end(error)


def _unlike_an_end(error: BaseException) -> BaseException:
    return as_the_cause(error) if isinstance(error, LIKE_AN_END) else error

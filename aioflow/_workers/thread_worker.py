"""A worker whose calls run in a thread of its own.

A trip to a thread and back takes several times as long as a small call. So the thread takes call
after call from the backlog itself, in one *shift*, and its task sleeps until that ends.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import anyio

from aioflow._workers.anyio_threads import as_anyios
from aioflow._workers.calls import Backlog, Call, Function, call_on_the_loop, resolve
from aioflow._workers.forks import after_fork
from aioflow._workers.functions import discard, is_awaitable
from aioflow._workers.resources import Resource
from aioflow._workers.threads import Thread, ThreadCache
from aioflow._workers.worker import GRACE_SECONDS, Alarm, Worker, WorkerSettings

_shared_threads = ThreadCache("aioflow batch", idle_seconds=10)
after_fork(_shared_threads.forget_all)
_QUICK_SECONDS = 5e-6
"""Waking a thread takes longer than this."""


class _Shift:
    def __init__(self, backlog: Backlog, fn: Function) -> None:
        self.backlog, self.fn = backlog, fn
        self.running: dict[Call, float] = {}
        """The present call, and when it began. The side that pops it decides its outcome."""
        self.handed_back: Call | None = None
        self.is_wanted = True


class ThreadWorker(Worker):
    """A thread whose call timed out is left to finish it, and a new one takes its place."""

    _resource: Resource | None

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._thread: Thread | None = None
        self._is_thread_given_up = False
        self._shift: _Shift | None = None
        self._shift_ended: asyncio.Future[None] | None = None
        self._shift_alarm = Alarm(self.loop, self._check_shift)

    def rest(self) -> None:
        if self._thread is not None and self.settings.shares_threads:
            thread, self._thread = self._thread, None
            if self._shift is None:
                _shared_threads.give_back(thread)
            else:
                thread.stop()

    def _usable_thread(self) -> Thread:
        if self._thread is not None and self._is_thread_given_up:
            self._stop_thread(self._thread)
            self._thread, self._is_thread_given_up = None, False
        if self._thread is None:
            shares, label = self.settings.shares_threads, self.settings.label
            self._thread = _shared_threads.take() if shares else Thread(f"aioflow {label}")
        return self._thread

    def _stop_thread(self, thread: Thread) -> None:
        if self._resource is not None:
            self.clean_up(self._resource.close)
            self._resource = None
        thread.stop()

    async def get_ready(self) -> None:
        assert self.settings.setup is not None
        thread = self._usable_thread()
        self._resource = Resource(self.settings.setup.make, self.settings.context.copy())
        self.end_setup(await self._run_untimed(thread, self._resource.open, interruptible=True))

    async def _run_untimed(
        self, thread: Thread, step: Callable[[], None], *, interruptible: bool
    ) -> BaseException | None:
        """Take a step in the thread, and return what it raised."""
        ended = self.loop.create_future()
        errors: list[BaseException] = []

        def job() -> None:
            try:
                step()
            except BaseException as error:
                errors.append(error)
            call_on_the_loop(self.loop, resolve, ended)

        thread.post(job)
        await self.wait_outside(ended, interruptible=interruptible)
        return errors.pop() if errors else None

    async def work(self, backlog: Backlog) -> Call | None:
        await self.recover()
        shift = _Shift(backlog, self.bound(backlog.fn))
        run_shift = partial(self._run_shift, shift)
        scope = anyio.CancelScope() if self.settings.allows_from_thread else None
        self._usable_thread().post(run_shift if scope is None else as_anyios(run_shift, scope))
        self._shift = shift
        if self.settings.timeout is not None:
            self._shift_alarm.ring_by(self.loop.time() + self.settings.timeout - backlog.spent)
        try:
            await self.recover()
        except BaseException:
            shift.is_wanted = False
            _discard_outcome(shift)
            if scope is not None:
                scope.cancel()
            raise
        return shift.handed_back

    async def recover(self) -> None:
        if self._shift is not None:
            self._shift_ended = self.loop.create_future()
            await self.wait_outside(self._shift_ended, interruptible=True)

    def _end_shift(self, shift: _Shift) -> None:
        if not shift.is_wanted:
            _discard_outcome(shift)
        if shift is self._shift:
            self._shift = None
            if self._shift_ended is not None:
                resolve(self._shift_ended)

    def _check_shift(self) -> float | None:
        shift = self._shift
        if shift is None or self.settings.timeout is None:
            return None
        limit = self.settings.timeout - shift.backlog.spent
        for call, began in shift.running.copy().items():
            seconds = time.perf_counter() - began
            if seconds < limit:
                return limit - seconds
            if shift.running.pop(call, None) is not None:
                self._give_up(shift, call, seconds)
                return None
        return limit

    def _give_up(self, shift: _Shift, call: Call, seconds: float) -> None:
        self.gate.shut(self)
        self.stopwatch.seconds += seconds
        assert self._thread is not None
        self._is_thread_given_up, self.is_ready = True, self._resource is None
        running: Future[None] = Future()
        call.error, shift.handed_back = self.abandon(running), call
        self._thread.post(partial(running.set_result, None))
        self._end_shift(shift)

    def clean_up(self, step: Callable[[], object]) -> None:
        def job() -> None:
            try:
                step()
            except BaseException:
                logging.getLogger("aioflow").exception("%s: a clean-up failed", self.settings.label)

        if self._thread is not None:
            self._thread.post(job)

    async def close(self) -> None:
        await super().close()
        self._shift_alarm.cancel()
        thread = self._thread
        if thread is None:
            return
        try:
            is_idle = await self._wait_until_idle(thread)
            if is_idle and self._resource is not None:
                error = await self._run_untimed(thread, self._resource.close, interruptible=False)
                if error is not None:
                    self.report_failed_exit(error)
        finally:
            self._stop_thread(thread)
        if is_idle:
            thread.join()

    async def _wait_until_idle(self, thread: Thread) -> bool:
        """Give what the thread is doing its time of grace. Return whether that was enough."""
        is_busy = self._shift is not None
        if self._is_thread_given_up or (is_busy and not self.settings.waits_for_threads):
            return False
        woken, is_idle = self.loop.create_future(), threading.Event()
        thread.post(is_idle.set)
        thread.post(partial(call_on_the_loop, self.loop, resolve, woken))
        grace = self.loop.call_later(GRACE_SECONDS, resolve, woken)
        try:
            await self.wait_outside(woken, interruptible=False)
        finally:
            grace.cancel()
        return is_idle.is_set()

    # In the thread

    def _run_shift(self, shift: _Shift) -> None:
        backlog, shut_by = shift.backlog, self.gate.shut_by
        while shift.is_wanted and not shut_by:
            try:
                call = backlog.waiting.popleft()
            except IndexError:
                if backlog.linger():
                    continue
                break
            if not self._make(call, shift):
                break
            backlog.done.append(call)
            del call
            if backlog.doorbell is not None:
                backlog.doorbell.ring_from_a_thread()
        call_on_the_loop(self.loop, self._end_shift, shift)

    def _make(self, call: Call, shift: _Shift) -> bool:
        """Return whether it simply succeeded."""
        context = self.settings.context.copy() if call.context is None else call.context
        result = error = None
        shift.running[call] = began = time.perf_counter()
        try:
            result = context.run(shift.fn, call.value)
            must_await = shift.backlog.awaits and is_awaitable(result)
        except BaseException as failure:
            error, must_await = failure, False
        if shift.running.pop(call, None) is None:
            discard(result)
            return False
        seconds = time.perf_counter() - began
        self.stopwatch.seconds += seconds
        shift.backlog.are_calls_quick = seconds < _QUICK_SECONDS
        call.result = result
        if error is not None:
            if shift.is_wanted:
                self.gate.shut(self)
            call.error = error
        elif must_await:
            call.is_awaitable, call.context, call.seconds = True, context, seconds
        else:
            return True
        shift.handed_back = call
        return False


def _discard_outcome(shift: _Shift) -> None:
    if shift.handed_back is not None and shift.handed_back.is_awaitable:
        discard(shift.handed_back.result)

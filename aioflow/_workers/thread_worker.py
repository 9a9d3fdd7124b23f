"""A worker whose calls run in a thread of its own.

A trip to a thread and back takes several times as long as a small call. So the thread takes call
after call from the backlog itself, in one *shift*, and its task sleeps until that ends.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import anyio

from aioflow._workers.anyio_threads import as_anyios
from aioflow._workers.calls import Backlog, Call, Function, call_on_the_loop, resolve
from aioflow._workers.forks import after_fork
from aioflow._workers.functions import discard, is_awaitable
from aioflow._workers.resources import Resource, bound
from aioflow._workers.threads import Thread, ThreadCache
from aioflow._workers.worker import GRACE_SECONDS, Alarm, Worker, WorkerSettings

_shared_threads = ThreadCache("aioflow batch", idle_seconds=10)
after_fork(_shared_threads.forget_all)
_QUICK_SECONDS = 5e-6
"""Waking a thread takes longer than this."""


class _Shift:
    def __init__(self, backlog: Backlog, resource: Resource | None) -> None:
        self.backlog, self.resource = backlog, resource
        self.running: dict[Call, float] = {}
        """The present call, and when it began. The side that pops it decides its outcome."""
        self.handed_back: Call | None = None
        self.is_wanted = True


class _Ending:
    """A thread's last job, in which it leaves its resource if it has one."""

    def __init__(self, worker: Worker, thread: Thread, resource: Resource | None) -> None:
        self._worker, self.thread, self._resource = worker, thread, resource
        self.begun: Future[None] = Future()
        """Cancel it to say that nobody will wait for the end, or hear of an error."""
        self.ended: Future[None] = Future()
        thread.post(self._run)
        thread.stop()

    def _run(self) -> None:
        if is_awaited := self.begun.set_running_or_notify_cancel():
            self.begun.set_result(None)
        try:
            if self._resource is not None:
                self._resource.close()
        except BaseException as error:
            if is_awaited:
                call_on_the_loop(self._worker.loop, self._worker.report_failed_exit, error)
            else:
                _log_failed_clean_up(self._worker.settings.label)
        self.ended.set_result(None)


def _log_failed_clean_up(label: str) -> None:
    logging.getLogger("aioflow").exception("%s: a clean-up failed", label)


class ThreadWorker(Worker):
    """A thread whose call timed out is left to finish it, and a new one takes its place."""

    _resource: Resource | None

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._thread: Thread | None = None
        self._is_thread_given_up = False
        self._endings: list[_Ending] = []
        """Those that `close` waits for."""
        self._is_cleaning_up = False
        self._shift: _Shift | None = None
        self._shift_ended: asyncio.Future[None] | None = None
        self._shift_alarm = Alarm(self.loop, self._check_shift)

    def rest(self) -> None:
        super().rest()
        self._shift_alarm.cancel()
        if self._is_thread_given_up:
            self._stop_thread(is_awaited=False)
        elif self._thread is not None and self.settings.shares_threads:
            thread, self._thread = self._thread, None
            if self._shift is None:
                _shared_threads.give_back(thread)
            else:
                thread.stop()

    def _usable_thread(self) -> Thread:
        if self._is_thread_given_up:
            self._stop_thread(is_awaited=self._resource is not None)
        if self._thread is None:
            shares, label = self.settings.shares_threads, self.settings.label
            self._thread = _shared_threads.take() if shares else Thread(f"aioflow {label}")
        return self._thread

    def _stop_thread(self, is_awaited: bool) -> None:
        assert self._thread is not None
        ending = _Ending(self, self._thread, self._resource)
        self._endings = [each for each in self._endings if not each.ended.done()]
        if is_awaited:
            self._endings.append(ending)
        else:
            ending.begun.cancel()
        self._thread, self._resource, self._is_thread_given_up = None, None, False

    async def get_ready(self) -> None:
        assert self.settings.setup is not None
        thread, opened = self._usable_thread(), Future[None]()
        self.context = self.settings.context.copy()
        self._resource = resource = Resource(self.settings.setup.make, self.context)

        def job() -> None:
            try:
                resource.open()
            except BaseException as error:
                opened.set_exception(error)
            else:
                opened.set_result(None)

        thread.post(job)
        try:
            await self.wait_for_thread(opened, interruptible=True)
        except BaseException:
            opened.add_done_callback(lambda _: self.log_unwanted_setup(opened.exception()))
            raise
        self.end_setup(opened.exception())

    async def work(self, backlog: Backlog) -> Call | None:
        await self.recover()
        if not self.is_ready:  # its resource has gone with a thread that was given up
            return None
        shift = _Shift(backlog, self._resource)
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
        if self._is_cleaning_up:
            await self._limit_clean_up()

    async def _limit_clean_up(self) -> None:
        """The next call would wait behind it, and its timeout would never begin."""
        self._is_cleaning_up = False
        if self.settings.timeout is None or self._thread is None or self._is_thread_given_up:
            return
        idle = self._once_idle()
        until = self.loop.time() + self.settings.timeout
        await self.wait_for_thread(idle, interruptible=True, until=until)
        if not idle.done():
            self._give_up_thread(idle)
            self.log_late_clean_up()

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
        call.error, shift.handed_back = self._give_up_thread(self._once_idle()), call
        self._end_shift(shift)

    def _give_up_thread(self, idle: Future[None]) -> BaseException:
        self._is_thread_given_up, self.is_ready = True, self._resource is None
        return self.abandon(idle)

    def take_abandoned(self) -> list[Future[Any]]:
        """The call may have left a generator, which its thread has been told to close since."""
        if not super().take_abandoned() or self._thread is None:
            return []
        return [self._once_idle()]

    def _once_idle(self) -> Future[None]:
        """It is done when the thread has done all that it was given so far."""
        assert self._thread is not None
        idle: Future[None] = Future()
        self._thread.post(partial(idle.set_result, None))
        return idle

    def clean_up(self, step: Callable[[], object]) -> None:
        def job() -> None:
            try:
                step()
            except BaseException:
                _log_failed_clean_up(self.settings.label)

        if self._thread is not None:
            self._thread.post(job)
            self._is_cleaning_up = True

    async def close(self) -> None:
        await super().close()
        self._shift_alarm.cancel()
        if self._thread is not None:
            is_left_running = self._is_thread_given_up or (
                self._shift is not None and not self.settings.waits_for_threads
            )
            self._stop_thread(is_awaited=self._resource is not None or not is_left_running)
        endings, self._endings = self._endings, []
        grace_ends = self.loop.time() + GRACE_SECONDS
        try:
            for ending in endings:
                await self._see_to_the_end(ending, grace_ends)
        finally:
            for ending in endings:
                ending.begun.cancel()

    async def _see_to_the_end(self, ending: _Ending, grace_ends: float) -> None:
        """What the thread is doing has a time of grace. Leaving its resource has no limit."""
        await self.wait_for_thread(ending.begun, interruptible=False, until=grace_ends)
        if ending.begun.cancel():
            return
        await self.wait_for_thread(ending.ended, interruptible=False)
        ending.thread.join()

    # In the thread

    def _run_shift(self, shift: _Shift) -> None:
        backlog, shut_by = shift.backlog, self.gate.shut_by
        fn = bound(backlog.fn, shift.resource)
        while shift.is_wanted and not shut_by:
            try:
                call = backlog.waiting.popleft()
            except IndexError:
                if backlog.linger():
                    continue
                break
            if not self._make(fn, call, shift):
                break
            backlog.done.append(call)
            del call
            if backlog.doorbell is not None:
                backlog.doorbell.ring_from_a_thread()
        call_on_the_loop(self.loop, self._end_shift, shift)

    def _make(self, fn: Function, call: Call, shift: _Shift) -> bool:
        """Return whether it simply succeeded."""
        context = self.context.copy() if call.context is None else call.context
        result = error = None
        shift.running[call] = began = time.perf_counter()
        try:
            result = context.run(fn, call.value)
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

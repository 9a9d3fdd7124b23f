"""A worker with a process of its own, which is replaced when it dies or times out.

In a shift, a reply or a new call sends what it can, with no turn of the task. While calls are
short, the process is sent more in advance, so that it seldom waits for the loop.
"""

import asyncio
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool

from aioflow._base.errors import InvalidArgumentError
from aioflow._workers.calls import Backlog, Call, Function, Gate, resolve
from aioflow._workers.functions import as_the_cause, ordinary
from aioflow._workers.process import errors, launch, logs, spans, wire
from aioflow._workers.process.child import LOADING_SECONDS, Installation
from aioflow._workers.process.page import Page
from aioflow._workers.process.pickling import dumps
from aioflow._workers.process.recycling import Recycler
from aioflow._workers.resources import TakesResource
from aioflow._workers.worker import GRACE_SECONDS, Alarm, CannotWork, Worker, WorkerSettings

_SHORT_SECONDS = 0.02
"""Beyond this a trip to the loop hardly counts, and a call should not wait behind another."""
_MOST_STARTS = 3
"""If so many processes in a row die as they load the function, that is taken to be the cause."""
_FADING = 0.9
"""How much a slow call still counts after each further call."""
_TINY_SECONDS = 0.0002
"""Below this the trip is most of the time."""
_RECORD_HANDLERS = {wire.LOG: logs.handle, wire.SPAN: spans.handle}


def _most_to_send(seconds: float) -> int:
    """Say how many calls a process should have at once, given how long they may take."""
    if seconds < _TINY_SECONDS:
        return launch.MOST_SENT
    return 2 if seconds < _SHORT_SECONDS else 1


class TerminatedWorkerError(BrokenProcessPool):
    """A worker's process died in the middle of a call."""


def pickled_functions(
    label: str, fn: Function | TakesResource, setup: Callable[[], object] | None
) -> bytes:
    try:
        return dumps((fn, setup))
    except Exception as error:
        raise _cannot_send(label, error) from error


def _cannot_send(label: str, error: BaseException) -> InvalidArgumentError:
    refusal = InvalidArgumentError(f"{label}: its function cannot be sent to a process: {error!r}")
    refusal.__cause__ = error
    return refusal


def _not_an_exit(error: BaseException) -> BaseException:
    return as_the_cause(error) if isinstance(error, SystemExit) else error


class SharedGate(Gate):
    """A gate that processes can see."""

    def __init__(self, processes: int) -> None:
        super().__init__()
        self._processes = processes
        self._page: Page | None = None

    def page(self) -> Page:
        if self._page is None:
            self._page = Page(self._processes)
            self._publish()
        return self._page

    def shut(self, who: object) -> None:
        super().shut(who)
        self._publish()

    def open(self, who: object) -> None:
        super().open(who)
        self._publish()

    def _publish(self) -> None:
        if self._page is not None:
            self._page.set_parents_flag(bool(self.shut_by))

    def close(self) -> None:
        if self._page is not None:
            self._page.close()
            self._page = None


class ProcessWorker(Worker):
    """Serves one function, which is sent once."""

    gate: SharedGate
    _backlog: Backlog
    _page: Page
    _free_regions: list[wire.Region | None]
    """The one that was freed last is used first, so that most stay empty."""

    def __init__(
        self,
        settings: WorkerSettings,
        fn: Function | TakesResource,
        place: int,
        stream: tuple[int, ...],
    ) -> None:
        super().__init__(settings)
        self._fn, self._place, self._stream = fn, place, stream
        self._process: launch.Process | None = None
        self._replacements = 0
        self._recycler = Recycler()
        self.is_ready = self._is_in_a_shift = False
        self._woken: asyncio.Future[None] = self.loop.create_future()
        self._call_alarm = Alarm(self.loop, self._check_call)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._sent: deque[Call] = deque()
        self._regions_in_use: deque[wire.Region | None] = deque()
        self._unfinished: list[Call] = []
        """The calls of this shift that failed, or were not started."""
        self._answered = 0
        """Calls are numbered from 1, as they are sent to a process."""
        self._free_since = 0.0
        self._timed_out: Call | None = None
        self._most_sent, self._longest_lately = 1, 0.0
        self._awaits_answer = False
        """To a message that is no call."""
        self._refusal: BaseException | None = None
        self._has_resource = False
        """Whether the process was told to set up, and lives."""

    async def _sleep(self, *, interruptible: bool) -> None:
        self._woken = self.loop.create_future()
        await self.wait_outside(self._woken, interruptible=interruptible)

    # Its process

    async def get_ready(self) -> None:
        try:
            for _ in range(_MOST_STARTS):
                await self._end_process()
                process = await self._start_process()
                if not process.has_ended:
                    break
            else:
                raise _cannot_send(self.settings.label, self._death(process))
        except Exception as error:
            raise CannotWork(error) from error
        if self.settings.setup is None:
            self.is_ready = True
            return
        self._has_resource = True
        failure = await self._ask(process, wire.request(wire.SET_UP), interruptible=True)
        if failure is None and process.has_ended:
            failure = self._death(process)
        self.end_setup(failure)

    async def _start_process(self) -> launch.Process:
        label, setup = self.settings.label, self.settings.setup
        functions = pickled_functions(label, self._fn, None if setup is None else setup.make)
        self._start_afresh()
        self._page = page = self.gate.page()
        page.set_status(self._place, 0, 0)
        self._process = process = launch.Process(
            f"aioflow {label}", page, self._on_messages, self._on_end
        )
        self._free_regions = [*process.regions] or [None] * launch.MOST_SENT
        installation = Installation(
            functions,
            (*self._stream, self._replacements),
            logs.settings_here(),
            spans.can_be_handled(),
            list(sys.argv),
            self._place,
            (page.processes, page.handle),
            [region.descriptor for region in process.regions],
            launch.USES_LINUX,
        )
        self._replacements += 1
        await process.connect()
        await self._ask(process, wire.encode(wire.INSTALL, installation), interruptible=True)
        if self._refusal is not None:
            raise _cannot_send(label, self._refusal)
        return process

    async def _ask(
        self, process: launch.Process, message: bytes, *, interruptible: bool
    ) -> BaseException | None:
        """Send a message that is no call. Return the error that it led to, which may be a death."""
        self._awaits_answer = True
        process.send(message)
        while self._awaits_answer and not process.has_ended:
            await self._sleep(interruptible=interruptible)
        if self._refusal is not None:
            return _not_an_exit(self._refusal)
        return self._death(process) if self._awaits_answer else None

    async def _leave_resource(self, process: launch.Process) -> None:
        """As in a thread, what is under way first gets a time of grace."""
        was_setting_up = self._awaits_answer
        grace = self.loop.call_later(GRACE_SECONDS, self._kill)
        try:
            while self._has_resource and (self._sent or self._awaits_answer):
                await self._sleep(interruptible=False)
        finally:
            grace.cancel()
        if was_setting_up:
            self.log_unwanted_setup(self._refusal)
        if self._has_resource and self._refusal is None:
            error = await self._ask(process, wire.request(wire.TEAR_DOWN), interruptible=False)
            if error is not None:
                self.report_failed_exit(error)

    async def _end_process(self) -> None:
        process = self._process
        if process is None:
            return
        if self._has_resource:
            await self._leave_resource(process)
        if self.is_ready:
            process.leave()
        else:
            process.kill()
        self.is_ready = self._awaits_answer = False
        while not process.has_ended:
            await self._sleep(interruptible=False)
        process.close()
        self._process, self._recycler = None, Recycler()

    async def close(self) -> None:
        await super().close()
        self._call_alarm.cancel()
        await self._end_process()

    def _death(self, process: launch.Process) -> Exception:
        return TerminatedWorkerError(f"{self.settings.label}: its process {process.how_it_ended()}")

    # A shift

    async def work(self, backlog: Backlog) -> Call | None:
        self._backlog, self._is_in_a_shift = backlog, True
        backlog.takers[self._go_on] = None
        try:
            self._send_more()
            while not self._is_shift_over():
                await self._sleep(interruptible=True)
                self._send_more()
        except BaseException:
            if self._sent and not self._has_resource:  # else `close` decides
                self._kill()
                self._forget_what_was_sent()
            raise
        finally:
            self._is_in_a_shift = False
            del backlog.takers[self._go_on]
            self._page.set_flag(self._place, False)
            unfinished, self._unfinished = self._unfinished, []
        failed = next((call for call in unfinished if call.error is not None), None)
        backlog.put_back([call for call in unfinished if call is not failed])
        return failed

    def _go_on(self) -> None:
        self._send_more()
        if self._is_shift_over():
            resolve(self._woken)

    def _is_shift_over(self) -> bool:
        if self._sent:
            return False
        can_go_on = self.is_ready and not self._unfinished and not self.gate.shut_by
        return self._backlog.is_closed or not can_go_on

    def is_waiting_outside(self) -> bool:
        return bool(self._sent) if self._is_in_a_shift else super().is_waiting_outside()

    def _send_more(self) -> None:
        if self._unfinished or self.gate.shut_by or not self.is_ready:
            return
        assert self._process is not None
        backlog, sent, messages = self._backlog, self._sent, []
        waiting = backlog.waiting
        its_share = math.ceil((len(waiting) + backlog.in_processes) / self.settings.workers)
        was_idle = not sent
        while waiting and len(sent) < min(self._most_sent, its_share):
            call = waiting.popleft()
            if call.error is None:
                try:
                    messages.append(wire.encode(wire.CALL, call.value, self._free_regions[-1]))
                except Exception as error:
                    call.error = error
                else:
                    self._regions_in_use.append(self._free_regions.pop())
                    sent.append(call)
                    backlog.in_processes += 1
                    continue
            if sent:
                waiting.appendleft(call)  # it fails in its turn
            else:
                self._fail(call, call.error)
            break
        if messages:
            self._process.send(b"".join(messages))
            if was_idle:
                self._free_since = time.monotonic()
            if self.settings.timeout is not None:
                self._call_alarm.ring_by(self.loop.time() + self.settings.timeout)

    def _fail(self, call: Call, error: BaseException) -> None:
        self.gate.shut(self)
        call.error = error
        self._unfinished.append(call)

    def _forget_what_was_sent(self) -> None:
        if self._sent:
            self._backlog.in_processes -= len(self._sent)
            self._sent.clear()

    def _kill(self) -> None:
        assert self._process is not None
        self.is_ready = self._has_resource = False
        self._process.kill()

    # What its process says

    def _on_messages(self, messages: list[tuple[wire.Header, bytearray]]) -> None:
        for header, body in messages:
            if header[0] in _RECORD_HANDLERS:
                self._pass_on(header[0], body)
            elif self._sent:
                self._on_reply(self._sent.popleft(), header, body)
            elif self._awaits_answer:
                self._awaits_answer = False
                if header[0] == wire.FAILURE:
                    self._refusal = errors.unpack(wire.decode(body))
        if self._is_in_a_shift:
            self._go_on()
        else:
            resolve(self._woken)

    def _pass_on(self, kind: int, body: bytearray) -> None:
        try:
            _RECORD_HANDLERS[kind](wire.decode(body))
        except Exception:
            logging.getLogger("aioflow").exception("%s: a record was lost", self.settings.label)

    def _on_reply(self, call: Call, header: wire.Header, body: bytearray) -> None:
        kind, _, _, buffers, seconds = header
        self._free_regions.append(region := self._regions_in_use.popleft())
        self._backlog.in_processes -= 1
        self._answered += 1
        self._free_since = time.monotonic()
        if kind == wire.NOT_STARTED:
            self._unfinished.append(call)
            return
        self.stopwatch.seconds += seconds
        is_past_the_first = self._answered > 2  # which is often slow for its imports alone
        self._longest_lately = max(seconds, _FADING * self._longest_lately * is_past_the_first)
        self._most_sent = _most_to_send(self._longest_lately)
        try:
            outcome = wire.decode(body, buffers, region, copy=self._recycler.copy)
        except BaseException as error:
            self._fail(call, ordinary(error))
            return
        if kind == wire.FAILURE:
            self._fail(call, _not_an_exit(errors.unpack(outcome)))
            return
        call.result = outcome
        self._backlog.done.append(call)
        if self._backlog.doorbell is not None:
            self._backlog.doorbell.ring()

    def _on_end(self) -> None:
        assert self._process is not None
        self.is_ready = self._has_resource = False
        started, _ = self._page.status(self._place)
        # If it never began a call, one must fail, or a process might be replaced for ever.
        last_to_fail = max(started, 1) - self._answered
        for position, call in enumerate(self._sent, 1):
            if call is self._timed_out:
                self._fail(call, self.timeout_error())
            elif position <= last_to_fail and self._timed_out is None:
                self._fail(call, self._death(self._process))
            else:
                self._unfinished.append(call)
        self._forget_what_was_sent()
        self._page.set_flag(self._place, False)
        resolve(self._woken)

    def _check_call(self) -> float | None:
        timeout = self.settings.timeout
        if not self._sent or timeout is None or not self.is_ready:
            return None
        serial, began = status = self._page.status(self._place)
        if serial <= self._answered:  # it has yet to read the call
            serial, began = self._answered + 1, self._free_since + LOADING_SECONDS
        if not began:  # its reply is on the way
            return timeout
        if (seconds := time.monotonic() - began) < timeout:
            return min(timeout, timeout - seconds)
        self.gate.shut(self)  # so that it starts no other call before it is killed
        if self._page.status(self._place) != status:
            if not self._unfinished:
                self.open_gate()
            return 0
        self.stopwatch.seconds += seconds
        self._timed_out = self._sent[serial - self._answered - 1]
        self._kill()
        return None

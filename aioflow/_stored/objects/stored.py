"""A stored object, as one client knows it: calls that end in a value or an error.

Users hold a `Handle` to it. Once nobody does, and it has no keys to watch over, it leaves the
server, so that it costs nothing.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aioflow._base.closing import Closure
from aioflow._base.errors import DeadlineExceededError, FlowError
from aioflow._base.names import Names
from aioflow._objects.catalog import deleted
from aioflow._objects.writers import different_count
from aioflow._stored.client.call import Call
from aioflow._stored.client.keys import ObjectKeys
from aioflow._stored.client.machine import Exchange
from aioflow._stored.client.messages import Answer, Code, Request, Verdict
from aioflow._stored.client.session import Session
from aioflow._stored.client.write_driver import run_write
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.objects.kind import Kind
from aioflow._stored.objects.reports import Reporter
from aioflow._stored.redis.jobs import Route
from aioflow._waiting.seam import Caller
from aioflow._waiting.task_driver import TaskDriver

T = TypeVar("T")
_AFTER_RESET = [0, True, 0, 0, 0, 0, 0, 0, 0]
_UNUSED_SECONDS = 0.25
"""How long it stays without a handle, for a program that opens it for each call."""


class Stored:
    def __init__(
        self, kind: Kind, route: Route, keys: ObjectKeys, hello: Request, peers: set["Stored"]
    ) -> None:
        self.peers = peers
        """The client's objects whose sessions have yet to end."""
        peers.add(self)
        self.kind = kind
        self.names: Names = kind.names
        self.label = kind.names.label
        self.settings = kind.settings
        self.closure = Closure(self.label)
        self.session = Session(self, route, keys, hello)
        self.driver = TaskDriver()
        self.last_seen = "state not read yet"
        self.on_end: Callable[[], None] = lambda: None
        self.dead_letters: Stored | None = None
        self.handle: Callable[[], Any] = lambda: None
        self._reporter = Reporter(kind, self.session, self.in_background)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unused = False

    # Calls

    def call(
        self, what: str, request: Request, *, writes: bool = False, is_shielded: bool = False
    ) -> Call:
        self.session.network.require_home(self.label)
        return Call(self.session, what, request, writes=writes, is_shielded=is_shielded)

    async def write(
        self, what: str, request: Request, payload: Payload, timeout: float | None
    ) -> None:
        await self.send(self.call(what, request, writes=True), payload, timeout)

    async def send(self, call: Call, payload: Payload | None, timeout: float | None) -> None:
        if payload is not None:
            call.carry(payload)
            if payload.chunks > 1 and self.session.ended is None:
                await self.session.blobs.upload(payload)
        verdict = await run_write(self.driver, call, timeout)
        if verdict.code is not Code.OK:
            raise self.error(call, verdict)

    async def change(
        self, request: Request, *, writes: bool = True, is_shielded: bool = False
    ) -> Any:
        """Make a call that never waits. A reset object has nothing left to change."""
        call = self.call(f"{request['op']}()", request, writes=writes, is_shielded=is_shielded)
        verdict = await run_write(self.driver, call, None)
        if verdict.code not in (Code.OK, Code.RESET):
            raise self.error(call, verdict)
        return verdict.value

    async def statistics(self) -> Any:
        return self._snapshot(await self.change({"op": "statistics"}, writes=False) or _AFTER_RESET)

    async def begin_writer(self, of: int) -> None:
        await self.change({"op": "begin_writer", "of": min(of, 1 << 50)})

    async def finish_writer(self, name: str | None) -> None:
        request: Request = {"op": "finish_writer"}
        if name is not None:
            request["writer"] = b"named " + name.encode("utf-8", "surrogatepass")
        await self.change(request, is_shielded=True)

    def _snapshot(self, counts: list[Any]) -> Any:
        snapshot = self.kind.statistics(counts)
        self.last_seen = str(snapshot)
        return snapshot

    def error(self, call: Call, verdict: Verdict) -> FlowError:
        code, closure, session = verdict.code, self.closure, self.session
        if code is Code.ERROR:
            error: FlowError = verdict.value
            return error
        if code is Code.SILENT:
            return DeadlineExceededError(
                f"{self.label}: {call.what} timed out; the server is silent"
            )
        if code is Code.DELETED:
            return deleted(self.label)
        if code is Code.RESET:
            code = Code.END if not call.writes else Code.CANCELLED if call.client else Code.CLOSED
        detail, reason, counts = verdict.value or (0, False, _AFTER_RESET)
        self._note_reason(reason)
        if code is Code.LATE:
            what = f"{self.label}: {call.what}{self.kind.lateness(detail)}"
            error = DeadlineExceededError(f"{what} timed out ({self._snapshot(counts)})")
        elif code is Code.WITHDRAWN:
            error = session.network.disconnected()
        elif code is Code.CLOSED:
            error = closure.refused_write()
        elif code is Code.CANCELLED:
            error = closure.cancelled_write()
        elif code is Code.END:
            error = closure.ended_read(f"{call.what} ({self._snapshot(counts)})")
        elif code is Code.COUNT:
            return different_count(self.label, detail, call.request["of"])
        elif code is Code.FULL:
            error = session.route.node.full()
        else:
            self._snapshot(counts)  # it may have been resized
            return self.kind.refusal(call.request, code, detail)
        error.enqueued = detail if isinstance(detail, int) else 0
        return error

    # What the session tells

    def ticked(self, answer: Answer, reports: list[Exchange]) -> None:
        self._reporter.take(reports, more_are_coming=answer.due_ms <= 0)
        if answer.closed:
            self._note_closed(answer.reason)
        watches_keys = self.kind.watches_keys() and (answer.has_keys or not answer.closed)
        if self._unused and not (watches_keys or self._tasks or self._is_busy()):
            self.leave()

    def session_ended(self, verdict: Verdict) -> None:
        is_gone = verdict.code in (Code.RESET, Code.DELETED)
        if is_gone:
            self._note_closed(verdict.code is Code.DELETED and deleted(self.label).reason.encode())
        self.kind.release()
        if self.dead_letters is not None and is_gone:
            self.dead_letters.session.end(verdict)
        self.peers.discard(self)
        self.on_end()

    def _note_closed(self, reason: bytes | bool) -> None:
        self.closure.closed = True
        self._note_reason(reason)
        self.closure.tell_watchers()

    def _note_reason(self, reason: bytes | bool) -> None:
        text = reason.decode("utf-8", "replace") if isinstance(reason, bytes) else None
        if text not in (None, self.closure.reason):
            self.closure.reason, self.closure.cause = text, None

    # Its life

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something that must be finished before the client leaves."""
        task = self.session.network.spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def adopt(self, handle: object) -> None:
        self._unused = False
        self.handle = weakref.ref(handle, self._handle_dropped)

    def _handle_dropped(self, _: object) -> None:
        """The garbage collector calls this, in any thread."""
        network = self.session.network
        if not network.closed and self.session.ended is None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                later = network.loop.call_later
                network.loop.call_soon_threadsafe(later, _UNUSED_SECONDS, self._check_unused)

    def _check_unused(self) -> None:
        self._unused = self.handle() is None
        if self._unused:
            self.session.poke()

    def _is_busy(self) -> bool:
        return self.session.machine.has_open_calls() or self.session.ended is not None

    def leave(self) -> Call:
        """Withdraw every call, and send what is owed. Later calls fail."""
        call = Call(self.session, "leave()", {"op": "leave"}, is_shielded=True)
        call.enlist(Caller())
        self.session.refuse_new_calls()
        return call

    async def finish_tasks(self) -> None:
        with contextlib.suppress(FlowError):
            await self.statistics()  # brings the verdicts that start tasks
        while self._tasks:
            await asyncio.wait(self._tasks)

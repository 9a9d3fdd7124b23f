"""A stored object, as one client knows it: calls that end in a value or an error.

Users hold its front. Once nobody does, and it has no keys to watch over, it leaves the store, so
that it costs nothing.
"""

import asyncio
import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from aioflow._base.closing import Closure, deleted, reason_of
from aioflow._base.errors import (
    BackendError,
    BrokenError,
    DeadlineExceededError,
    FlowError,
    InvalidArgumentError,
)
from aioflow._base.statistics import Statistics
from aioflow._elements.user_types import UserTypes
from aioflow._objects.front import Front, Storage, different_count
from aioflow._objects.settings import Settings
from aioflow._stored.client.call import Call
from aioflow._stored.client.machine import Exchange
from aioflow._stored.client.messages import Answer, Code, Request, Verdict
from aioflow._stored.client.session import Session
from aioflow._stored.client.write_driver import run_write
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.home import Home
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.store import Connection
from aioflow._waiting.seam import Caller, Driver
from aioflow._waiting.task_driver import TaskDriver

T = TypeVar("T")
_COUNTS = (
    *("size", "closed", "waiting_writers", "waiting_readers", "total_in", "total_out"),
    *("incomplete", "expired", "nbytes", "leased", "dropped", "dead", "capacity", "delayed"),
)
"""What `statistics` in `calls.lua` gives, in order."""
_AFTER_RESET = [0, True, 0, 0, 0, 0, 0, 0, 0]
_UNUSED_SECONDS = 0.25
"""How long it stays without a front, for a program that opens it for each call."""


class Client(NamedTuple):
    """What the objects of one `connect` block share."""

    home: Home
    types: UserTypes
    name: str
    objects: set["StoredObject"]
    """Those whose sessions have yet to end."""


class StoredObject(Storage[Any]):
    settings_type: ClassVar[Callable[..., Settings[Any]]]
    front_type: ClassVar[type[Front[Any]]]
    statistics_type: ClassVar[type[Statistics]]
    is_remote = True
    counts_attempts = False
    has_costly_entries = False
    """Whether the store works on several keys for each element that is read."""
    single_borrows_left = 0
    """How many more times pipelines must borrow one element at a time, to find a bad one."""

    def __init__(
        self,
        settings: Settings[Any],
        client: Client,
        connection: Connection,
        keys: ObjectKeys,
        hello: Request,
    ) -> None:
        self.settings, self.label, self.client = settings, settings.label, client
        self.capacity: int | None = settings.shared.get("capacity")
        """As last heard: it can be resized."""
        self.closure = Closure(self.label)
        hello = {**hello, "client_name": client.name.encode("utf-8", "backslashreplace")}
        self.session = Session(self, client.home, connection, keys, hello)
        self.driver = TaskDriver()
        self.front: Callable[[], Any] = lambda: None
        self._last_seen = "state not read yet"
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unused = False
        self._leaving: Call | None = None
        self.prepare()
        client.objects.add(self)

    def is_same_object(self, other: Storage[Any]) -> bool:
        """Even if another `connect` block has opened it. Keys have a random incarnation in them."""
        if not isinstance(other, StoredObject):
            return False
        ours, theirs = self.session, other.session
        return ours.keys == theirs.keys and ours.connection.path == theirs.connection.path

    # What a kind may add

    def prepare(self) -> None:
        """The rest of the constructor."""

    async def opened(self) -> None:
        """Hear that it was opened, perhaps again and with more callbacks."""

    def refusal(self, request: Request, code: Code, detail: object) -> FlowError:
        """Return the error for a verdict that is particular to this kind."""
        return BackendError(f"{self.label}: unknown verdict {code.value!r}")

    @classmethod
    def require_storable(cls, settings: Any) -> None:
        """Refuse settings that work in one process only."""
        if settings.is_thread_safe:
            raise InvalidArgumentError(
                "on Redis or SQLite, threads share a plain `with connect(url)`, in place of "
                "thread_safe=True"
            )

    def expiry_of(self, held: Any) -> float:
        """Return the store's time at which a part of a grant is no longer fit to be read."""
        return math.inf

    def lateness(self, detail: object) -> str:
        return ""

    def must_stay(self, answer: Answer) -> bool:
        """Whether it has work to do even if nobody holds its front."""
        return bool(self._tasks) or self.session.machine.has_open_calls()

    # The front's side

    def drivers(self) -> tuple[Driver, Driver]:
        return _WriteDriver(self), self.driver

    async def close(self, cancel: bool, error: BaseException | None) -> None:
        reason, closure = reason_of(error), self.closure
        if closure.reason is None:
            closure.reason, closure.cause = reason, error
        request: Request = {"op": "close", "cancel": cancel or error is not None}
        if reason is not None:
            request["reason"] = reason.encode()
        with contextlib.suppress(BrokenError):  # it was deleted, which is as closed as can be
            await self.change(request, is_shielded=True)

    async def snapshot(self) -> Statistics:
        counts = await self.change({"op": "statistics"}, writes=False)
        return self._note_counts(counts or _AFTER_RESET)

    async def begin_writer(self, of: int) -> None:
        await self.change({"op": "begin_writer", "of": min(of, 1 << 50)})

    async def finish_writer(self, name: str | None) -> None:
        request: Request = {"op": "finish_writer"}
        if name is not None:
            request["writer"] = b"named " + name.encode("utf-8", "surrogatepass")
        await self.change(request, is_shielded=True)

    def __repr__(self) -> str:
        return f"<{self.label} on {self.session.connection.name}: {self._last_seen}>"

    # Calls

    def write(self, what: str, request: Request, payload: Payload | None) -> Call:
        """Return a write, for `send`."""
        call = Call(self.session, what, request, writes=True)
        if payload is not None:
            call.carry(payload)
        return call

    async def send(self, call: Call, timeout: float | None) -> Any:
        payload = call.payload
        if payload is not None and payload.chunks > 1 and self.session.ended is None:
            await self.session.blobs.upload(payload)
        verdict = await run_write(self.driver, call, timeout)
        if verdict.code is not Code.OK:
            raise self.error(call, verdict)
        return verdict.value

    async def change(
        self, request: Request, *, writes: bool = True, is_shielded: bool = False, entries: int = 0
    ) -> Any:
        """Make a call that never waits. A reset object has nothing left to change."""
        what = f"{request['op']}()"
        call = Call(self.session, what, request, writes=writes, is_shielded=is_shielded)
        call.entries = entries
        verdict = await run_write(self.driver, call, None)
        if verdict.code not in (Code.OK, Code.RESET):
            raise self.error(call, verdict)
        return verdict.value

    @classmethod
    def statistics_from(cls, counts: Mapping[str, Any]) -> Statistics:
        wanted = {field.name for field in dataclasses.fields(cls.statistics_type)}
        return cls.statistics_type(**{name: n for name, n in counts.items() if name in wanted})

    def _note_counts(self, counts: list[Any]) -> Statistics:
        named = {"capacity": self.capacity, **dict(zip(_COUNTS, counts, strict=False))}
        self.capacity = named["capacity"] = named["capacity"] or None
        statistics = self.statistics_from(named)
        self._last_seen = str(statistics)
        return statistics

    def error(self, call: Call, verdict: Verdict) -> FlowError:
        code, closure, session = verdict.code, self.closure, self.session
        if code is Code.ERROR:
            error: FlowError = verdict.value
            return error
        if code is Code.SILENT:
            return DeadlineExceededError(
                f"{self.label}: {call.what} timed out; {session.connection.silence()}"
            )
        if code is Code.DELETED:
            return deleted(self.label)
        if code is Code.RESET:
            reads = not call.writes or "operation" in call.request  # a collective ends as a read
            code = Code.END if reads else Code.CANCELLED if call.client else Code.CLOSED
        detail, reason, counts = verdict.value or (0, False, _AFTER_RESET)
        self._note_reason(reason)
        state = self._note_counts(counts)
        if code is Code.LATE:
            what = f"{self.label}: {call.what}{self.lateness(detail)}"
            error = DeadlineExceededError(f"{what} timed out ({state})")
        elif code is Code.WITHDRAWN:
            error = session.home.disconnected()
        elif code is Code.CLOSED:
            error = closure.refused_write()
        elif code is Code.CANCELLED:
            error = closure.cancelled_write()
        elif code is Code.END:
            error = closure.ended_read(f"{call.what} ({state})")
        elif code is Code.COUNT:
            return different_count(self.label, detail, call.request["of"])
        elif code is Code.FULL:
            error = session.connection.full()
        else:
            return self.refusal(call.request, code, detail)
        error.enqueued = detail if isinstance(detail, int) else 0
        return error

    # What the session tells

    def ticked(self, answer: Answer, reports: list[Exchange]) -> None:
        if answer.closed:
            self._note_closed(answer.reason)
        if self._unused and self.session.ended is None and not self.must_stay(answer):
            self.leave()

    def session_ended(self, verdict: Verdict) -> None:
        if verdict.code in (Code.RESET, Code.DELETED):
            self._note_closed(verdict.code is Code.DELETED and deleted(self.label).reason.encode())
        self.client.objects.discard(self)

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
        task = self.client.home.spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def get_front(self, make: Callable[[Any], T]) -> T:
        """Return the front that someone holds, or a new one."""
        front: T = self.front() or make(self)
        self._unused, self.front = False, weakref.ref(front, self._front_dropped)
        return front

    def _front_dropped(self, _: object) -> None:
        """The garbage collector calls this, in any thread."""
        home = self.client.home
        if not home.closed and self.session.ended is None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                later = home.loop.call_later
                home.loop.call_soon_threadsafe(later, _UNUSED_SECONDS, self._check_unused)

    def _check_unused(self) -> None:
        self._unused = self.front() is None
        if self._unused:
            self.session.poke()

    def leave(self) -> Call:
        """Withdraw every call, and send what is owed, unless that has begun. Later calls fail."""
        if self._leaving is None:
            self._leaving = Call(self.session, "leave()", {"op": "leave"}, is_shielded=True)
            self._leaving.enlist(Caller())
            self.session.refuse_new_calls()
        return self._leaving

    async def catch_up(self) -> None:
        with contextlib.suppress(FlowError):
            await self.snapshot()

    async def finish_tasks(self) -> None:
        await self.catch_up()  # a verdict may start one
        while self._tasks:
            await asyncio.wait(self._tasks)


class _WriteDriver:
    budget = 0

    def __init__(self, stored: StoredObject) -> None:
        self.run: Callable[..., Any] = stored.send
        self.time = stored.driver.time

    async def pause(self) -> None:
        await asyncio.sleep(0)

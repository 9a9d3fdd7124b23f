"""Calls on a stored object, or on a part of one, that end in a value or an error."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from aioflow._base.closing import Closure, deleted, reason_of
from aioflow._base.errors import (
    BackendError,
    BrokenError,
    DeadlineExceededError,
    FlowError,
)
from aioflow._base.statistics import Statistics
from aioflow._elements.user_types import UserTypes
from aioflow._objects.front import Storage, different_count
from aioflow._objects.settings import Settings
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.client.session import Session
from aioflow._stored.client.write_driver import run_write
from aioflow._stored.codec.payloads import Payload
from aioflow._waiting.seam import Caller, Driver
from aioflow._waiting.task_driver import TaskDriver

_COUNTS = (
    *("size", "closed", "waiting_writers", "waiting_readers", "total_in", "total_out"),
    *("incomplete", "expired", "nbytes", "leased", "dropped", "dead", "capacity", "delayed"),
)
"""What `statistics` in `calls.lua` gives, in order."""
_AFTER_RESET = [0, True, 0, 0, 0, 0, 0, 0, 0]


class StoredCalls(Storage[Any]):
    statistics_type: ClassVar[type[Statistics]]
    is_remote = True
    counts_attempts = False
    has_costly_entries = False
    """Whether the store works on several keys for each element that is read."""
    single_borrows_left = 0
    """How many more times pipelines must borrow one element at a time, to find a bad one."""

    def __init__(self, settings: Settings[Any], session: Session, types: UserTypes) -> None:
        self.settings, self.label = settings, settings.label
        self.session, self.types = session, types
        self.capacity: int | None = settings.shared.get("capacity")
        """As last heard: it can be resized."""
        self.closure = Closure(self.label)
        self.driver = TaskDriver()
        self.front: Callable[[], Any] = lambda: None
        """Gives the front that keeps the session going, if anybody holds it."""
        self._last_seen = "state not read yet"
        self.prepare()

    # What a kind may add

    def prepare(self) -> None:
        """The rest of the constructor."""

    def address(self, call: Call) -> None:
        """Say in a new call's request which part of the object it is for."""

    def refusal(self, request: Request, code: Code, detail: object) -> FlowError:
        """Return the error for a verdict that is particular to this kind."""
        return BackendError(f"{self.label}: unknown verdict {code.value!r}")

    def expiry_of(self, held: Any) -> float:
        """Return the store's time at which a part of a grant is no longer fit to be read."""
        return math.inf

    def ran_dry(self, verdict: Verdict) -> None:
        """Hear that a pipeline's read found nothing, and the end or a `join` waits for the run."""

    def lateness(self, detail: object) -> str:
        return ""

    # The front's side

    def drivers(self) -> tuple[Driver, Driver]:
        return _WriteDriver(self), self.driver

    async def close(self, cancel: bool, error: BaseException | None) -> None:
        with contextlib.suppress(BrokenError):  # it was deleted, which is as closed as can be
            await self._make_change(self._close_call(cancel, error))

    def close_nowait(self, cancel: bool, error: BaseException | None) -> None:
        """Send the close, and wait for no answer."""
        self._close_call(cancel, error).enlist(Caller())

    def _close_call(self, cancel: bool, error: BaseException | None) -> Call:
        """The error is noted last, so that a close which is refused here changes nothing."""
        reason, closure = reason_of(error), self.closure
        request: Request = {"op": "close", "cancel": cancel or error is not None}
        if reason is not None:
            request["reason"] = reason.encode()
        call = self._new_call("close()", request, is_shielded=True)
        if closure.reason is None:
            closure.reason, closure.cause = reason, error
        return call

    async def snapshot(self) -> Statistics:
        counts = await self.change({"op": "statistics"}, writes=False)
        return self._note_counts(counts or _AFTER_RESET)

    async def catch_up(self) -> None:
        with contextlib.suppress(FlowError):
            await self.snapshot()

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

    def _new_call(
        self, what: str, request: Request, *, writes: bool = True, is_shielded: bool = False
    ) -> Call:
        call = Call(self.session, what, request, writes=writes, is_shielded=is_shielded)
        self.address(call)
        return call

    def write(self, what: str, request: Request, payload: Payload | None) -> Call:
        """Return a write, for `send`."""
        call = self._new_call(what, request)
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
        call = self._new_call(f"{request['op']}()", request, writes=writes, is_shielded=is_shielded)
        call.entries = entries
        return await self._make_change(call)

    async def _make_change(self, call: Call) -> Any:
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

    def note_closed(self, reason: bytes | bool) -> None:
        self.closure.closed = True
        self._note_reason(reason)
        self.closure.tell_watchers()

    def _note_reason(self, reason: bytes | bool) -> None:
        text = reason.decode("utf-8", "replace") if isinstance(reason, bytes) else None
        if text not in (None, self.closure.reason):
            self.closure.reason, self.closure.cause = text, None


class _WriteDriver:
    budget = 0

    def __init__(self, stored: StoredCalls) -> None:
        self.run: Callable[..., Any] = stored.send
        self.time = stored.driver.time

    async def pause(self) -> None:
        await asyncio.sleep(0)

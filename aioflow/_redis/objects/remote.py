"""What every object on Redis has: calls that end in a value or an error, closing, statistics."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar

from aioflow._base.errors import BackendError, DeadlineExceededError, FlowError
from aioflow._contract.closing import Closure, reason_of
from aioflow._contract.statistics import Statistics
from aioflow._elements.schema import Schema
from aioflow._local.expiry import OnExpire, expired, report
from aioflow._local.primitive import not_ownable
from aioflow._redis.codec.rows import Rows
from aioflow._redis.codec.values import decode_key
from aioflow._redis.protocol.blobs import Payload, Piece, split
from aioflow._redis.protocol.calling import OnNotice, perform
from aioflow._redis.protocol.session import Call, Session

T = TypeVar("T")
_AFTER_RESET = [0, True, 0, 0, 0, 0, 0, 0, 0]


class Remote:
    """Subclasses check their settings when they are made. `Backend` then gives them a session."""

    _session: Session
    _limits: dict[str, Any]
    """What the scripts need to know of the settings."""
    _on_expire: OnExpire | None = None

    def __init__(self, label: str, shared_name: str, settings: dict[str, Any]) -> None:
        self._label, self._shared_name, self._settings = label, shared_name, settings
        self._closure = Closure(label)
        self._last_seen = "state not read yet"
        self._chores: set[asyncio.Task[None]] = set()

    def _attach(self, session: Session) -> None:
        self._session = session

    def _in_background(self, chore: Any) -> None:
        """Run something that the connection waits for before it closes."""
        task = self._session.network.spawn(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def _run(
        self, call: Call, what: str, timeout: float | None = None, on_notice: OnNotice | None = None
    ) -> Any:
        await perform(self._session, call, timeout, on_notice)
        if call.code == b"ok":
            return call.value
        raise self._error(call, what)

    async def _write(
        self, what: str, op: dict[str, Any], payload: Payload, timeout: float | None
    ) -> None:
        call = Call(op, writes=True)
        call.payload = payload
        await self._run(call, what, timeout)

    async def _change(self, op: dict[str, Any], *, insists: bool = False) -> Any:
        """Make a call that never waits. A reset object has nothing left to change."""
        call = Call(op, writes=True, insists=insists)
        await perform(self._session, call, None)
        if call.code not in (b"ok", b"reset"):
            raise self._error(call, op["op"])
        return call.value

    async def _collect(
        self, call: Call, decode: Callable[[Any], Awaitable[T]], single: bool = True
    ) -> T:
        """Fetch and decode what a call was granted. If that fails, the grant goes back."""
        session = self._session
        try:
            try:
                value = await decode(call.value)
            except (BackendError, MemoryError):
                raise
            except Exception as error:
                session.require_held(call)
                if single:  # or it would block every later read
                    session.acknowledge(call)
                fate = "it was removed" if single else "read one at a time to remove it"
                raise BackendError(
                    f"{self._label}: a stored value is corrupt ({error!r:.200}); {fate}"
                ) from None
            session.require_held(call)
        except BaseException:
            session.abandon(call)
            raise
        return value

    async def _read(
        self,
        what: str,
        op: dict[str, Any],
        timeout: float | None,
        decode: Callable[[Any], Awaitable[T]],
    ) -> T:
        call = Call(op, writes=False)
        await self._run(call, what, timeout)
        value = await self._collect(call, decode, op.get("want", 1) == 1)
        self._session.acknowledge(call)
        return value

    def _error(self, call: Call, what: str) -> FlowError:
        code, closure = call.code, self._closure
        if code == b"error":
            error: FlowError = call.value
            return error
        if code == b"silent":
            return DeadlineExceededError(f"{self._label}: {what} timed out; the server is silent")
        if code == b"reset":
            code = b"end" if not call.writes else b"cancelled" if call.sent else b"closed"
            call.value = [0, False, _AFTER_RESET]
        detail, reason, counts = call.value
        state = self._snapshot(counts)
        if reason and (text := reason.decode("utf-8", "replace")) != closure.reason:
            closure.reason, closure.cause = text, None
        if code == b"late" or (code == b"withdrawn" and "overdue" in call.op):
            error = DeadlineExceededError(
                f"{self._label}: {what}{self._lateness(detail)} timed out ({state})"
            )
        elif code == b"withdrawn":
            error = self._session.network.disconnected()
        elif code == b"closed":
            error = closure.refused_write()
        elif code == b"cancelled":
            error = closure.cancelled_write()
        elif code == b"end":
            error = closure.ended_read(f"{what} ({state})")
        elif code == b"full":
            error = self._session.route.node.full()
        else:
            return self._refusal(call, detail)
        error.enqueued = detail if isinstance(detail, int) else 0
        return error

    def _refusal(self, call: Call, detail: Any) -> FlowError:
        """Return the error for a verdict that is particular to this kind of object."""
        return BackendError(f"{self._label}: unknown verdict {call.code!r}")

    def _lateness(self, detail: Any) -> str:
        return ""

    def _snapshot(self, counts: list[Any]) -> Any:
        snapshot = self._statistics(counts[0], self._settings.get("capacity"), *counts[1:])
        self._last_seen = str(snapshot)
        return snapshot

    @staticmethod
    def _statistics(*counts: Any) -> Statistics:
        return Statistics(*counts[:7])

    async def statistics(self) -> Any:
        """Return a snapshot of the whole object, over all its clients."""
        call = Call({"op": "statistics"}, writes=False)
        await perform(self._session, call, None)
        if call.code not in (b"ok", b"reset"):
            raise self._error(call, "statistics()")
        return self._snapshot(call.value or _AFTER_RESET)

    async def is_closed(self) -> bool:
        return bool((await self.statistics()).closed)

    async def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """Close the object for every client.

        Cancellation:
            The close goes through, and the cancellation arrives at the task's next wait.
        """
        reason = reason_of(error)
        self._closure.close(cancel_pending_enqueues, error)
        op = {"op": "close", "cancel": bool(cancel_pending_enqueues) or error is not None}
        text = False if reason is None else reason.encode("utf-8", "replace")
        await self._change({**op, "reason": text}, insists=True)

    async def __aenter__(self) -> Self:
        raise not_ownable(self._label)

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Never reached."""

    def __repr__(self) -> str:
        return f"<{self._label} on {self._session.route.node.name}: {self._last_seen}>"


class RemoteKeyed(Remote):
    """A barrier or a map: each component is stored by itself, and keys may expire."""

    def _open_parts(self, schema: Schema, ttl_ms: float | None, on_expire: OnExpire | None) -> None:
        self._schema, self._on_expire = schema, on_expire
        self._rows = [Rows(self._label, [component]) for component in schema.components]
        self._limits = {
            "width": schema.width,
            "capacity": self._settings["capacity"],
            "ttl": ttl_ms,
        }

    def _attach(self, session: Session) -> None:
        super()._attach(session)
        session.on_report = lambda call: self._in_background(self._report(call))

    async def _cells(self, places: Sequence[int], pieces: Sequence[Piece]) -> list[Any]:
        parts = split(*await self._session.blobs.fetch(pieces))
        # As bytes, each part is copied out, and no cell keeps the others alive.
        parts = parts if len(parts) == 1 else [memoryview(part).toreadonly() for part in parts]
        return [self._rows[p].decode(part)[0] for p, part in zip(places, parts, strict=True)]

    async def _report(self, call: Call) -> None:
        async def decode(value: Any) -> Any:
            places = [place for place, piece in enumerate(value[1]) if piece]
            cells = await self._cells(places, [value[1][place] for place in places])
            parts = dict(zip(places, cells, strict=True))
            return expired(decode_key(value[0]), self._schema.names, parts)

        try:
            ended = await self._collect(call, decode)
        except BackendError as error:
            message = f"an expiry report of {self._label} was lost"
            self._session.loop.call_exception_handler({"message": message, "exception": error})
        else:
            self._session.acknowledge(call)
            report(self._label, self._on_expire, ended)

    async def incomplete_size(self) -> int:
        return int((await self.statistics()).incomplete)


def counted_read(op: str, want: int, small: bool, linger: float | None) -> dict[str, Any]:
    """Return the operation of a reader of a queue or a barrier."""
    return {
        "op": op,
        "want": min(want, 1 << 50),
        "least": 1 if linger == 0 else min(want, 1 << 50),
        "small": small or linger is not None,
        "linger": linger is not None and min(linger * 1000, 1e15),
    }

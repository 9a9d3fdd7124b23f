"""A request as an `Operation`: what a deadline or a withdrawal does to a call that is on its way.

A read can always be left: its grant goes back. A write that was sent must hear its verdict, or
its caller could not know whether it happened.
"""

from asyncio import TimerHandle
from collections.abc import Callable
from typing import Any

from aioflow._stored.client.machine import Exchange
from aioflow._stored.client.messages import Code, FollowUp, Request, Verdict
from aioflow._stored.client.session import Session
from aioflow._stored.codec.payloads import Payload
from aioflow._waiting.seam import Caller

NOT_ENLISTED = Caller()
OVERTIME_SECONDS = 1.0
"""How long past its deadline a call waits for the server to agree."""


class Call(Exchange):
    """Its result is its verdict."""

    remote = True
    caller = NOT_ENLISTED
    on_notice: Callable[[Any], None] | None = None
    _overtime: TimerHandle | None = None
    _if_withdrawn: Verdict | None = None

    def __init__(
        self,
        session: Session,
        what: str,
        request: Request,
        *,
        writes: bool = False,
        is_shielded: bool = False,
    ) -> None:
        session.home.require_home(session.label)
        super().__init__(request, writes=writes, is_shielded=is_shielded)
        self.session, self.what = session, what

    def carry(self, payload: Payload) -> None:
        self.payload, self.request["pieces"] = payload, payload.pieces
        self.entries = len(payload.pieces)
        if payload.format > 1:
            self.request["format"] = payload.format
        if payload.nbytes:
            self.request["blob"], self.request["bytes"] = payload.blob, payload.nbytes
        if payload.with_own_blobs:
            self.request["blobs"] = [(each.blob, each.nbytes) for each in payload.with_own_blobs]

    def must_hear_verdict(self) -> bool:
        return self.is_shielded or (self.writes and bool(self.client))

    def stop(self, verdict: Verdict) -> None:
        """End with this verdict, unless this is a write and the server says that it happened."""
        self._if_withdrawn = verdict
        if not self.must_hear_verdict():
            self.decide(verdict)
        self.session.cancel(self)

    def begin_again(self) -> None:
        """Give back what a read was granted, and send it as a new call."""
        self.session.follow_up(FollowUp.CANCEL, self)
        self.verdict, self.client, self._overtime = None, b"", None
        self.session.start(self)
        if self.request.get("now"):
            self.last_chance()

    # The machine's side

    def has_gone(self) -> bool:
        return self.caller.has_gone()

    def hear(self, notice: object) -> None:
        if self.on_notice is not None and not self.cancelled:
            self.on_notice(notice)

    def decide(self, verdict: Verdict) -> None:
        if self.verdict is not None:
            return
        withdrawn = verdict.code is Code.WITHDRAWN
        self.verdict = self._if_withdrawn or verdict if withdrawn else verdict
        if self._overtime is not None:
            self._overtime.cancel()
        if self.payload is not None and self.payload.chunks > 1 and not self.client:
            self.session.blobs.abandon(self.payload)
        self.payload = None
        if self.ready():
            self.caller.wake()

    # The driver's side

    def enlist(self, caller: Caller) -> None:
        started, self.caller = self.caller is not NOT_ENLISTED, caller
        if not started:
            self.session.start(self)

    def ready(self) -> bool:
        return self.verdict is not None

    def succeeded(self) -> bool:
        return self.verdict is not None and self.verdict.code is Code.OK and self.ready()

    def last_chance(self) -> None:
        """The server decides, a round trip later."""
        if self.verdict is None and self._overtime is None:
            self.request["now"] = True
            self.session.follow_up(FollowUp.EXPIRE, self)
            loop = self.session.home.loop
            self._overtime = loop.call_later(OVERTIME_SECONDS, self.stop, Verdict(Code.SILENT))

    def commit(self) -> Any:
        return self.verdict

    def withdraw(self) -> None:
        refused = self.verdict is not None and self.verdict.code is not Code.OK
        if self.caller is not NOT_ENLISTED and not self.is_shielded and not refused:
            self.session.cancel(self)

    def describe(self) -> str:
        return f"{self.what} on {self.session.label}"

"""The driver of a tick machine: when to tick, and what to make of the server's reply."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

import msgpack

from aioflow._base.errors import BackendError
from aioflow._stored.client.blobs import Blobs
from aioflow._stored.client.keys import ObjectKeys
from aioflow._stored.client.machine import Exchange, TickMachine
from aioflow._stored.client.messages import Answer, Code, FollowUp, Rejection, Request, Verdict
from aioflow._stored.client.pacing import Pacing
from aioflow._stored.client.scripts import script
from aioflow._stored.redis.connections import Command
from aioflow._stored.redis.jobs import Job, Route
from aioflow._stored.redis.network import Node
from aioflow._stored.redis.replies import Action, Refusal

_RESET_NOTICE_SECONDS = 0.2


class Owner(Protocol):
    label: str

    def ticked(self, answer: Answer, reports: list[Exchange]) -> None: ...

    def session_ended(self, verdict: Verdict) -> None: ...


class Session(Job):
    def __init__(self, owner: Owner, route: Route, keys: ObjectKeys, hello: Request) -> None:
        super().__init__(route)
        self._owner, self.keys, self.network = owner, keys, route.network
        self.label = owner.label
        self.machine = TickMachine(hello)
        self.blobs = Blobs(route, keys)
        self.pacing = Pacing(self.network.loop, self.network.grace, self.poke)
        self.subscribed = asyncio.Event()
        self.ended: Verdict | None = None
        """Once the session is over, the verdict of every call."""
        self._subscription: tuple[Node, bytes] | None = None
        self._busy = self._poked = False
        self._script_is_loaded = self._server_is_full = False

    # The callers' side

    def start(self, exchange: Exchange) -> None:
        if self.ended is None:
            self.machine.start(exchange)
            self.poke()
        else:
            self._refuse(exchange, self.ended)

    def follow_up(self, what: FollowUp, exchange: Exchange) -> None:
        if self.ended is None:
            self.machine.follow_up(what, exchange)
            self.poke()

    def cancel(self, exchange: Exchange) -> None:
        self.machine.cancel(exchange)
        if exchange.client:
            self.poke()

    def require_held(self, exchange: Exchange) -> None:
        """Refuse a grant that the server has taken back."""
        if self.ended is not None and self.ended.code is Code.ERROR:
            raise BackendError(str(self.ended.value))
        if exchange.client != self.machine.client:
            raise self._taken_for_dead()

    def refuse_new_calls(self) -> None:
        self.ended = self.ended or Verdict(Code.ERROR, self.network.disconnected())

    def poke(self) -> None:
        self._poked = True
        if not self._busy and (self.ended is None or self.machine.has_open_calls()):
            self._busy = True
            self.pacing.tick_wanted()
            self.submit()

    def end(self, verdict: Verdict) -> None:
        self.ended = self.ended or verdict
        for exchange in self.machine.end():
            self._refuse(exchange, self.ended)
        self._unsubscribe()
        self.pacing.stop()
        self._owner.session_ended(self.ended)

    def _refuse(self, exchange: Exchange, ended: Verdict) -> None:
        exchange.decide(exchange.doubt(ended.value) if ended.code is Code.ERROR else ended)

    def _taken_for_dead(self) -> BackendError:
        return BackendError(
            f"{self.label}: this client's lease expired, and what it held went back; keep "
            "the event loop running, or give connect() a max_stall_ms or a longer lease_ms"
        )

    # The network's side

    def commands(self) -> Sequence[Command]:
        machine, pacing, full = self.machine, self.pacing, self._server_is_full
        most_calls = 0
        if machine.in_flight is None:
            self._poked = False
            most_calls = pacing.begin_tick(first_try=not self.failures)
        tick = machine.send(most_calls)
        head = self.keys.incarnation, machine.client, machine.seq, pacing.grace_ms, full
        argument = msgpack.packb((*head, pacing.sending()), use_bin_type=False, buf_size=256)
        code = script(self.keys.kind, when_full=full or not tick.payloads)
        return [
            *self.blobs.small_stores(tick.payloads),
            code.command(self.keys.prefix, argument + tick.packed, cached=self._script_is_loaded),
            *self.blobs.ask_for_preview(machine.client, machine.awaits_a_grant),
        ]

    def postponed(self, replies: list[Any] | None) -> None:
        reply = replies and self.blobs.split_replies(replies)[0]
        if isinstance(reply, Refusal) and reply.action is not Action.FAIL:
            self.machine.refused()

    def finish(self, replies: list[Any]) -> None:
        reply, preview = self.blobs.split_replies(replies)
        if isinstance(reply, Refusal):
            self._refused(reply)
            return
        self._busy, self._server_is_full, self._script_is_loaded = False, False, True
        if isinstance(reply, int):
            self._rejected(Rejection(reply))
            return
        answer = Answer(*msgpack.unpackb(reply, raw=True))
        self.pacing.answered()
        self.blobs.note_preview(answer.preview, preview)
        self._owner.ticked(answer, self.machine.answered(answer.results))
        if self.ended is not None and not self.machine.has_open_calls():
            self.end(self.ended)
            return
        self._subscribe()
        self.pacing.tick_within(answer.due_ms / 1000)
        if self._poked or self.machine.has_news():
            self.poke()

    def _refused(self, refusal: Refusal) -> None:
        error = self.route.node.refused(refusal)
        if refusal.action is Action.FAIL:
            self.abort(error)
            return
        self.machine.refused()
        if refusal.code == "NOSCRIPT" and self._script_is_loaded:
            self._script_is_loaded = False
            self.submit()
        elif refusal.code == "OOM" and not self._server_is_full:
            self._server_is_full = True  # the other script refuses the writes, and does the rest
            self.submit()
        else:
            self.machine.give_up(error)
            self._busy = False
            self.pacing.tick_within(self.network.grace)

    def _rejected(self, rejection: Rejection) -> None:
        label = self.label
        if rejection is Rejection.GONE:
            self.machine.in_flight = None
            self._busy = True  # if it was reset, the notice is on its way over another connection
            lost = BackendError(
                f"{label} is gone: it was reset or deleted, or the server lost its data"
            )
            self.network.loop.call_later(_RESET_NOTICE_SECONDS, self.abort, lost)
        elif rejection is Rejection.UNKNOWN_CLIENT and self.pacing.may_be_taken_for_dead():
            self.machine.was_dropped(self._taken_for_dead())
            if self.ended is None:
                self.poke()
            else:
                self.end(self.ended)
        else:
            self.abort(BackendError(f"{label}: the server has lost recent data"))

    def give_up(self, error: BackendError) -> bool:
        """Fail the callers, but keep trying: what they were given must still be acknowledged."""
        self.machine.give_up(error)
        return self.ended is not None

    def abort(self, error: BackendError) -> None:
        self.end(Verdict(Code.ERROR, error))

    # Wake-ups

    def _subscribe(self) -> None:
        wanted = self.route.node, self.keys.channel(self.machine.client)
        if self._subscription != wanted:
            self._unsubscribe()
            self._subscription = wanted
            wanted[0].subscriber.subscribe(wanted[1], self._hear)

    def _unsubscribe(self) -> None:
        if self._subscription is not None:
            self._subscription[0].subscriber.unsubscribe(self._subscription[1])
            self._subscription = None

    def _could_acknowledge(self) -> bool:
        """After a stall, a wake-up may tell of a grant that the server has since taken back."""
        return self.ended is None and not self.failures and not self.pacing.has_stalled()

    def _hear(self, message: bytes | None) -> None:
        if message is None:
            self._subscription = None
        else:
            self.subscribed.set()
        if message not in (b"reset", b"deleted"):
            if message and self._could_acknowledge():
                self.machine.granted_early(msgpack.unpackb(message, raw=True))
            self.poke()
        elif self.ended is None:
            # A tick in flight may yet bring verdicts. It, or the next, finds the object gone.
            self.ended = Verdict(Code(message))
            self._poked = True
            if not self._busy or self.machine.in_flight is None:
                self.end(self.ended)

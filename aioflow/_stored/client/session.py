"""The driver of a tick machine: when to tick, and what to make of the server's reply."""

from typing import Protocol

import msgpack

from aioflow._base.errors import BackendError
from aioflow._stored.client.blobs import Blobs
from aioflow._stored.client.machine import Exchange, TickMachine
from aioflow._stored.client.messages import Answer, Code, FollowUp, Rejection, Request, Verdict
from aioflow._stored.client.pacing import Pacing
from aioflow._stored.client.store_clock import StoreClock
from aioflow._stored.home import Home
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.store import NOTICES, Connection, Tick

_RESET_NOTICE_SECONDS = 0.2


class Owner(Protocol):
    label: str

    def ticked(self, answer: Answer, reports: list[Exchange]) -> None: ...

    def session_ended(self, verdict: Verdict) -> None: ...


class Session:
    def __init__(
        self, owner: Owner, home: Home, connection: Connection, keys: ObjectKeys, hello: Request
    ) -> None:
        self._owner, self.home, self.connection, self.keys = owner, home, connection, keys
        self.label = owner.label
        self.machine = TickMachine(hello, connection.client_prefix)
        self.blobs = Blobs(connection, keys)
        self.pacing = Pacing(home.loop, home.grace, self.poke)
        self.store_clock = StoreClock(home.loop)
        self.ticker = connection.ticker(self)
        self.ended: Verdict | None = None
        """Once the session is over, the verdict of every call."""
        self._busy = self._poked = False

    # The callers' side

    def start(self, exchange: Exchange) -> None:
        if self.ended is None:
            self.machine.start(exchange)
            self.poke()
        else:
            self._refuse(exchange, self.ended)

    def follow_up(
        self,
        what: FollowUp,
        exchange: Exchange,
        failure: bytes | bool = False,
        position: int | None = None,
    ) -> None:
        if self.ended is None:
            self.machine.follow_up(what, exchange, failure, position)
            if not (self._poked and self._busy):  # or it would do nothing, once for each element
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
        self.ended = self.ended or Verdict(Code.ERROR, self.home.disconnected())

    def poke(self) -> None:
        self._poked = True
        if not self._busy and (self.ended is None or self.machine.has_open_calls()):
            self._busy = True
            self.pacing.tick_wanted()
            self.ticker.submit()

    def end(self, verdict: Verdict) -> None:
        self.ended = self.ended or verdict
        for exchange in self.machine.end():
            self._refuse(exchange, self.ended)
        self.ticker.listen(None)
        self.pacing.stop()
        self._owner.session_ended(self.ended)

    def _refuse(self, exchange: Exchange, ended: Verdict) -> None:
        exchange.decide(exchange.doubt(ended.value) if ended.code is Code.ERROR else ended)

    def _taken_for_dead(self) -> BackendError:
        return BackendError(
            f"{self.label}: this client's lease expired, and what it held went back; keep "
            "the event loop running, or give connect() a max_stall_ms or a longer lease_ms"
        )

    # The store's side: see `TickSource`

    def next_tick(self, is_first_try: bool, store_is_full: bool, store_was_away: bool) -> Tick:
        machine, pacing, keys = self.machine, self.pacing, self.keys
        most_calls = 0
        if machine.in_flight is None:
            self._poked = False
            most_calls = pacing.begin_tick(is_first_try)
            self.store_clock.note_new_tick()
        batch = machine.send(most_calls)
        head = keys.incarnation, machine.client, machine.seq, pacing.grace_ms, store_is_full
        packed = msgpack.packb(
            (*head, pacing.sending(store_was_away)), use_bin_type=False, buf_size=256
        )
        return Tick(
            keys.kind,
            keys.prefix,
            packed + batch.packed,
            bool(batch.payloads),
            self.blobs.small_chunks(batch.payloads),
            self.blobs.preview_key(machine.client, machine.awaits_a_grant),
        )

    def answered(self, reply: bytes | int, preview: bytes | None) -> None:
        self._busy = False
        if isinstance(reply, int):
            self._rejected(Rejection(reply))
            return
        answer = Answer(*msgpack.unpackb(reply, raw=True))
        self.pacing.answered()
        self.store_clock.note_answer(answer.store_time)
        self.blobs.note_preview(answer.preview, preview)
        self._owner.ticked(answer, self.machine.answered(answer.results))
        if self.ended is not None and not self.machine.has_open_calls():
            self.end(self.ended)
            return
        self.ticker.listen(self.keys.key(b"wake:" + self.machine.client))
        self.pacing.tick_within(answer.due_ms / 1000)
        if self._poked or self.machine.has_news():
            self.poke()

    def not_run(self) -> None:
        self.machine.refused()
        self.pacing.not_run()

    def refused(self, error: BackendError) -> None:
        self.machine.give_up(error)
        self._busy = False
        self.pacing.tick_within(self.home.grace)

    def _rejected(self, rejection: Rejection) -> None:
        label, store = self.label, self.connection.name
        if rejection is Rejection.GONE:
            self.machine.in_flight = None
            self._busy = True  # if it was reset, the notice is on its way over another connection
            lost = BackendError(
                f"{label} is gone: it was reset or deleted, or {store} lost its data"
            )
            self.home.loop.call_later(_RESET_NOTICE_SECONDS, self.abort, lost)
        elif rejection is Rejection.UNKNOWN_CLIENT and self.pacing.may_be_taken_for_dead():
            self.machine.was_dropped(self._taken_for_dead())
            if self.ended is None:
                self.poke()
            else:
                self.end(self.ended)
        else:
            self.abort(BackendError(f"{label}: {store} has lost recent data"))

    def give_up(self, error: BackendError) -> bool:
        """Fail the callers, but keep trying: what they were given must still be acknowledged."""
        self.machine.give_up(error)
        return self.ended is not None

    def abort(self, error: BackendError) -> None:
        self.end(Verdict(Code.ERROR, error))

    def _could_acknowledge(self) -> bool:
        """After a stall, a wake-up may tell of a grant that the server has since taken back."""
        return self.ended is None and not self.ticker.failures and not self.pacing.has_stalled()

    def hear(self, message: bytes) -> None:
        if message not in NOTICES:
            if message and self._could_acknowledge():
                self.machine.granted_early(msgpack.unpackb(message, raw=True))
            self.poke()
        elif self.ended is None:
            # A tick in flight may yet bring verdicts. It, or the next, finds the object gone.
            self.ended = Verdict(Code(message))
            self._poked = True
            if not self._busy or self.machine.in_flight is None:
                self.end(self.ended)

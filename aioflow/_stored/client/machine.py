"""One client's side of the conversation with one stored object. It has no I/O and no clock.

Invariants:
- One tick is in flight at a time, and is repeated unchanged for as long as it may have arrived.
  The server answers a repeat from memory, so every request is applied exactly once.
- A call that was sent stays open until the server's verdict comes, or its client id ends.
"""

import itertools
import os
from collections import deque
from typing import Any, NamedTuple

import msgpack

from aioflow._base.errors import BackendError, OutcomeUnknownError
from aioflow._stored.client.messages import CODES, Code, FollowUp, Request, Verdict
from aioflow._stored.codec.payloads import Payload

_TICK_BYTES = 1 << 22
_TICK_OPERATIONS = 1000
_TICK_ENTRIES = 1000
"""A tick takes nothing more once it has reached one of these."""


class Exchange:
    """One request, from its start to its verdict."""

    payload: Payload | None = None
    verdict: Verdict | None = None
    client = b""
    """The id under which it was sent. Empty until it is."""
    cancelled = False
    entries = 0
    """How many the store may have to move for it, or for its end."""

    def __init__(
        self, request: Request, *, writes: bool = False, is_shielded: bool = False
    ) -> None:
        self.request = request
        self.writes = writes
        self.is_shielded = is_shielded
        """Whether it goes out even if its caller is cancelled."""

    def has_gone(self) -> bool:
        """Whether its caller was cancelled, and is about to withdraw it."""
        return False

    def hear(self, notice: object) -> None:
        """Take a request of the server's, which comes before the verdict."""

    def decide(self, verdict: Verdict) -> None:
        """Take a verdict. The server's may follow one that the client gave for want of it."""
        self.verdict = self.verdict or verdict

    def doubt(self, error: BackendError) -> Verdict:
        """Return the verdict for a failure that leaves the server's unknown."""
        if self.writes and (self.client or "cursor" in self.request):
            error = OutcomeUnknownError(f"{error}; the write may or may not have happened")
        else:
            error = BackendError(str(error))
        return Verdict(Code.ERROR, error)


Item = Exchange | tuple[FollowUp, int, bytes | bool] | tuple[FollowUp, int, bytes | bool, list[int]]
"""A new call; or what to do about an earlier one, then perhaps a failure, and some positions."""


class Batch(NamedTuple):
    """What one tick carries."""

    items: list[Item]
    packed: bytes
    payloads: list[Payload]


class TickMachine:
    def __init__(self, hello: Request, client_prefix: bytes = b"") -> None:
        self.hello, self._client_prefix = hello, client_prefix
        self._ids = itertools.count(1)
        self._open: dict[int, Exchange] = {}
        self._outbox: deque[Item] = deque()
        self._unsent_positions: dict[tuple[FollowUp, int, bytes | bool], list[int]] = {}
        self._become_new_client()

    def _become_new_client(self) -> None:
        self.client = self._client_prefix + os.urandom(8).hex().encode()
        self.seq = 0
        self._large_grants: dict[int, int] = {}
        """By call, the entries of those whose end is in the outbox."""
        self.in_flight: Batch | None = None
        self._tries = 0
        """Of the tick in flight: those that the server may have applied."""

    def has_open_calls(self) -> bool:
        return bool(self._open)

    def awaits_a_grant(self) -> bool:
        return not all(exchange.writes for exchange in self._open.values())

    def has_news(self) -> bool:
        return bool(self._outbox)

    # From the callers

    def start(self, exchange: Exchange) -> None:
        number = exchange.request["id"] = next(self._ids)
        self._open[number] = exchange
        self._outbox.append(exchange)

    def follow_up(
        self,
        what: FollowUp,
        exchange: Exchange,
        failure: bytes | bool = False,
        position: int | None = None,
    ) -> None:
        """With `position`, end only that element of a grant. Those that end alike go together."""
        if exchange.client != self.client:
            return
        ending = what, exchange.request["id"], failure
        if position is None:
            self._outbox.append(ending)
            if exchange.entries > 1:
                self._large_grants[ending[1]] = exchange.entries
        elif positions := self._unsent_positions.get(ending):
            positions.append(position)
        else:
            self._unsent_positions[ending] = positions = [position]
            self._outbox.append((*ending, positions))

    def cancel(self, exchange: Exchange) -> None:
        """Let go of a call, and of whatever it was or will be granted."""
        if exchange.cancelled:
            return
        exchange.cancelled = True
        if exchange.client:
            self.follow_up(FollowUp.CANCEL, exchange)
        else:
            self._recall(exchange)

    def _recall(self, exchange: Exchange) -> None:
        self._open.pop(exchange.request.get("id", 0), None)
        exchange.decide(Verdict(Code.WITHDRAWN))

    # To the server

    def send(self, most_calls: int) -> Batch:
        """Return the tick to send now: the one in flight, or a new one."""
        if self.in_flight is None:
            self.seq += 1
            self.in_flight = self._next_tick(most_calls)
        self._tries += 1
        return self.in_flight

    def _next_tick(self, most_calls: int) -> Batch:
        items: list[Item] = []
        operations: list[Any] = []
        payloads: list[Payload] = []
        weight = entries = 0
        self._unsent_positions.clear()
        if self.seq == 1:  # alone: a repeat of it could find the client dropped, and run again
            operations.append({"op": "hello", "id": 0, **self.hello})
        while self.seq > 1 and self._outbox and most_calls:
            if weight >= _TICK_BYTES or entries >= _TICK_ENTRIES:
                break
            item = self._outbox.popleft()
            weight += _TICK_BYTES // _TICK_OPERATIONS
            if isinstance(item, tuple):
                operations.append(item)
                entries += len(item[3]) if len(item) == 4 else self._large_grants.pop(item[1], 1)
            elif item.verdict is None and (item.is_shielded or not item.has_gone()):
                entries += item.entries
                item.client, most_calls = self.client, most_calls - 1
                operations.append(item.request)
                if item.payload is not None:
                    payloads.append(item.payload)
                    weight += item.payload.weight
            else:
                continue
            items.append(item)
        return Batch(items, msgpack.packb(operations, use_bin_type=False, buf_size=1024), payloads)

    # From the server

    def refused(self) -> None:
        """Hear that the last try was not run. If no other was, take the tick's calls back."""
        self._tries -= 1
        tick = self.in_flight
        if self._tries or tick is None:
            return
        self.in_flight, self.seq = None, self.seq - 1
        self._outbox.extendleft(reversed(tick.items))
        for item in tick.items:
            if isinstance(item, Exchange):
                item.client = b""
                if item.cancelled:
                    self._recall(item)

    def answered(self, results: list[list[Any]]) -> list[Exchange]:
        """Give the calls their verdicts. Return the expiry reports, each as a granted call."""
        self.in_flight, self._tries = None, 0
        reports = []
        for number, name, value in results:
            exchange, code = self._open.get(number), CODES[name]
            if number < 0:
                reports.append(Exchange({"id": number}))
                reports[-1].client, reports[-1].verdict = self.client, Verdict(code, value)
            elif exchange is None:
                continue
            elif code is Code.NOTICE:
                exchange.hear(value)
            elif code is Code.AGAIN and exchange.verdict is None:
                exchange.request["cursor"], exchange.is_shielded = value, True
                self._outbox.append(exchange)
            else:
                del self._open[number]
                exchange.decide(Verdict(code, value))
        return reports

    def granted_early(self, result: list[Any]) -> None:
        """Take a grant ahead of the tick that brings it, which will find the call decided."""
        number, name, value = result
        if number in self._open:
            self._open.pop(number).decide(Verdict(CODES[name], value))

    def was_dropped(self, error: BackendError) -> None:
        """Hear that the server took this client for dead. What was never sent can still go."""
        for number, exchange in list(self._open.items()):
            if exchange.client:
                del self._open[number]
                exchange.decide(exchange.doubt(error))
        self._outbox = deque(item for item in self._outbox if isinstance(item, Exchange))
        self._become_new_client()

    def give_up(self, error: BackendError) -> None:
        """Fail the callers. What they were, or will be, granted is still given back."""
        for exchange in list(self._open.values()):
            if exchange.verdict is None:
                exchange.decide(exchange.doubt(error))
                self.cancel(exchange)
        self._outbox = deque(item for item in self._outbox if isinstance(item, tuple))

    def end(self) -> list[Exchange]:
        """Forget everything, and return the calls that were open."""
        unanswered, self._open = list(self._open.values()), {}
        self._outbox.clear()
        return unanswered

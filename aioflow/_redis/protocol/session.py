"""One client's conversation with one stored object: its lease, its ticks and their verdicts.

Invariants:
- One tick is in flight at a time, and is repeated unchanged until it is answered. The server
  answers a repeat from memory, so every operation is applied exactly once.
- A call that was sent stays in `_calls` until its verdict comes or its client id ends.
"""

import asyncio
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from aioflow._base.errors import BackendError, OutcomeUnknownError
from aioflow._redis.protocol.blobs import Blobs, Payload
from aioflow._redis.protocol.scripts import script
from aioflow._redis.transport.network import Command, Job, Network, Node, Route, error_code

_TICK_BYTES = 1 << 22
_TICK_OPERATIONS = 1000
_LEAST_CALLS, _CALLS_PER_SECOND = 32, 100_000
"""A tick takes about as many calls as fit in the time of an empty round trip. The server then
works on the next tick while the callers of the last one run."""
_GONE, _UNKNOWN_CLIENT = 1, 2
_RESET_NOTICE_SECONDS = 0.2


class Call:
    """One operation, from its caller to its verdict."""

    sent = False
    code: bytes | None = None
    """The verdict: b"ok", or what went wrong. For b"error", `value` is the exception."""
    value: Any = None
    notice: Any = None
    future: asyncio.Future[None] | None = None
    payload: Payload | None = None
    stores: Sequence[Command] = ()
    orphaned: Callable[["Call"], None] | None = None
    """Called if it succeeds after its caller has left."""
    abandoned = False
    client = b""

    def __init__(self, op: dict[str, Any], *, writes: bool, insists: bool = False) -> None:
        self.op = op
        self.writes = writes
        self.insists = insists
        """Whether it goes out even if its caller is cancelled."""

    def wake(self) -> None:
        if self.future is not None and not self.future.done():
            self.future.set_result(None)

    def decide(self, code: bytes, value: Any) -> None:
        if self.code is None:
            self.code, self.value = code, value
            self.wake()


class Session(Job):
    def __init__(
        self,
        network: Network,
        route: Route,
        label: str,
        kind: str,
        prefix: bytes,
        incarnation: bytes,
        hello: dict[str, Any],
    ) -> None:
        super().__init__(route)
        self.network, self.label = network, label
        self.loop = asyncio.get_running_loop()
        self.incarnation = incarnation
        self._kind, self._prefix, self.hello = kind, prefix, hello
        self._base = prefix + incarnation + b":"
        self.blobs = Blobs(network, route, self._base)
        self.on_report: Callable[[Call], None] = self.acknowledge
        self.on_end: Callable[[], None] = lambda: None
        self.subscribed = asyncio.Event()
        self.ended: tuple[bytes, Any] | None = None
        """Once the session is over, the verdict of every call."""
        self._ids = itertools.count(1)
        self._lease_ms = int(network.lease * 1000)
        self._pack = msgpack.Packer(use_bin_type=False, buf_size=1024).pack
        self._calls: dict[int, Call] = {}
        self._outbox: deque[Call | tuple[bytes, int]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = self._idle = 0.0
        self._round_trip = network.lease
        """The shortest time that a tick has taken."""
        self._sent_at = self.loop.time()
        self._tick_made = self._renewed = 0.0
        """When the latest tick, and the last answered one, were made. By the wall clock, which
        runs while the machine is suspended, as the lease does."""
        self._subscription: tuple[Node, bytes] | None = None
        self._busy = self._poked = self._cached = False
        self._previews = self._asked = False
        """Whether recent ticks had a preview, and whether the one in flight asks for it."""
        self._become_new_client()

    def _become_new_client(self) -> None:
        self.client = os.urandom(8).hex().encode()
        self._seq = 0
        self._tick: tuple[list[Command], bytes, bool] | None = None
        self._full = False

    # Callers' side

    def start(self, call: Call) -> None:
        if self.ended is not None:
            call.decide(*self._refusal(call))
            return
        call.op["id"] = next(self._ids)
        self._calls[call.op["id"]] = call
        self._outbox.append(call)
        self.poke()

    def recall(self, call: Call) -> None:
        """Take back a call that was never sent."""
        self._calls.pop(call.op.get("id", 0), None)
        if call.payload is not None and call.payload.chunks > 1:
            self.blobs.abandon(call.payload)
        call.payload, call.stores, call.op = None, (), {}

    def follow_up(self, what: bytes, call: Call) -> None:
        """Send b"ack", b"cancel" or b"expire" about an earlier call."""
        if call.client == self.client and self.ended is None:
            self._outbox.append((what, call.op["id"]))
            self.poke()

    def acknowledge(self, call: Call) -> None:
        self.follow_up(b"ack", call)

    def abandon(self, call: Call) -> None:
        """Let go of a call, and of whatever it was or will be granted."""
        if call.sent:
            call.abandoned = True
            self.follow_up(b"cancel", call)
            if call.code == b"ok" and call.orphaned is not None:
                call.orphaned(call)
        else:
            self.recall(call)

    def require_held(self, call: Call) -> None:
        """Refuse a grant that the server has taken back."""
        if self.ended is not None and self.ended[0] == b"error":
            raise BackendError(str(self.ended[1]))
        if call.client != self.client:
            raise self._lease_error()

    def leave(self) -> Call:
        """Withdraw everything, and send what is owed. Later calls fail."""
        call = Call({"op": "leave"}, writes=False, insists=True)
        self.start(call)
        self.ended = self.ended or (b"error", self.network.disconnected())
        return call

    def poke(self) -> None:
        self._poked = True
        if not self._busy and (self.ended is None or self._calls):
            self._busy, self._idle = True, self.loop.time() - self._sent_at
            self.submit()

    # The network's side

    def commands(self) -> Sequence[Command]:
        now = self.loop.time()
        if self._tick is None:
            self._tick = self._next_tick()
            if not self.failures:  # any delay since the poke was this loop's, not the server's
                self._idle = now - self._sent_at
        self._sent_at = now
        stores, operations, writes = self._tick
        idle_ms = int(self._idle * 1000)
        head = self.incarnation, self.client, self._seq, self._lease_ms, self._full, idle_ms
        code = script(self._kind, self._full or not writes)
        tick = code.command(self._prefix, self._pack(head) + operations, cached=self._cached)
        self._asked = self._previews and not all(call.writes for call in self._calls.values())
        if self._asked:
            return [*stores, tick, (b"GETDEL", b"%spreview:%s" % (self._base, self.client))]
        return [*stores, tick]

    def _next_tick(self) -> tuple[list[Command], bytes, bool]:
        self._seq += 1
        self._poked, self._tick_made = False, time.time()
        stores: list[Command] = []
        operations: list[Any] = []
        weight, writes = 0, False
        calls = max(_LEAST_CALLS, int(self._round_trip * _CALLS_PER_SECOND))
        if self._seq == 1:  # alone: a repeat of it could find the client reaped, and run again
            operations.append({"op": "hello", "id": 0, **self.hello})
        while self._seq > 1 and self._outbox and calls and weight < _TICK_BYTES:
            item = self._outbox.popleft()
            weight += _TICK_BYTES // _TICK_OPERATIONS
            if isinstance(item, tuple):
                operations.append(item)
            elif item.op and item.code is None:
                if not item.insists and item.future is not None and item.future.cancelled():
                    continue  # its caller is about to recall it
                item.sent, item.client, calls = True, self.client, calls - 1
                operations.append(item.op)
                if item.payload is not None:
                    stores += item.stores
                    weight, writes = weight + item.payload.weight, True
        return stores, msgpack.packb(operations, use_bin_type=False, buf_size=1024), writes

    def finish(self, replies: list[Any]) -> None:
        preview = replies.pop() if self._asked else None
        reply = replies[-1]
        code = error_code(reply)
        if (code == "NOSCRIPT" and self._cached) or (code == "OOM" and not self._full):
            # When the server is full, a script that may run refuses the writes and does the rest.
            self._cached, self._full = False, self._full or code == "OOM"
            self.submit()
            return
        self._tick, self._busy, self._full, self._cached = None, False, False, True
        if code is not None:
            self.end(b"error", self.route.node.refused(reply))
        elif reply == _GONE:
            self._busy = True  # if it was reset, the notice is on its way over another connection
            lost = BackendError(f"{self.label} is gone: it was reset, or the server lost its data")
            self.loop.call_later(_RESET_NOTICE_SECONDS, self.end, b"error", lost)
        elif reply == _UNKNOWN_CLIENT and self._lease_may_have_expired():
            self._fail_calls(b"error", self._lease_error(), sent_only=True)
            self._outbox = deque(item for item in self._outbox if isinstance(item, Call))
            self._become_new_client()
            self.poke()
        elif isinstance(reply, int):
            self.end(b"error", BackendError(f"{self.label}: the server has lost recent data"))
        else:
            self._renewed = self._tick_made
            self._round_trip = min(self._round_trip, self.loop.time() - self._sent_at)
            results, due_ms, blob = msgpack.unpackb(reply, raw=True)
            self._previews = bool(blob) or (self._previews and self._seq % 64 > 0)
            self.blobs.preview = (blob, preview) if blob and isinstance(preview, bytes) else None
            self._take(results, due_ms)

    def _take(self, results: list[list[Any]], due_ms: int) -> None:
        for number, code, value in results:
            call = self._calls.get(number)
            if number < 0:
                call = Call({"id": number}, writes=False)
                call.sent, call.client, call.value = True, self.client, value
                self.on_report(call)
            elif call is not None and code == b"notice":
                call.notice = value
                call.wake()
            elif call is not None:
                del self._calls[number]
                call.decide(code, value)
                if call.abandoned and code == b"ok" and call.orphaned is not None:
                    call.value = value
                    call.orphaned(call)
        if self.ended is not None and not self._calls:
            self.end(*self.ended)
            return
        self._subscribe()
        self._tick_within(min(due_ms / 1000, self.network.lease / 3))
        if self._outbox or self._poked:
            self.poke()

    def give_up(self, error: BackendError) -> bool:
        """Fail the callers, but keep trying: what they were given must still be acknowledged."""
        for call in list(self._calls.values()):
            if call.code is None:
                call.decide(b"error", self._doubt(call, error))
                self.abandon(call)
        return self.ended is not None

    def abort(self, error: BackendError) -> None:
        self.end(b"error", error)

    def _tick_within(self, seconds: float) -> None:
        due = self.loop.time() + max(0.001, seconds)
        if self._timer is None or due < self._timer_due - 0.001:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_due = self.loop.call_at(due, self._ring), due

    def _ring(self) -> None:
        self._timer = None
        self.poke()

    def _subscribe(self) -> None:
        wanted = self.route.node, b"%swake:%s" % (self._base, self.client)
        if self._subscription != wanted:
            self._unsubscribe()
            self._subscription = wanted
            wanted[0].subscriber.subscribe(wanted[1], self._hear)

    def _unsubscribe(self) -> None:
        if self._subscription is not None:
            self._subscription[0].subscriber.unsubscribe(self._subscription[1])
            self._subscription = None

    def _hear(self, message: bytes | None) -> None:
        if message is None:
            self._subscription = None
        else:
            self.subscribed.set()
        if message != b"reset":
            self.poke()
        elif self.ended is None:
            # A tick in flight may yet bring verdicts. It, or the next, finds the object gone.
            self.ended = b"reset", None
            self._poked = True
            if not self._busy or self._tick is None:
                self.end(*self.ended)

    def end(self, code: bytes, value: Any) -> None:
        self.ended = self.ended or (code, value)
        self._fail_calls(*self.ended)
        self._outbox.clear()
        self._unsubscribe()
        if self._timer is not None:
            self._timer.cancel()
        self.on_end()

    def _refusal(self, call: Call) -> tuple[bytes, Any]:
        assert self.ended is not None
        code, error = self.ended
        return code, error and self._doubt(call, error)

    def _fail_calls(self, code: bytes, error: Any, sent_only: bool = False) -> None:
        for number, call in list(self._calls.items()):
            if call.sent or not sent_only:
                del self._calls[number]
                call.decide(code, error and self._doubt(call, error))

    def _doubt(self, call: Call, error: BackendError) -> BackendError:
        if call.writes and call.sent:
            return OutcomeUnknownError(f"{error}; the write may or may not have happened")
        return BackendError(str(error))

    def _lease_may_have_expired(self) -> bool:
        return time.time() - self._renewed > 0.9 * self.network.lease  # the clocks may drift

    def _lease_error(self) -> BackendError:
        return BackendError(
            f"{self.label}: this client's lease expired, and what it held went back; keep the "
            "event loop running, or raise connect(lease_ms=)"
        )

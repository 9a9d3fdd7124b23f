"""`max_stall_ms`: a thread that tells the server that a client lives, while its loop is blocked."""

import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any

from aioflow._stored.client.scripts import script
from aioflow._stored.client.session import Session
from aioflow._stored.redis.connections import BROKEN, Address, Endpoint
from aioflow._stored.redis.network import Network
from aioflow._stored.redis.replies import Action, Refusal

_LOOKS_PER_GRACE = 8


class Keepalive:
    """It only renews. Calls, verdicts and acknowledgements all wait for the loop."""

    def __init__(
        self, network: Network, max_stall: float, sessions: Callable[[], list[Session]]
    ) -> None:
        self._network, self._sessions = network, sessions
        self._interval = network.grace / _LOOKS_PER_GRACE
        self._max_stall = max(max_stall, network.grace)
        self._connections: dict[Address, Any] = {}
        self._moved: dict[bytes, Address] = {}
        self._stopping = threading.Event()
        self._note_that_the_loop_runs()
        threading.Thread(target=self._run, name="aioflow keepalive", daemon=True).start()

    def stop(self) -> None:
        self._timer.cancel()
        if not self._network.forked:  # there the thread is gone, and may have held the lock
            self._stopping.set()

    def _note_that_the_loop_runs(self) -> None:
        self._last_turn = time.monotonic()
        again = self._note_that_the_loop_runs
        self._timer = self._network.loop.call_later(self._interval, again, context=Context())

    def _run(self) -> None:
        grace = self._network.grace
        while not self._stopping.wait(self._interval) and not self._network.loop.is_closed():
            # The margin covers the age of `_last_turn`, and the first tick after the stall.
            left = self._last_turn + self._max_stall + 3 * self._interval - time.monotonic()
            overdue = [each for each in self._sessions() if each.pacing.silent_for() > 0.4 * grace]
            if left > 0:
                self._renew(overdue, int(1000 * min(left, grace)))
        for connection in self._connections.values():
            connection.disconnect()

    def _renew(self, sessions: list[Session], milliseconds: int) -> None:
        by_node: dict[Address, list[Session]] = {}
        for session in sessions:
            address = self._moved.get(session.keys.prefix, session.route.node.endpoint.address)
            by_node.setdefault(address, []).append(session)
        self._moved = {s.keys.prefix: address for address, group in by_node.items() for s in group}
        for address, group in by_node.items():
            try:
                self._renew_on(self._connection(address), group, milliseconds)
            except BROKEN:  # the next look tries again
                self._connection(address).disconnect()

    def _renew_on(self, connection: Any, sessions: list[Session], milliseconds: int) -> None:
        commands = [
            script("renew").command(
                s.keys.prefix, s.keys.incarnation, s.machine.client, milliseconds
            )
            for s in sessions
        ]
        connection.send_packed_command(connection.pack_commands(commands))
        for session in sessions:
            try:
                connection.read_response()
            except Refusal as refusal:
                if refusal.action is Action.RECONNECT:
                    raise
                if refusal.action is Action.FOLLOW:
                    host, port = refusal.new_address()
                    self._moved[session.keys.prefix] = host or connection.host, port

    def _connection(self, address: Address) -> Any:
        if address not in self._connections:
            seed = self._network.seed.endpoint
            endpoint = seed if address == seed.address else Endpoint(seed.url, address)
            self._connections[address] = endpoint.blocking_connection(self._network.grace / 3)
        return self._connections[address]

"""A server, or the nodes of a cluster, as a `Store`."""

import math
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._stored import keys
from aioflow._stored.home import Home
from aioflow._stored.redis.connections import BROKEN, Address, Endpoint
from aioflow._stored.redis.jobs import Route
from aioflow._stored.redis.network import Network
from aioflow._stored.redis.replies import Action, Refusal
from aioflow._stored.redis.ticker import RedisTicker, run_script, store_chunks
from aioflow._stored.store import FIRST_PAGE, Chunk, Connection, Runs, Store, TickSource

_PAGE = 1000


class RedisConnection(Route, Connection):
    client_prefix = b""
    path: str | None = None

    @property
    def name(self) -> str:
        return self.node.name

    async def _ask(self, *command: object) -> Any:
        [reply] = await self.request(command)
        return reply

    async def info(self) -> dict[str, str]:
        """Refuse a server that could lose data, and return its INFO."""
        lines = (await self._ask(b"INFO")).decode(errors="replace").splitlines()
        info = dict(line.split(":", 1) for line in lines if ":" in line)
        version, policy = info.get("redis_version", "7"), info.get("maxmemory_policy", "noeviction")
        if int(version.split(".")[0]) < 7:
            raise BackendError(f"{self.name} is version {version}; aioflow needs 7 or later")
        # A volatile policy evicts only keys that expire: uploads that no write has adopted yet.
        if policy != "noeviction" and not policy.startswith("volatile-"):
            raise BackendError(
                f"{self.name} has maxmemory-policy {policy}, which loses data; "
                "set noeviction or a volatile-* policy"
            )
        return info

    async def check(self) -> bool:
        uptime = (await self.info()).get("uptime_in_seconds")
        return uptime is not None and int(uptime) <= self.network.home.grace

    async def run(self, script: str, prefix: bytes, *args: object) -> Any:
        return await self._ask(*run_script(script, prefix, *args))

    def ticker(self, source: TickSource) -> RedisTicker:
        return RedisTicker(self, source)

    def silence(self) -> str:
        return "the server is silent"

    def full(self) -> BackendError:
        return self.node.full()

    async def scan(self, pattern: bytes) -> AsyncIterator[dict[keys.Owner, list[bytes]]]:
        """Yield some of this node's keys at a time, by their prefix and incarnation."""
        cursor = None
        while cursor != b"0":
            cursor, found = await self._ask(
                b"SCAN", cursor or 0, b"MATCH", pattern, b"COUNT", _PAGE
            )
            groups: dict[keys.Owner, list[bytes]] = {}
            for key in found:
                if owner := keys.parse(key):
                    groups.setdefault(owner, []).append(key)
            yield groups

    async def sweep(self, prefix: bytes) -> None:
        async for groups in self.scan(prefix + b"*"):
            for (owner, incarnation), group in groups.items():
                route = Route(self.network, self.node)
                [current] = await route.request((b"HGET", owner + b"meta", b"incarnation"))
                if incarnation not in (None, current):  # the name may have been opened afresh
                    await route.request((b"UNLINK", *group))

    async def put_chunks(self, chunks: Sequence[Chunk]) -> None:
        await self.request(*store_chunks(chunks))

    def drop_chunks(self, keys: Sequence[bytes]) -> None:
        self.send((b"UNLINK", *keys))

    async def read_chunks(self, spans: Sequence[tuple[bytes, int, int]]) -> list[bytes]:
        return await self.request(
            *[(b"GETRANGE", key, start, stop - 1) for key, start, stop in spans]
        )

    async def chunk_lengths(self, keys: Sequence[bytes]) -> list[int]:
        return await self.request(*[(b"STRLEN", key) for key in keys])

    async def fields(self, key: bytes, names: Sequence[bytes]) -> list[bytes | None]:
        return list(await self._ask(b"HMGET", key, *names))

    async def hash_items(self, key: bytes) -> AsyncIterator[tuple[bytes, bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, page = await self._ask(b"HSCAN", key, cursor or 0, b"COUNT", _PAGE)
            for item in zip(page[::2], page[1::2], strict=True):
                yield item

    async def list_items(self, key: bytes) -> AsyncIterator[bytes]:
        for start in range(0, await self._ask(b"LLEN", key), _PAGE):
            for item in await self._ask(b"LRANGE", key, start, start + _PAGE - 1):
                yield item

    async def sorted_items(
        self, key: bytes, above: float = -math.inf, up_to: float = math.inf
    ) -> AsyncIterator[tuple[bytes, float]]:
        start = await self.count_sorted(key, above) if above > -math.inf else 0
        stop, size = await self.count_sorted(key, up_to), FIRST_PAGE
        while start < stop:
            page = await self._ask(
                b"ZRANGE", key, start, min(start + size, stop) - 1, b"WITHSCORES"
            )
            for member, score in zip(page[::2], page[1::2], strict=True):
                yield member, float(score)
            start, size = start + size, _PAGE

    async def count_sorted(self, key: bytes, up_to: float = math.inf) -> int:
        return int(await self._ask(b"ZCOUNT", key, b"-inf", up_to))

    async def time(self) -> float:
        seconds, microseconds = map(int, await self._ask(b"TIME"))
        return seconds * 1000 + microseconds / 1000


class RedisStore(Store):
    def __init__(self, url: str, wait: float, home: Home) -> None:
        self._network = Network(url, wait, home)
        self._blocking_connections: dict[Address, Any] = {}
        self._moved: dict[bytes, Address] = {}
        """By prefix, the nodes that `run_blocking` last used or was sent to."""

    async def start(self) -> None:
        await self._nodes()
        self._network.first_answer_by = None

    async def close(self) -> None:
        """Its connections have ended with the home's tasks."""

    def connect(self) -> RedisConnection:
        return RedisConnection(self._network)

    async def _nodes(self) -> list[RedisConnection]:
        network, seed = self._network, self.connect()
        if (await seed.info()).get("cluster_enabled") != "1":
            return [seed]
        [slots] = await seed.request((b"CLUSTER", b"SLOTS"))
        network.cluster = sorted({((each[2][0] or b"").decode(), each[2][1]) for each in slots})
        return [RedisConnection(network, network.node(address)) for address in network.cluster]

    async def objects(
        self, container: str, fields: Sequence[bytes]
    ) -> AsyncIterator[tuple[bytes, list[bytes | None]]]:
        for node in await self._nodes():
            async for groups in node.scan(keys.container_prefix(container) + b"*}:meta"):
                if prefixes := [prefix for prefix, incarnation in groups if incarnation is None]:
                    reads = [(b"HMGET", prefix + b"meta", *fields) for prefix in prefixes]
                    replies = await Route(self._network, node.node).request(*reads)
                    for found in zip(prefixes, replies, strict=True):
                        yield found

    async def sweep(self, container: str) -> None:
        for node in await self._nodes():
            await node.sweep(keys.container_prefix(container))

    # From another thread

    def run_blocking(self, script: str, runs: Runs) -> None:
        by_node: dict[Address, dict[bytes, Sequence[object]]] = {}
        for connection, prefix, args in runs:
            assert isinstance(connection, RedisConnection)
            address = self._moved.get(prefix, connection.node.endpoint.address)
            by_node.setdefault(address, {})[prefix] = args
        self._moved = {prefix: address for address, group in by_node.items() for prefix in group}
        for address, group in by_node.items():
            try:
                self._run_on(self._blocking_connection(address), script, group)
            except BROKEN:  # the next call tries again
                self._blocking_connection(address).disconnect()

    def _run_on(self, connection: Any, script: str, runs: dict[bytes, Sequence[object]]) -> None:
        commands = [run_script(script, prefix, *args) for prefix, args in runs.items()]
        connection.send_packed_command(connection.pack_commands(commands))
        for prefix in runs:
            try:
                connection.read_response()
            except Refusal as refusal:
                if refusal.action is Action.RECONNECT:
                    raise
                if refusal.action is Action.FOLLOW:
                    host, port = refusal.new_address()
                    self._moved[prefix] = host or connection.host, port

    def _blocking_connection(self, address: Address) -> Any:
        if address not in self._blocking_connections:
            seed, timeout = self._network.seed.endpoint, self._network.home.grace / 3
            endpoint = seed if address == seed.address else Endpoint(seed.url, address)
            self._blocking_connections[address] = endpoint.blocking_connection(timeout)
        return self._blocking_connections[address]

    def close_blocking(self) -> None:
        for connection in self._blocking_connections.values():
            connection.disconnect()

"""A connection to Redis: checking the server, opening objects, and resetting a container."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
import msgpack

from aioflow._base import arguments
from aioflow._base.errors import BackendError
from aioflow._contract.staging_map import MapParts, Sizeof
from aioflow._local.broadcast.rules import group_name
from aioflow._local.expiry import OnExpire
from aioflow._local.primitive import label_of
from aioflow._local.registry import require_same
from aioflow._redis.objects.barrier import RedisBarrier
from aioflow._redis.objects.broadcast import RedisBroadcastGroup
from aioflow._redis.objects.queue import RedisQueue
from aioflow._redis.objects.remote import Remote
from aioflow._redis.objects.staging_map import RedisStagingMap
from aioflow._redis.protocol.scripts import script
from aioflow._redis.protocol.session import Session
from aioflow._redis.transport.network import Network, Node, Route

FORMAT = 1
_COUNTERS = (
    *("order", "last_tick", "size", "held", "readers", "writers", "pending", "index"),
    *("total_in", "total_out", "incomplete", "expired", "nbytes"),
)
R = TypeVar("R", bound=Remote)


def _escaped(text: str) -> bytes:
    """Return ASCII without braces, slashes, colons or anything special in a SCAN pattern."""
    return quote(text, safe="", errors="surrogatepass").encode()


def _label(kind: str, shared_name: str, name: str | None) -> str:
    arguments.text("shared_name", shared_name)
    return label_of(kind, shared_name if name is None else arguments.text("name", name))


class RedisBackend:
    def __init__(self, network: Network, container: str) -> None:
        self._network = network
        self._prefix = b"aioflow:{%s/" % _escaped(container)
        self._objects: dict[str, Remote] = {}

    async def fifo_queue(
        self,
        shared_name: str,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        name: str | None = None,
    ) -> RedisQueue:
        label = _label("FIFOQueue", shared_name, name)
        return await self._open(
            "FIFOQueue", RedisQueue(label, shared_name, capacity, dtypes, shapes)
        )

    async def barrier(
        self,
        shared_name: str,
        dtypes: Any,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        ttl_ms: float | None = None,
        on_expire: OnExpire | None = None,
        name: str | None = None,
    ) -> RedisBarrier:
        label = _label("Barrier", shared_name, name)
        new = RedisBarrier(label, shared_name, dtypes, shapes, capacity, ttl_ms, on_expire)
        return await self._open("Barrier", new)

    async def staging_map(
        self,
        shared_name: str,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        memory_limit: int | None = None,
        ordered: bool = False,
        sizeof: Sizeof | None = None,
        ttl_ms: float | None = None,
        on_expire: OnExpire | None = None,
        name: str | None = None,
    ) -> RedisStagingMap:
        parts = MapParts(_label("StagingMap", shared_name, name), dtypes, shapes, sizeof)
        new = RedisStagingMap(
            shared_name, parts, capacity, memory_limit, ordered, ttl_ms, on_expire
        )
        opened = await self._open("StagingMap", new)
        opened._parts.sizeof = opened._parts.sizeof or sizeof
        return opened

    async def broadcast_group(
        self, group_size: int, group_key: int | str, *, name: str | None = None
    ) -> RedisBroadcastGroup:
        shared_name = arguments.text("group_key", group_name(group_key, None))
        label = _label("BroadcastGroup", shared_name, name)
        return await self._open(
            "BroadcastGroup", RedisBroadcastGroup(label, shared_name, group_size)
        )

    async def _open(self, kind: str, new: R) -> R:
        network, label = self._network, new._label
        route, prefix = Route(network.seed), b"%s%s}:" % (self._prefix, _escaped(new._shared_name))
        settings = {"kind": kind, **new._settings}
        state = dict.fromkeys(_COUNTERS, 0) | dict.fromkeys(
            ("closed", "cancelled", "reason"), False
        )
        state |= {name: min(value, 1 << 50) for name, value in new._limits.items() if value}
        first = FORMAT, json.dumps(settings), os.urandom(8).hex(), msgpack.packb(state)
        [stored] = await network.request(route, script("open").command(prefix, *first))
        try:
            version, existing = int(stored[0]), None
            existing = dict(json.loads(stored[1])) if version == FORMAT and stored[2] else None
        except (TypeError, ValueError):
            raise BackendError(f"{label}: what is stored under its name is corrupt") from None
        if existing is None:
            raise BackendError(
                f"{label} is stored in format version {version}, and this release of aioflow "
                f"reads version {FORMAT}: upgrade it"
            )
        require_same(f"shared_name {new._shared_name!r}", existing, settings)
        uptime = int((await self._check_server(route.node))["uptime_in_seconds"])
        opened: Any = self._objects.get(new._shared_name)
        if opened is None or opened._session.ended or opened._session.incarnation != stored[2]:
            hello = {"restarted": uptime <= network.lease, "listens": new._on_expire is not None}
            new._attach(Session(network, route, label, kind, prefix, stored[2], hello))
            opened = self._objects[new._shared_name] = new
        elif opened._on_expire is None and new._on_expire is not None:
            opened._on_expire, opened._session.hello["listens"] = new._on_expire, True
            await opened._change({"op": "hello", "listens": True})
        await opened.statistics()
        try:
            async with asyncio.timeout(max(1, network.lease)):
                await opened._session.subscribed.wait()
        except TimeoutError:
            trouble = route.node.subscriber.trouble or "no answer"
            raise BackendError(f"{route.node.name} allows no subscription: {trouble}") from None
        result: R = opened
        return result

    async def _check_server(self, node: Node) -> dict[str, str]:
        [text] = await self._network.request(Route(node), (b"INFO",))
        info = dict(line.split(":", 1) for line in text.decode().splitlines() if ":" in line)
        version, policy = info.get("redis_version", "7"), info.get("maxmemory_policy", "noeviction")
        if int(version.split(".")[0]) < 7:
            raise BackendError(f"{node.name} is version {version}; aioflow needs 7 or later")
        if policy != "noeviction":
            raise BackendError(
                f"{node.name} has maxmemory-policy {policy}, which loses data; set noeviction"
            )
        return info

    async def _find_nodes(self) -> list[Node]:
        network = self._network
        if (await self._check_server(network.seed)).get("cluster_enabled") != "1":
            return [network.seed]
        [slots] = await network.request(Route(network.seed), (b"CLUSTER", b"SLOTS"))
        network.cluster = sorted({((each[2][0] or b"").decode(), each[2][1]) for each in slots})
        return [network.node(address) for address in network.cluster]

    async def _scan(self, route: Route, pattern: bytes) -> AsyncIterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            scan = b"SCAN", cursor or 0, b"MATCH", pattern, b"COUNT", 1000
            [(cursor, keys)] = await self._network.request(route, scan)
            yield keys

    async def reset(self) -> None:
        """Cancel, close and delete every object in the container, for every client."""
        network = self._network
        for node in await self._find_nodes():
            async for keys in self._scan(Route(node), self._prefix + b"*}:meta"):
                for key in keys:
                    await network.request(Route(node), script("reset").command(key[:-4]))
            async for keys in self._scan(Route(node), self._prefix + b"*}:*:*"):
                groups: dict[tuple[bytes, bytes], list[bytes]] = {}
                for key in keys:
                    _, tag, incarnation, _ = key.split(b":", 3)
                    groups.setdefault((tag, incarnation), []).append(key)
                for (tag, incarnation), group in groups.items():
                    route, meta = Route(node), b"aioflow:%s:meta" % tag
                    # The name may have been opened afresh meanwhile.
                    if await network.request(route, (b"HGET", meta, b"incarnation")) != [
                        incarnation
                    ]:
                        await network.request(route, (b"UNLINK", *group))
        for each in list(self._objects.values()):
            with suppress(BackendError):
                await each.statistics()  # by the answer, its waiters have heard

    async def _disconnect(self) -> None:
        """Hand back what is held and send what is owed, for at most a lease."""
        objects = list(self._objects.values())
        reachable = [each for each in objects if each._session.failures < 8]
        with anyio.move_on_after(self._network.lease):
            for each in reachable:
                with suppress(BackendError):
                    await each.statistics()  # brings the verdicts that start chores
                while each._chores:
                    await asyncio.wait(each._chores)
            for call in [each._session.leave() for each in reachable]:
                while call.code is None:
                    call.future = asyncio.Future()
                    await call.future


@asynccontextmanager
async def connect(url: str, container: str, lease: float) -> AsyncIterator[RedisBackend]:
    network = Network(url, lease)
    backend = RedisBackend(network, container)
    try:
        await backend._find_nodes()
        network.reached = True
        yield backend
    finally:
        with anyio.CancelScope(shield=True):
            try:
                await backend._disconnect()
            finally:
                for each in backend._objects.values():
                    each._session.end(b"error", network.disconnected())
                await network.close()

"""The back end that `connect` gives for a URL, and the block that it lives in."""

import asyncio
import builtins
import json
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar

import anyio
import msgpack

from aioflow._base import arguments
from aioflow._base.errors import BackendError, FlowError, InvalidArgumentError
from aioflow._base.names import Names
from aioflow._elements.schema import Schema
from aioflow._elements.user_types import UserTypes
from aioflow._objects.barrier import barrier_schema
from aioflow._objects.broadcast import group_name
from aioflow._objects.catalog import ObjectInfo, new_capacity, to_match
from aioflow._objects.expiry import KeySettings, OnExpire
from aioflow._objects.queue import Overflow, check_overflow, retry_settings
from aioflow._objects.staging_map import MapParts, Sizeof, map_limits
from aioflow._stored.catalog import Catalog, kind_of, parse_meta
from aioflow._stored.client.keepalive import Keepalive
from aioflow._stored.client.keys import ObjectKeys, prefix_of
from aioflow._stored.client.messages import Request
from aioflow._stored.client.scripts import script
from aioflow._stored.objects.barrier import BarrierKind, RedisBarrier
from aioflow._stored.objects.broadcast import GroupKind, RedisBroadcastGroup
from aioflow._stored.objects.kind import Kind
from aioflow._stored.objects.queue import QueueKind, RedisQueue
from aioflow._stored.objects.staging_map import MapKind, RedisStagingMap
from aioflow._stored.objects.stored import Stored
from aioflow._stored.redis.jobs import Route
from aioflow._stored.redis.network import Network
from aioflow._stored.redis.server import check_server, delete_container, delete_object, find_nodes

_COUNTERS = (
    *("order", "last_tick", "size", "held", "readers", "writers", "pending", "index"),
    *("total_in", "total_out", "incomplete", "expired", "nbytes"),
)
_TRIES_OF_AN_OUTAGE = 8
_HANDLES: dict[type, Any] = {
    QueueKind: RedisQueue,
    BarrierKind: RedisBarrier,
    MapKind: RedisStagingMap,
    GroupKind: RedisBroadcastGroup,
}
H = TypeVar("H")


class RedisBackend:
    def __init__(
        self, network: Network, container: str, objects: set[Stored], types: UserTypes
    ) -> None:
        self._network, self._container, self._types = network, container, types
        self._catalog = Catalog(network, container)
        self._objects = objects
        self._by_name: dict[bytes, Stored] = {}

    async def fifo_queue(
        self,
        shared_name: str,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        overflow: Overflow = "wait",
        max_attempts: int | None = None,
        retry_after_ms: float = 0,
        thread_safe: bool = False,
        name: str | None = None,
    ) -> RedisQueue:
        names = self._names("FIFOQueue", shared_name, name, thread_safe)
        if check_overflow(overflow) != "wait":
            raise InvalidArgumentError(f"{names.label}: overflow={overflow!r} is in-process only")
        schema, retries = (
            Schema(names.label, dtypes, shapes),
            retry_settings(max_attempts, retry_after_ms),
        )
        return await self._open(
            QueueKind(names, capacity, schema, retries, self._types), RedisQueue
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
        remember_ms: float | None = None,
        thread_safe: bool = False,
        name: str | None = None,
    ) -> RedisBarrier:
        names = self._names("Barrier", shared_name, name, thread_safe)
        schema = barrier_schema(names.label, dtypes, shapes)
        limits = {"capacity": arguments.limit("capacity", capacity)}
        keys = KeySettings(ttl_ms, on_expire, remember_ms)
        return await self._open(BarrierKind(names, schema, limits, keys, self._types), RedisBarrier)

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
        remember_ms: float | None = None,
        thread_safe: bool = False,
        name: str | None = None,
    ) -> RedisStagingMap:
        names = self._names("StagingMap", shared_name, name, thread_safe)
        parts = MapParts(names.label, dtypes, shapes, sizeof)
        limits = map_limits(capacity, memory_limit, ordered)
        keys = KeySettings(ttl_ms, on_expire, remember_ms)
        return await self._open(MapKind(names, parts, limits, keys, self._types), RedisStagingMap)

    async def broadcast_group(
        self,
        group_size: int,
        group_key: int | str,
        *,
        thread_safe: bool = False,
        name: str | None = None,
    ) -> RedisBroadcastGroup:
        shared_name = arguments.text("group_key", group_name(group_key, None))
        names = self._names("BroadcastGroup", shared_name, name, thread_safe)
        kind = GroupKind(names, group_size, self._types, keep_seconds=self._network.grace)
        return await self._open(kind, RedisBroadcastGroup)

    async def list(self) -> "builtins.list[ObjectInfo]":
        return [record.info() for record in await self._catalog.records()]

    async def open(self, shared_name: str) -> Any:
        record = await self._catalog.find(shared_name)
        kind = kind_of(record, self._container, self._types, self._network.grace)
        return await self._attach(kind, Route(self._network), record.keys, _HANDLES[type(kind)])

    async def resize(self, shared_name: str, capacity: int | None) -> None:
        handle = await self.open(shared_name)
        stored: Stored = handle.__port__()
        capacity = new_capacity(stored.label, stored.settings, capacity)
        await stored.change({"op": "resize", "capacity": min(capacity or 0, 1 << 50) or False})

    async def delete(self, shared_name: str) -> None:
        prefix = (await self._catalog.find(shared_name)).keys.prefix
        await delete_object(self._network, prefix)
        if (stored := self._by_name.get(prefix)) is not None:
            with suppress(FlowError):
                await stored.statistics()  # by the answer, its waiters have heard

    async def reset(self) -> None:
        """Cancel, close and delete every object in the container, for every client."""
        self._network.require_home("this back end")
        await delete_container(self._network, self._container)
        for each in list(self._objects):
            with suppress(FlowError):
                await each.statistics()  # by the answer, its waiters have heard

    def _names(self, kind: str, shared_name: str, name: str | None, thread_safe: bool) -> Names:
        if thread_safe:
            raise InvalidArgumentError(
                "on Redis, threads share a plain `with connect(url)`, in place of thread_safe=True"
            )
        self._network.require_home("this back end")
        return Names(kind, name, arguments.text("shared_name", shared_name), self._container)

    async def _open(self, kind: Kind, make_handle: Callable[[Stored, Any], H]) -> H:
        route = Route(self._network)
        return await self._attach(kind, route, await _create_or_find(route, kind), make_handle)

    async def _attach(
        self, kind: Kind, route: Route, keys: ObjectKeys, make_handle: Callable[[Stored, Any], H]
    ) -> H:
        uptime = (await check_server(route)).get("uptime_in_seconds")
        stored = self._by_name.get(keys.prefix)
        if stored is None or stored.session.ended or stored.session.keys != keys:
            restarted = uptime is not None and int(uptime) <= self._network.grace
            stored = self._start(kind, route, keys, {"restarted": restarted})
        handle: H = stored.handle() or make_handle(stored, stored.kind)
        stored.adopt(handle)
        stored.kind.adopt_callbacks(kind)
        hello = stored.session.machine.hello
        if stored.kind.on_expire is not None and not hello.get("listens"):
            hello["listens"] = True
            await stored.change({"op": "hello", "listens": True})
        await stored.statistics()
        await _await_subscription(stored)
        return handle

    def _start(self, kind: Kind, route: Route, keys: ObjectKeys, hello: Request) -> Stored:
        stored = self._by_name[keys.prefix] = Stored(kind, route, keys, hello, self._objects)

        def forget() -> None:
            if self._by_name.get(keys.prefix) is stored:
                del self._by_name[keys.prefix]

        stored.on_end = forget
        return stored


async def _create_or_find(route: Route, kind: Kind) -> ObjectKeys:
    names = kind.names
    prefix = prefix_of(names.container, names.shared_name or "")
    state = dict.fromkeys(_COUNTERS, 0) | dict.fromkeys(("closed", "cancelled", "reason"), False)
    for name, value in kind.limits.items():
        if value is not None:
            state[name] = value if isinstance(value, bool) else min(value, 1 << 50)
    first = kind.format(), json.dumps(kind.settings), os.urandom(8).hex(), msgpack.packb(state)
    [fields] = await route.request(script("open").command(prefix, *first))
    record = parse_meta(kind.label, prefix, fields)
    names.require_same(to_match(record.settings, record.capacity, kind.settings), kind.settings)
    return record.keys


async def _await_subscription(stored: Stored) -> None:
    session = stored.session
    try:
        async with asyncio.timeout(max(1, session.network.grace)):
            await session.subscribed.wait()
    except TimeoutError:
        node = session.route.node
        trouble = node.subscriber.trouble or "no answer"
        raise BackendError(f"{node.name} allows no subscription: {trouble}") from None


class Client(AbstractAsyncContextManager[RedisBackend]):
    """The block of `connect`. Times are in seconds."""

    def __init__(
        self,
        url: str,
        container: str,
        grace: float,
        max_stall: float | None,
        wait: float,
        types: UserTypes,
    ) -> None:
        self._url, self._container, self._types = url, container, types
        self._grace, self._max_stall, self._wait = grace, max_stall, wait
        self._objects: set[Stored] = set()
        self._network: Network | None = None
        self._keepalive: Keepalive | None = None

    async def __aenter__(self) -> RedisBackend:
        if self._network is not None:
            raise RuntimeError("a connect() is for one block: call it again")
        network = self._network = Network(self._url, self._grace, self._wait)
        try:
            await find_nodes(network)
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        network.first_answer_by = None
        if self._max_stall is not None:
            self._keepalive = Keepalive(network, self._max_stall, self._sessions)
        self.catalog = Catalog(network, self._container)
        return RedisBackend(network, self._container, self._objects, self._types)

    def _sessions(self) -> list[Any]:
        return [each.session for each in self._objects.copy()]

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        network = self._network
        assert network is not None
        if self._keepalive is not None:
            self._keepalive.stop()
        if not network.is_at_home():  # the server will drop this client, unless it is the parent
            network.closed = True
            return
        with anyio.CancelScope(shield=True):
            try:
                await self._leave()
            finally:
                for each in list(self._objects):
                    each.session.abort(network.disconnected())
                await network.close()

    async def _leave(self) -> None:
        """Hand back what is held and send what is owed, for at most a lease."""
        reachable = [each for each in self._objects if each.session.failures < _TRIES_OF_AN_OUTAGE]
        with anyio.move_on_after(self._grace):
            for each in reachable:
                await each.finish_tasks()
            for each, call in [(each, each.leave()) for each in reachable]:
                await each.driver.run(call, None)

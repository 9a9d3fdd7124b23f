"""The map on Redis. `aioflow.StagingMap` has the contract, `lua/map.lua` the rules."""

from collections.abc import Coroutine, Hashable
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError
from aioflow._contract.iteration import Readable
from aioflow._contract.staging_map import Indices, MapParts, map_limits
from aioflow._contract.statistics import MapStatistics
from aioflow._local.expiry import OnExpire, check_ttl
from aioflow._redis.codec.values import decode_key, encode_key
from aioflow._redis.objects.remote import RemoteKeyed
from aioflow._redis.protocol.blobs import Payload
from aioflow._redis.protocol.session import Call


class RedisStagingMap(RemoteKeyed, Readable[tuple[Any, Any]]):
    def __init__(
        self,
        shared_name: str,
        parts: MapParts,
        capacity: int | None,
        memory_limit: int | None,
        ordered: bool,
        ttl_ms: float | None,
        on_expire: OnExpire | None,
    ) -> None:
        limits, ttl_ms = map_limits(capacity, memory_limit, ordered), check_ttl(ttl_ms, on_expire)
        settings = {**parts.schema.settings(), **limits, "ttl_ms": ttl_ms}
        super().__init__(parts.label, shared_name, settings)
        self._parts = parts
        self._open_parts(parts.schema, ttl_ms, on_expire)
        self._limits |= limits

    async def stage(
        self,
        key: Hashable,
        values: Any,
        *,
        indices: Indices = None,
        timeout_ms: float | None = None,
    ) -> None:
        timeout = arguments.timeout(timeout_ms)
        parts = self._parts.check(values, indices, copy=False)
        op = {
            "op": "stage",
            "keys": [encode_key(self._label, key)],
            "places": [place + 1 for place in parts],
            "sizes": [min(self._parts.weigh(*part), 1 << 49) for part in parts.items()],
        }
        rows = [(1, self._rows[place].encode([cell])) for place, cell in parts.items()]
        await self._write(f"stage({brief(key)})", op, Payload(self._label, rows), timeout)

    async def _get(
        self, what: str, op: dict[str, Any], indices: Indices, timeout_ms: float | None
    ) -> tuple[Any, Any]:
        timeout, places = arguments.timeout(timeout_ms), self._parts.positions(indices)

        async def decode(held: list[Any]) -> tuple[Any, Any]:
            cells = await self._cells(places, held[1])
            if "peek" in op:
                cells = list(map(self._parts.read_only, places, cells))
            return decode_key(held[0]), self._parts.pack(places, cells)

        op |= {"op": "read", "places": [place + 1 for place in places]}
        return await self._read(what, op, timeout, decode)

    async def unstage(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        op = {"key": encode_key(self._label, key)}
        return (await self._get(f"unstage({brief(key)})", op, indices, timeout_ms))[1]

    async def peek(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        op = {"key": encode_key(self._label, key), "peek": True}
        return (await self._get(f"peek({brief(key)})", op, indices, timeout_ms))[1]

    async def unstage_no_key(
        self, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> tuple[Any, Any]:
        return await self._get("unstage_no_key()", {}, indices, timeout_ms)

    async def discard(self, key: Hashable) -> bool:
        return bool(await self._change({"op": "discard", "key": encode_key(self._label, key)}))

    async def clear(self) -> None:
        await self._change({"op": "clear"})

    async def size(self) -> int:
        return int((await self.statistics()).size)

    def _read_one(self) -> Coroutine[Any, Any, tuple[Any, Any]]:
        return self.unstage_no_key()

    def _refusal(self, call: Call, detail: Any) -> FlowError:
        if call.code == b"large":
            key = decode_key(call.op["keys"][0])
            return self._parts.too_large(key, detail, self._settings["memory_limit"])
        refuse = self._parts.already_staged if call.code == b"twice" else self._parts.already_taken
        return refuse(decode_key(detail))

    @staticmethod
    def _statistics(*counts: Any) -> MapStatistics:
        return MapStatistics(*counts)

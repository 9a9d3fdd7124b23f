"""The map on Redis. `aioflow.StagingMap` has the contract, `lua/map.lua` the rules."""

from collections.abc import Coroutine, Hashable
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError
from aioflow._base.names import Names
from aioflow._base.statistics import MapStatistics
from aioflow._elements.user_types import UserTypes
from aioflow._objects.expiry import KeySettings
from aioflow._objects.iteration import Readable
from aioflow._objects.staging_map import Indices, MapParts
from aioflow._objects.writers import Writable
from aioflow._stored.client.messages import Code, Request
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.codec.values import Bytes, decode_key, encode_key
from aioflow._stored.objects.handle import Handle
from aioflow._stored.objects.kind import KeyedKind
from aioflow._stored.objects.reads import Decoder, Read
from aioflow._stored.objects.stored import Stored


class MapKind(KeyedKind):
    statistics_type = MapStatistics

    def __init__(
        self,
        names: Names,
        parts: MapParts,
        limits: dict[str, Any],
        keys: KeySettings,
        types: UserTypes,
    ) -> None:
        super().__init__(names, parts.schema, limits, keys, types)
        self.parts = parts

    def adopt_callbacks(self, other: Any) -> None:
        super().adopt_callbacks(other)
        self.parts.sizeof = self.parts.sizeof or other.parts.sizeof

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        if code is Code.LARGE:
            key = decode_key(request["keys"][0])
            return self.parts.too_large(key, detail, self.settings["memory_limit"])
        refuse = self.parts.already_staged if code is Code.TWICE else self.parts.already_taken
        return refuse(decode_key(detail))


class RedisStagingMap(Handle[MapStatistics], Readable[tuple[Any, Any]], Writable):
    def __init__(self, stored: Stored, kind: MapKind) -> None:
        super().__init__(stored)
        self._kind, self._parts = kind, kind.parts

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
        request: Request = {
            "op": "stage",
            "keys": [encode_key(self._label, key)],
            "places": [place + 1 for place in parts],
            "sizes": [min(self._parts.weigh(*part), 1 << 49) for part in parts.items()],
        }
        rows = [(1, self._kind.rows[place].encode([cell])) for place, cell in parts.items()]
        await self._stored.write(
            f"stage({brief(key)})", request, Payload(self._label, rows), timeout
        )

    def _read(self, what: str, request: Request, indices: Indices) -> Read:
        places = self._parts.positions(indices)

        def decode(held: list[Any], data: Bytes, sizes: list[int]) -> Any:
            cells = self._kind.cells(places, data, sizes)
            if "peek" in request:
                cells = list(map(self._parts.read_only, places, cells))
            values = self._parts.pack(places, cells)
            return values if "key" in request else (decode_key(held[0]), values)

        request["op"], request["places"] = "read", [place + 1 for place in places]
        return Read(self._stored, what, request, Decoder(lambda held: held[1], decode))

    async def unstage(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        read = self._read(f"unstage({brief(key)})", {"key": encode_key(self._label, key)}, indices)
        return await self._stored.driver.run(read, arguments.timeout(timeout_ms))

    async def peek(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        request: Request = {"key": encode_key(self._label, key), "peek": True}
        read = self._read(f"peek({brief(key)})", request, indices)
        return await self._stored.driver.run(read, arguments.timeout(timeout_ms))

    async def unstage_no_key(
        self, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> tuple[Any, Any]:
        read = self.__read__(indices)
        pair: tuple[Any, Any] = await self._stored.driver.run(read, arguments.timeout(timeout_ms))
        return pair

    async def discard(self, key: Hashable) -> bool:
        return bool(
            await self._stored.change({"op": "discard", "key": encode_key(self._label, key)})
        )

    async def clear(self) -> None:
        await self._stored.change({"op": "clear"})

    async def size(self) -> int:
        return (await self.statistics()).size

    async def incomplete_size(self) -> int:
        return (await self.statistics()).incomplete

    def __read__(self, indices: Indices = None) -> Read:
        return self._read("unstage_no_key()", {}, indices)

    def _read_one(self) -> Coroutine[Any, Any, tuple[Any, Any]]:
        return self.unstage_no_key()

"""The barrier on Redis. `aioflow.Barrier` has the contract, `lua/barrier.lua` the rules."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from aioflow._base import arguments
from aioflow._base.errors import FlowError
from aioflow._contract.barrier import (
    ReadableBarrier,
    Taken,
    TakenBatch,
    barrier_schema,
    check_parts,
    given_twice,
    too_many_keys,
)
from aioflow._contract.statistics import KeyedStatistics
from aioflow._local.expiry import OnExpire, check_ttl
from aioflow._redis.codec.values import decode_key, encode_key
from aioflow._redis.objects.remote import RemoteKeyed, counted_read
from aioflow._redis.protocol.blobs import Payload
from aioflow._redis.protocol.session import Call


class RedisBarrier(RemoteKeyed, ReadableBarrier):
    def __init__(
        self,
        label: str,
        shared_name: str,
        dtypes: Any,
        shapes: Any,
        capacity: int | None,
        ttl_ms: float | None,
        on_expire: OnExpire | None,
    ) -> None:
        schema, ttl_ms = barrier_schema(label, dtypes, shapes), check_ttl(ttl_ms, on_expire)
        settings = {"capacity": arguments.limit("capacity", capacity), "ttl_ms": ttl_ms}
        super().__init__(label, shared_name, settings | schema.settings())
        self._open_parts(schema, ttl_ms, on_expire)

    async def insert(
        self, component: int | str, key: Hashable, value: Any, *, timeout_ms: float | None = None
    ) -> None:
        place = self._schema.position(component)
        row = self._rows[place].encode([self._schema.components[place].check(value)])
        await self._insert(place, [key], [(1, row)], timeout_ms)

    async def insert_many(
        self,
        component: int | str,
        keys: Iterable[Hashable],
        values: Any,
        *,
        timeout_ms: float | None = None,
    ) -> None:
        place, listed, block = check_parts(self._schema, component, keys, values)
        await self._insert(place, listed, self._rows[place].encode_each(block), timeout_ms)

    async def _insert(
        self, place: int, keys: list[Hashable], rows: list[Any], timeout_ms: float | None
    ) -> None:
        timeout, payload = arguments.timeout(timeout_ms), Payload(self._label, rows)
        encoded = [encode_key(self._label, key) for key in keys]
        op = {"op": "insert", "component": place + 1, "keys": encoded}
        await self._write(f"insert for {arguments.brief(keys)}", op, payload, timeout)

    async def discard(self, key: Hashable) -> bool:
        return bool(await self._change({"op": "discard", "key": encode_key(self._label, key)}))

    async def take(self, *, timeout_ms: float | None = None) -> Taken:
        async def decode(held: list[Any]) -> Taken:
            [(_, index, key, pieces)] = held
            cells = await self._cells(range(self._schema.width), pieces)
            return Taken(index, decode_key(key), self._schema.pack(cells))

        op = counted_read("take", 1, False, None) | {"patient": True}
        return await self._read("take()", op, arguments.timeout(timeout_ms), decode)

    async def _take_many(
        self, count: int, small: bool, patient: bool, linger: float | None, timeout: float | None
    ) -> TakenBatch:
        async def decode(held: list[Any]) -> TakenBatch:
            blocks = []
            for place, rows in enumerate(self._rows):
                data, sizes = await self._session.blobs.fetch([row[3][place] for row in held])
                blocks += rows.decode_many(data, sizes, len(held))
            indices = np.array([row[1] for row in held], np.int64)
            keys = [decode_key(row[2]) for row in held]
            return TakenBatch(indices, keys, self._schema.pack(blocks))

        op = counted_read("take", count, small, linger) | {"patient": patient}
        return await self._read(f"take_many({count})", op, timeout, decode)

    async def ready_size(self) -> int:
        return int((await self.statistics()).size)

    def _refusal(self, call: Call, detail: Any) -> FlowError:
        if call.code == b"twice":
            return given_twice(self._schema, call.op["component"] - 1, decode_key(detail))
        return too_many_keys(self._label, detail, self._settings["capacity"])

    @staticmethod
    def _statistics(*counts: Any) -> KeyedStatistics:
        return KeyedStatistics(*counts[:9])

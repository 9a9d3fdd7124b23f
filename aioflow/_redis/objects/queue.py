"""The FIFO queue on Redis. `aioflow.FIFOQueue` has the contract, `lua/queue.lua` the rules."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aioflow._base import arguments
from aioflow._contract.queue import ReadableQueue
from aioflow._elements.schema import Schema
from aioflow._redis.codec.rows import Rows
from aioflow._redis.objects.remote import Remote, counted_read
from aioflow._redis.protocol.blobs import Payload
from aioflow._redis.protocol.session import Call


class RedisQueue(Remote, ReadableQueue[Any, Any]):
    def __init__(
        self, label: str, shared_name: str, capacity: int | None, dtypes: Any, shapes: Any
    ) -> None:
        self._schema = Schema(label, dtypes, shapes)
        self._limits = {"capacity": arguments.limit("capacity", capacity)}
        super().__init__(label, shared_name, {**self._limits, **self._schema.settings()})
        self._rows = Rows(label, self._schema.components)

    async def enqueue(self, value: Any, *, timeout_ms: float | None = None) -> None:
        timeout = arguments.timeout(timeout_ms)
        cells = self._schema.check(value) if self._schema.typed else [value]
        payload = Payload(self._label, [(1, self._rows.encode(cells))])
        await self._write("enqueue()", {"op": "enqueue", "rows": 1}, payload, timeout)

    async def enqueue_many(self, values: Any, *, timeout_ms: float | None = None) -> None:
        timeout = arguments.timeout(timeout_ms)
        blocks = self._schema.check_many(values)
        rows = len(blocks[0])
        if not rows:
            await self.statistics()  # as every call does, let the loop turn
            return
        payload = Payload(self._label, self._rows.encode_many(blocks))
        what = f"enqueue_many({rows} rows)"
        await self._write(what, {"op": "enqueue", "rows": rows}, payload, timeout)

    async def _element(self, held: list[Any]) -> Any:
        data, _ = await self._session.blobs.fetch([held[0][1]])
        return self._schema.pack(self._rows.decode(data))

    async def _batch(self, held: list[Any]) -> Any:
        pieces = [piece for _, piece in held]
        data, sizes = await self._session.blobs.fetch(pieces)
        blocks = self._rows.decode_many(data, sizes, sum(piece[0] for piece in pieces))
        return self._schema.pack(blocks) if self._schema.typed else blocks[0].tolist()

    async def dequeue(self, *, timeout_ms: float | None = None) -> Any:
        op = {"op": "dequeue", "want": 1, "least": 1}
        return await self._read("dequeue()", op, arguments.timeout(timeout_ms), self._element)

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> Any:
        op = counted_read("dequeue", count, small, linger)
        return await self._read(f"{method}({count})", op, timeout, self._batch)

    @asynccontextmanager
    async def _lease(self, n: int | None, timeout: float | None) -> AsyncIterator[Any]:
        call = Call(counted_read("dequeue", n or 1, True, 0), writes=False)
        await self._run(call, f"lease({n or 1})", timeout)
        value = await self._collect(call, self._batch if n else self._element, (n or 1) == 1)
        try:
            yield value
        except BaseException:
            self._session.abandon(call)
            raise
        self._session.require_held(call)
        await self._change({"op": "confirm", "target": call.op["id"]}, insists=True)
        if call.client != self._session.client:
            self._session.require_held(call)

    async def size(self) -> int:
        return int((await self.statistics()).size)

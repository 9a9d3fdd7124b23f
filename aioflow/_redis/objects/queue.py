"""The FIFO queue on Redis. `aioflow.FIFOQueue` has the contract, `lua/queue.lua` the rules."""

from typing import Any

from aioflow._base import arguments
from aioflow._contract.names import Names
from aioflow._contract.queue import ReadableQueue
from aioflow._contract.statistics import Statistics
from aioflow._elements.schema import Schema
from aioflow._redis.codec.payloads import Payload, Piece
from aioflow._redis.codec.rows import Rows
from aioflow._redis.codec.values import Bytes
from aioflow._redis.objects.handle import Handle
from aioflow._redis.objects.kind import Kind
from aioflow._redis.objects.reads import Borrow, Decoder, Read, counted_read
from aioflow._redis.objects.stored import Stored
from aioflow._redis.protocol.messages import Request
from aioflow._waiting.lease import Lease


def _pieces(held: list[Any]) -> list[Piece]:
    return [entry[1] for entry in held]


class QueueKind(Kind):
    def __init__(self, names: Names, capacity: int | None, dtypes: Any, shapes: Any) -> None:
        self.schema = Schema(names.label, dtypes, shapes)
        limits = {"capacity": arguments.limit("capacity", capacity)}
        super().__init__(names, {**limits, **self.schema.settings()}, limits)
        self.rows = Rows(names.label, self.schema.components)
        self.element, self.batch = Decoder(_pieces, self._element), Decoder(_pieces, self._batch)

    def _element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self.schema.pack(self.rows.decode(data))

    def _batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        blocks = self.rows.decode_many(data, sizes, sum(piece[0] for piece in _pieces(held)))
        return self.schema.pack(blocks) if self.schema.typed else blocks[0].tolist()

    def statistics(self, counts: list[Any]) -> Statistics:
        return Statistics(counts[0], self.settings["capacity"], *counts[1:6])


class RedisQueue(Handle[Statistics], ReadableQueue[Any, Any]):
    def __init__(self, stored: Stored, kind: QueueKind) -> None:
        super().__init__(stored)
        self._kind, self._schema = kind, kind.schema

    async def enqueue(self, value: Any, *, timeout_ms: float | None = None) -> None:
        timeout = arguments.timeout(timeout_ms)
        cells = self._schema.check(value) if self._schema.typed else [value]
        payload = Payload(self._label, [(1, self._kind.rows.encode(cells))])
        await self._stored.write("enqueue()", {"op": "enqueue", "rows": 1}, payload, timeout)

    async def enqueue_many(self, values: Any, *, timeout_ms: float | None = None) -> None:
        timeout = arguments.timeout(timeout_ms)
        blocks = self._schema.check_many(values)
        rows = len(blocks[0])
        if not rows:
            await self.statistics()  # as every call does, let the loop turn
            return
        payload = Payload(self._label, self._kind.rows.encode_many(blocks))
        what = f"enqueue_many({rows} rows)"
        await self._stored.write(what, {"op": "enqueue", "rows": rows}, payload, timeout)

    async def dequeue(self, *, timeout_ms: float | None = None) -> Any:
        request: Request = {"op": "dequeue", "want": 1, "least": 1}
        read = Read(self._stored, "dequeue()", request, self._kind.element)
        return await self._stored.driver.run(read, arguments.timeout(timeout_ms))

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> Any:
        request = self._request(count, small, linger)
        read = Read(self._stored, f"{method}({count})", request, self._kind.batch)
        return await self._stored.driver.run(read, timeout)

    def _lease(self, n: int | None, timeout: float | None) -> Lease[Any]:
        decoder = self._kind.element if n is None else self._kind.batch
        what, request = f"lease({n or 1})", self._request(n or 1, True, 0)
        run = self._stored.driver.run
        return Lease(lambda: run(Borrow(self._stored, what, request, decoder), timeout))

    def _request(self, count: int, small: bool, linger: float | None) -> Request:
        most = self._kind.rows.most_rows
        return counted_read(self._stored, {"op": "dequeue"}, count, small, linger, most)

    async def size(self) -> int:
        return (await self.statistics()).size

"""The FIFO queue on Redis. `aioflow.FIFOQueue` has the contract, `lua/queue.lua` the rules."""

from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.names import Names
from aioflow._base.statistics import Statistics
from aioflow._elements.schema import Schema
from aioflow._elements.user_types import UserTypes
from aioflow._objects.lease import Lease
from aioflow._objects.leases import LoanTerms
from aioflow._objects.queue import DeadLetter, ReadableQueue
from aioflow._objects.writers import Writable
from aioflow._stored.client.messages import Code, Request
from aioflow._stored.codec.payloads import Payload, Piece
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import Bytes
from aioflow._stored.objects.handle import Handle
from aioflow._stored.objects.kind import Kind, separate
from aioflow._stored.objects.reads import Borrow, Carry, Decoder, Read, counted_read
from aioflow._stored.objects.stored import Stored
from aioflow._stored.redis.jobs import Route


def _pieces(held: list[Any]) -> list[Piece]:
    return [entry[1] for entry in held]


class QueueKind(Kind):
    """A grant is a list of `[position, piece, ...]`."""

    statistics_type = Statistics

    def __init__(
        self,
        names: Names,
        capacity: int | None,
        schema: Schema,
        retries: dict[str, Any],
        types: UserTypes,
    ) -> None:
        capacity = arguments.limit("capacity", capacity)
        limits = {
            "capacity": capacity,
            "max_attempts": retries.get("max_attempts"),
            "retry_after": retries.get("retry_after_ms"),
        }
        settings = {"capacity": capacity, **schema.settings(), **retries}
        super().__init__(names, settings, limits, types)
        self.schema, self.rows = schema, Rows(names.label, schema.components, types)
        self.one, self.many = Decoder(_pieces, self.element), Decoder(_pieces, self.batch)

    def element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self.schema.pack(self.rows.decode(data))

    def batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        blocks = self.rows.decode_many(data, sizes, sum(piece[0] for piece in _pieces(held)))
        return self.schema.pack(blocks) if self.schema.typed else blocks[0].tolist()


class DeadLettersKind(QueueKind):
    """A grant is a list of `[position, piece, attempts, reason]`. A batch is a list of letters."""

    def __init__(self, queue: QueueKind) -> None:
        names = queue.names
        names = Names("FIFOQueue", f"{names.name} dead letters", names.shared_name, names.container)
        super().__init__(names, None, Schema(names.label, None, None), {}, queue.types)
        self._queue = queue

    def element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self.batch(held, data, sizes)[0]

    def batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        letters = []
        for (_, piece, attempts, reason), rows in zip(held, separate(data, sizes), strict=True):
            for row in separate(rows, [len(rows) // piece[0]] * piece[0]):
                value = self._queue.element(held, row, [len(row)])
                letters.append(DeadLetter(value, attempts, reason.decode("utf-8", "replace")))
        return letters


class RedisQueue(Handle[Statistics], ReadableQueue[Any, Any], Writable):
    def __init__(self, stored: Stored, kind: QueueKind) -> None:
        super().__init__(stored)
        self._kind, self._schema = kind, kind.schema

    @property
    def dead_letters(self) -> "RedisQueue":
        if isinstance(self._kind, DeadLettersKind):
            return self  # nothing dies twice
        stored, session = self._stored, self._stored.session
        if stored.dead_letters is None or (stored.dead_letters.session.ended and not session.ended):
            route, keys = Route(session.network, session.route.node), session.keys.of_dead_letters()
            stored.dead_letters = Stored(DeadLettersKind(self._kind), route, keys, {}, stored.peers)
            if session.ended is not None:
                stored.dead_letters.session.end(session.ended)
        letters: RedisQueue = stored.dead_letters.handle() or _DeadLetters(
            stored.dead_letters, self
        )
        stored.dead_letters.adopt(letters)
        return letters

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
        return await self._stored.driver.run(self.__read__(), arguments.timeout(timeout_ms))

    def __read__(self) -> Read:
        request: Request = {"op": "dequeue", "want": 1, "least": 1}
        return Read(self._stored, "dequeue()", request, self._kind.one)

    async def join(self, timeout_ms: float | None = None) -> None:
        stored, timeout = self._stored, arguments.timeout(timeout_ms)
        call = stored.call("join()", {"op": "join"})
        verdict = await stored.driver.run(call, timeout)
        if verdict.code not in (Code.OK, Code.RESET):
            raise stored.error(call, verdict)

    async def _dequeue_batch(
        self, method: str, count: int, small: bool, linger: float | None, timeout: float | None
    ) -> Any:
        request = self._request(count, small, linger)
        read = Read(self._stored, f"{method}({count})", request, self._kind.many)
        return await self._stored.driver.run(read, timeout)

    def _lease(self, n: int | None, timeout: float | None) -> Lease[Any]:
        decoder = self._kind.one if n is None else self._kind.many
        what, request = f"lease({n or 1})", self._request(n or 1, True, 0)
        run = self._stored.driver.run
        return Lease(lambda: run(Borrow(self._stored, what, request, decoder), timeout))

    def __claim__(self, terms: LoanTerms) -> Carry:
        decoder = self._kind.one if terms.rows is None else self._kind.many
        request = self._request(terms.rows or 1, True, terms.linger)
        return Carry(self._stored, request, decoder, terms)

    def _request(self, count: int, small: bool, linger: float | None) -> Request:
        most = self._kind.rows.most_rows
        return counted_read(self._stored, {"op": "dequeue"}, count, small, linger, most)

    async def size(self) -> int:
        return (await self.statistics()).size


class _DeadLetters(RedisQueue):
    def __init__(self, stored: Stored, queue: RedisQueue) -> None:
        assert isinstance(stored.kind, QueueKind)
        super().__init__(stored, stored.kind)
        self._queue = queue  # its ticks notice the holders that have died

    async def enqueue(self, value: Any, *, timeout_ms: float | None = None) -> None:
        raise InvalidArgumentError(f"{self._label}: on Redis, only its queue can write to it")

    async def enqueue_many(self, values: Any, *, timeout_ms: float | None = None) -> None:
        await self.enqueue(values)

"""The barrier on Redis. `aioflow.Barrier` has the contract, `lua/barrier.lua` the rules."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from aioflow._base import arguments
from aioflow._base.errors import FlowError
from aioflow._base.statistics import KeyedStatistics
from aioflow._objects.barrier import (
    ReadableBarrier,
    Taken,
    TakenBatch,
    check_parts,
    given_twice,
    too_many_keys,
)
from aioflow._objects.lease import Lease
from aioflow._objects.leases import LoanTerms
from aioflow._objects.writers import Writable
from aioflow._stored.client.messages import Code, Request
from aioflow._stored.codec.payloads import MAX_PIECES, Payload, Piece
from aioflow._stored.codec.values import Bytes, decode_key, encode_key
from aioflow._stored.objects.handle import Handle
from aioflow._stored.objects.kind import KeyedKind, separate
from aioflow._stored.objects.reads import Borrow, Carry, Decoder, Read, counted_read
from aioflow._stored.objects.stored import Stored


class BarrierKind(KeyedKind):
    """A grant is a list of `[arrival, insertion index, key, a piece for each component]`."""

    def pieces(self, held: list[Any]) -> list[Piece]:
        return [row[3][place] for place in range(self.schema.width) for row in held]

    def taken(self, held: list[Any], data: Bytes, sizes: list[int]) -> Taken:
        [(_, index, key, _)] = held
        cells = self.cells(range(self.schema.width), data, sizes)
        return Taken(index, decode_key(key), self.schema.pack(cells))

    def taken_batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> TakenBatch:
        count = len(held)
        by_place = [sizes[place * count : (place + 1) * count] for place in range(len(self.rows))]
        columns = separate(data, list(map(sum, by_place)))
        blocks = [
            rows.decode_many(column, lengths, count)[0]
            for rows, column, lengths in zip(self.rows, columns, by_place, strict=True)
        ]
        indices = np.array([row[1] for row in held], np.int64)
        return TakenBatch(indices, [decode_key(row[2]) for row in held], self.schema.pack(blocks))

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        if code is Code.TWICE:
            return given_twice(self.schema, request["component"] - 1, decode_key(detail))
        return too_many_keys(self.label, detail, self.capacity or 0)


class RedisBarrier(Handle[KeyedStatistics], ReadableBarrier, Writable):
    def __init__(self, stored: Stored, kind: BarrierKind) -> None:
        super().__init__(stored)
        self._kind, self._schema = kind, kind.schema

    async def insert(
        self, component: int | str, key: Hashable, value: Any, *, timeout_ms: float | None = None
    ) -> None:
        place = self._schema.position(component)
        row = self._kind.rows[place].encode([self._schema.components[place].check(value)])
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
        await self._insert(place, listed, self._kind.rows[place].encode_each(block), timeout_ms)

    async def _insert(
        self, place: int, keys: list[Hashable], rows: list[Any], timeout_ms: float | None
    ) -> None:
        timeout, payload = arguments.timeout(timeout_ms), Payload(self._label, rows)
        encoded = [encode_key(self._label, key) for key in keys]
        request: Request = {"op": "insert", "component": place + 1, "keys": encoded}
        await self._stored.write(f"insert for {arguments.brief(keys)}", request, payload, timeout)

    async def discard(self, key: Hashable) -> bool:
        return bool(
            await self._stored.change({"op": "discard", "key": encode_key(self._label, key)})
        )

    async def take(self, *, timeout_ms: float | None = None) -> Taken:
        taken: Taken = await self._stored.driver.run(self.__read__(), arguments.timeout(timeout_ms))
        return taken

    def __read__(self) -> Read:
        request: Request = {"op": "take", "want": 1, "least": 1, "patient": True}
        return Read(self._stored, "take()", request, Decoder(self._kind.pieces, self._kind.taken))

    def _lease(self, n: int | None, timeout: float | None) -> Lease[Any]:
        stored, what = self._stored, f"lease({n or 1})"
        return Lease(lambda: stored.driver.run(Borrow(stored, what, *self._loan(n, 0)), timeout))

    def __claim__(self, terms: LoanTerms) -> Carry:
        return Carry(self._stored, *self._loan(terms.rows, terms.linger), terms)

    def _loan(self, n: int | None, linger: float | None) -> tuple[Request, Decoder]:
        kind = self._kind
        request: Request = {"op": "take", "patient": True}
        request = counted_read(self._stored, request, n or 1, True, linger, MAX_PIECES)
        return request, Decoder(kind.pieces, kind.taken if n is None else kind.taken_batch)

    async def _take_many(
        self,
        count: int,
        small: bool,
        awaits_incomplete: bool,
        linger: float | None,
        timeout: float | None,
    ) -> TakenBatch:
        stored, kind = self._stored, self._kind
        request: Request = {"op": "take", "patient": awaits_incomplete}
        request = counted_read(stored, request, count, small, linger, MAX_PIECES)
        read = Read(stored, f"take_many({count})", request, Decoder(kind.pieces, kind.taken_batch))
        batch: TakenBatch = await stored.driver.run(read, timeout)
        return batch

    async def ready_size(self) -> int:
        return (await self.statistics()).size

    async def incomplete_size(self) -> int:
        return (await self.statistics()).incomplete

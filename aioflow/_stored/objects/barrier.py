"""The stored barrier."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError
from aioflow._base.statistics import KeyedStatistics
from aioflow._elements.casting import Array
from aioflow._objects.barrier import (
    BarrierFront,
    BarrierSettings,
    BarrierStorage,
    Taken,
    TakenBatch,
    given_twice,
    too_many_keys,
)
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request
from aioflow._stored.codec.payloads import MAX_PIECES, Payload, Piece, separate
from aioflow._stored.codec.values import Bytes, decode_key, encode_key
from aioflow._stored.objects.keyed import KeyedObject
from aioflow._stored.objects.reads import Borrow, Decoder, Decoders, Read, borrow, counted_read
from aioflow._waiting.seam import LoanTerms


class StoredBarrier(KeyedObject, BarrierStorage):
    """A grant is a list of `[arrival, insertion index, key, a piece for each component]`."""

    settings: BarrierSettings
    settings_type, front_type, statistics_type = BarrierSettings, BarrierFront, KeyedStatistics

    def prepare(self) -> None:
        super().prepare()
        results = self._taken, self._taken_batch, self._each
        self._decoders = Decoders(*(Decoder(self._pieces, result) for result in results))

    def check(self, place: int, key: Hashable, value: object) -> object:
        return self.schema.components[place].check(value)

    def insert_op(self, place: int, key: Hashable, cell: object) -> Call:
        return self._insert(place, [key], [(1, self.rows[place].encode([cell]))])

    def insert_many_op(self, place: int, keys: list[Hashable], block: Array) -> Call:
        return self._insert(place, keys, self.rows[place].encode_each(block))

    def _insert(
        self, place: int, keys: list[Hashable], rows: Sequence[tuple[int, list[Bytes]]]
    ) -> Call:
        payload, encoded = Payload(self.label, rows), [encode_key(self.label, key) for key in keys]
        request: Request = {"op": "insert", "component": place + 1, "keys": encoded}
        return self.write(f"insert for {brief(keys)}", request, payload)

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        if code is Code.TWICE:
            return given_twice(self.schema, request["component"] - 1, decode_key(detail))
        return too_many_keys(self.label, detail, self.capacity or 0)

    def read_op(self) -> Read:
        request: Request = {"op": "take", "want": 1, "least": 1, "patient": True}
        return Read(self, "take()", request, self._decoders.one)

    def take_many_op(
        self, count: int, small: bool, awaits_incomplete: bool, linger: float | None
    ) -> Read:
        request: Request = {"op": "take", "patient": awaits_incomplete}
        request = counted_read(self, request, count, small, linger, MAX_PIECES)
        return Read(self, f"take_many({count})", request, self._decoders.many)

    def borrow_op(self, terms: LoanTerms) -> Borrow:
        return borrow(self, {"op": "take", "patient": True}, terms, MAX_PIECES, self._decoders)

    def _pieces(self, held: list[Any]) -> list[Piece]:
        return [row[3][place] for place in range(self.schema.width) for row in held]

    def _taken(self, held: list[Any], data: Bytes, sizes: list[int]) -> Taken:
        _, [taken] = self._each(held, data, sizes)
        return taken

    def _each(
        self, held: list[Any], data: Bytes, sizes: list[int]
    ) -> tuple[list[int], list[Taken]]:
        parts, found = separate(data, sizes), []
        for row, (_, index, key, _) in enumerate(held):
            pairs = zip(self.rows, parts[row :: len(held)], strict=True)
            cells = [rows.decode(part)[0] for rows, part in pairs]
            found.append(Taken(index, decode_key(key), self.schema.pack(cells)))
        return [arrival for arrival, *_ in held], found

    def _taken_batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> TakenBatch:
        count = len(held)
        by_place = [sizes[place * count : (place + 1) * count] for place in range(len(self.rows))]
        columns = separate(data, list(map(sum, by_place)))
        blocks = [
            rows.decode_many(column, lengths, count)[0]
            for rows, column, lengths in zip(self.rows, columns, by_place, strict=True)
        ]
        indices = np.array([row[1] for row in held], np.int64)
        return TakenBatch(indices, [decode_key(row[2]) for row in held], self.schema.pack(blocks))

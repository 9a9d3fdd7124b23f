"""The stored queues, and their dead letters."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgpack

from aioflow._base.errors import InvalidArgumentError
from aioflow._base.statistics import Statistics
from aioflow._objects.front import writers_sources
from aioflow._objects.queue import AnyQueue, DeadLetter, QueueFront, QueueStorage
from aioflow._objects.queue_settings import PrioritySettings, QueueSettings
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec import priorities
from aioflow._stored.codec.entries import Entry
from aioflow._stored.codec.payloads import CHUNK, Payload, Piece, separate, split
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import Bytes, encode_key
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.reads import Borrow, Decoder, Decoders, Read, borrow, counted_read
from aioflow._waiting.seam import LoanTerms

_Checked = tuple[Payload, Request]
"""A write's bytes, and a start on its request."""


def _extend(request: Any, lists: Any) -> None:
    for name, items in lists.items():
        request.setdefault(name, []).extend(items)


def _pieces(held: list[Any]) -> list[Piece]:
    return [entry[1] for entry in held]


class _Join(Call):
    def __init__(self, stored: StoredObject) -> None:
        super().__init__(stored.session, "join()", {"op": "join"})
        self._stored = stored

    def commit(self) -> None:
        assert self.verdict is not None
        was_reset = self.verdict.code is Code.RESET and self._stored.closure.reason is None
        if self.verdict.code is not Code.OK and not was_reset:
            raise self._stored.error(self, self.verdict)


class StoredQueue(StoredObject, QueueStorage):
    """A grant is a list of `[position, piece, ...]`."""

    settings: QueueSettings
    settings_type: ClassVar[Callable[..., QueueSettings]] = QueueSettings
    front_type, statistics_type = QueueFront, Statistics
    _letters: "_DeadLetters | None" = None

    def prepare(self) -> None:
        self._schema, self.check = self.settings.schema, self._checked
        self._describes_elements = self.settings.is_unique
        self._ttl_ms = self.settings.options["ttl_ms"]
        self.has_costly_entries = self.settings.is_unique or self._ttl_ms is not None
        self._rows = Rows(self.label, self._schema.components, self.client.types)
        self._decoders = Decoders(
            *(Decoder(_pieces, f) for f in (self.element, self.batch, self._each))
        )
        self.counts_attempts = self.settings.options["max_attempts"] is not None

    def _encode(self, value: object) -> list[Bytes]:
        return self._rows.encode(self._schema.check(value) if self._schema.typed else [value])

    def _checked(self, value: object) -> _Checked:
        payload = Payload(self.label, [(1, self._encode(value))])
        if not self._describes_elements:
            return payload, {}
        return payload, self._describe([self._schema.own(value)])

    def check_many(self, values: object) -> tuple[int, _Checked]:
        blocks = self._schema.check_many(values)
        count = len(blocks[0])
        if not self._describes_elements:
            return count, (Payload(self.label, self._rows.encode_many(blocks) if count else []), {})
        pieces = [(1, self._rows.encode(cells)) for cells in zip(*blocks, strict=True)]
        return count, (Payload(self.label, pieces), self._describe(self._schema.rows(blocks)))

    def _describe(self, elements: list[Any]) -> Request:
        """Return what the store must know of checked elements, which it cannot read."""
        if not self.settings.is_unique:
            return {}
        return {"keys": [encode_key(self.label, self.settings.key_of(each)) for each in elements]}

    def expiry_of(self, held: list[Any]) -> float:
        ttl_ms = self._ttl_ms
        return math.inf if ttl_ms is None else min(Entry(*each).first_due for each in held) + ttl_ms

    def element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self._schema.pack(self._rows.decode(data))

    def batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        blocks = self._rows.decode_many(data, sizes, sum(piece[0] for piece in _pieces(held)))
        return self._schema.pack(blocks) if self._schema.typed else blocks[0].tolist()

    def _each(self, held: list[Any], data: Bytes, sizes: list[int]) -> tuple[list[int], list[Any]]:
        positions = [entry[0] + row for entry in held for row in range(entry[1][0])]
        if self._rows.is_raw:
            elements = self._schema.rows(self._rows.decode_many(data, sizes, len(positions)))
        elif self._schema.typed:
            elements = [self.element(held, row, sizes) for row in split(data, sizes)]
        else:
            elements = self.batch(held, data, sizes)
        return positions, elements

    def enqueue_op(self, row: _Checked) -> Call:
        payload, request = row
        request["op"], request["rows"] = "enqueue", 1
        return self._enqueue(request, payload)

    def _enqueue(self, request: Request, payload: Payload) -> Call:
        if (sources := writers_sources.get()) and any(map(self.is_same_object, sources)):
            request["over_capacity"] = True
        return self.write("enqueue()", request, payload)

    def enqueue_many_op(self, rows: _Checked, count: int) -> Call:
        payload, request = rows
        request["op"], request["rows"] = "enqueue", count
        write = self.write(f"enqueue_many({count} rows)", request, payload)
        if len(payload.pieces) > 1 and not self._describes_elements:
            # Each has one row. See `put` in rows.lua.
            pack = msgpack.Packer(use_bin_type=False).pack
            request["pieces"] = [pack(each) if len(each) == 2 else each for each in payload.pieces]
        return write

    def delayed_op(self, value: object, seconds: float) -> Call:
        write = self.enqueue_op(self._checked(value))
        write.request["delay"] = 1000 * seconds
        return write

    def delayed_many_op(self, values: object, seconds: float) -> Call | None:
        count, (payload, request) = self.check_many(values)
        request["delay"] = 1000 * seconds
        return self.enqueue_many_op((payload, request), count) if count else None

    async def enqueue_some(self, values: Sequence[object]) -> int:
        pieces: list[tuple[int, list[Bytes]]] = []
        request: Request = {"op": "enqueue", "some": True}
        nbytes = 0
        for value in values:
            try:
                parts = self._encode(value)
                nbytes += sum(map(len, parts))
                if pieces and nbytes > CHUNK:
                    break
                if self._describes_elements:
                    _extend(request, self._describe([self._schema.own(value)]))
            except Exception:
                if not pieces:
                    raise
                break  # that value comes first in the next call, and fails
            pieces.append((1, parts))
            if nbytes >= CHUNK:
                break
        request["rows"] = len(pieces)
        return await self.send(self._enqueue(request, Payload(self.label, pieces)), None) or 1

    def read_op(self) -> Read:
        return Read(self, "dequeue()", {"op": "dequeue", "want": 1, "least": 1}, self._decoders.one)

    def dequeue_many_op(self, method: str, count: int, small: bool, linger: float | None) -> Read:
        request = counted_read(self, {"op": "dequeue"}, count, small, linger, self._rows.most_rows)
        return Read(self, f"{method}({count})", request, self._decoders.many)

    def borrow_op(self, terms: LoanTerms) -> Borrow:
        return borrow(self, {"op": "dequeue"}, terms, self._rows.most_rows, self._decoders)

    def join_op(self) -> _Join:
        return _Join(self)

    def dead_letters(self, wrap: Callable[[QueueStorage], AnyQueue]) -> AnyQueue:
        ended = self.session.ended
        if self._letters is None or (self._letters.session.ended and not ended):
            self._letters = _DeadLetters(self)
            if ended is not None:
                self._letters.session.end(ended)
        front = self._letters.get_front(wrap)
        vars(front)["_queue"] = self.front()  # its ticks notice the holders that have died
        return front

    def session_ended(self, verdict: Verdict) -> None:
        super().session_ended(verdict)
        if self._letters is not None and verdict.code in (Code.RESET, Code.DELETED):
            self._letters.session.end(verdict)


class StoredPriorityQueue(StoredQueue):
    settings_type = PrioritySettings

    @classmethod
    def require_storable(cls, settings: QueueSettings) -> None:
        super().require_storable(settings)
        priority = settings.schema.components[0]
        if not priority.by_reference and priority.dtype.kind not in priorities.NUMERIC_KINDS:
            raise InvalidArgumentError(
                f"{priority.label} is {priority.dtype_name}; {priorities.RULE}"
            )

    def prepare(self) -> None:
        super().prepare()
        self._describes_elements = self.has_costly_entries = True

    def _describe(self, elements: list[Any]) -> Request:
        found = map(self.settings.schema.priority_of, elements)
        encoded = [priorities.encode_priority(self.label, each) for each in found]
        return {**super()._describe(elements), "priorities": encoded}


class _DeadLetters(StoredQueue):
    """A grant is a list of `[position, piece, attempts, reason]`. A batch is a list of letters."""

    def __init__(self, queue: StoredQueue) -> None:
        names, session = queue.settings.names, queue.session
        options = {"name": f"{names.name} dead letters", "shared_name": names.shared_name}
        settings = QueueSettings("FIFOQueue", None, None, None, options)
        keys = session.keys.of_dead_letters()
        super().__init__(settings, queue.client, session.connection, keys, {})
        self._queue = queue

    def _encode(self, value: object) -> list[Bytes]:
        raise InvalidArgumentError(
            f"{self.label}: on Redis or SQLite, only its queue can write to it"
        )

    def check_many(self, values: object) -> tuple[int, _Checked]:
        return 0, self._checked(values)

    def element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self.batch(held, data, sizes)[0]

    def batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        letters = []
        for (_, piece, attempts, reason, *_), rows in zip(held, separate(data, sizes), strict=True):
            for row in separate(rows, [len(rows) // piece[0]] * piece[0]):
                value = self._queue.element(held, row, [len(row)])
                letters.append(DeadLetter(value, attempts, reason.decode("utf-8", "replace")))
        return letters

    def dead_letters(self, wrap: Callable[[QueueStorage], AnyQueue]) -> AnyQueue:
        return self.get_front(wrap)  # nothing dies twice

"""The stored queues, and their dead letters."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import msgpack

from aioflow._base.errors import InvalidArgumentError
from aioflow._base.statistics import Statistics
from aioflow._objects.front import Storage
from aioflow._objects.queue import AnyQueue, DeadLetter, QueueFront, QueueStorage, WrapQueue
from aioflow._objects.queue_settings import PrioritySettings, QueueSettings
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec import priorities
from aioflow._stored.codec.entries import Entry
from aioflow._stored.codec.payloads import Payload, Piece, separate, split
from aioflow._stored.codec.values import Bytes, encode_key
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.calls import StoredCalls
from aioflow._stored.objects.reads import Borrow, Decoder, Decoders, Read, borrow, counted_read
from aioflow._stored.objects.writes import Checked, ElementWrites
from aioflow._waiting.seam import LoanTerms


def _pieces(held: list[Any]) -> list[Piece]:
    return [entry[1] for entry in held]


class _Join(Call):
    def __init__(self, stored: StoredCalls) -> None:
        super().__init__(stored.session, "join()", {"op": "join"})
        self._stored = stored
        stored.address(self)

    def commit(self) -> None:
        assert self.verdict is not None
        was_reset = self.verdict.code is Code.RESET and self._stored.closure.reason is None
        if self.verdict.code is not Code.OK and not was_reset:
            raise self._stored.error(self, self.verdict)


class QueueCalls(ElementWrites, QueueStorage):
    """A grant is a list of `[position, piece, ...]`."""

    settings: QueueSettings
    statistics_type = Statistics

    def prepare(self) -> None:
        super().prepare()
        self.check = self._checked
        self._describes_elements = self.settings.is_unique
        self._ttl_ms = self.settings.options.get("ttl_ms")
        self.has_costly_entries = self.settings.is_unique or self._ttl_ms is not None
        self._decoders = Decoders(
            *(Decoder(_pieces, f) for f in (self.element, self.batch, self._each))
        )
        self.counts_attempts = self.settings.options["max_attempts"] is not None

    def check_many(self, values: object) -> tuple[int, Checked]:
        blocks = self._schema.check_many(values)
        count = len(blocks[0])
        if not self._describes_elements:
            return count, (Payload(self.label, self._rows.encode_many(blocks) if count else []), {})
        pieces = [(1, self._rows.encode(cells)) for cells in zip(*blocks, strict=True)]
        return count, (Payload(self.label, pieces), self._describe(self._schema.rows(blocks)))

    def _describe(self, elements: list[Any]) -> Request:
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

    def enqueue_many_op(self, rows: Checked, count: int) -> Call:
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

    def read_op(self) -> Read:
        return Read(self, "dequeue()", {"op": "dequeue", "want": 1, "least": 1}, self._decoders.one)

    def dequeue_many_op(self, method: str, count: int, small: bool, linger: float | None) -> Read:
        request = counted_read(self, {"op": "dequeue"}, count, small, linger, self._rows.most_rows)
        return Read(self, f"{method}({count})", request, self._decoders.many)

    def borrow_op(self, terms: LoanTerms) -> Borrow:
        return borrow(self, {"op": "dequeue"}, terms, self._rows.most_rows, self._decoders)

    def join_op(self) -> _Join:
        return _Join(self)


class StoredQueue(QueueCalls, StoredObject):
    settings_type: ClassVar[Callable[..., QueueSettings]] = QueueSettings
    front_type = QueueFront
    _letters: "_DeadLetters | None" = None

    def feeds(self, source: Storage[Any]) -> bool:
        return self.is_same_object(source)

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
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


def letters_settings(queue: QueueSettings) -> QueueSettings:
    options = {"name": f"{queue.names.name} dead letters", "shared_name": queue.names.shared_name}
    settings = QueueSettings("FIFOQueue", None, None, None, options)
    settings.names.is_shared = queue.names.is_shared
    return settings


class LetterCalls(QueueCalls):
    """A grant is a list of `[position, piece, attempts, reason]`. A batch is a list of letters."""

    _queue: QueueCalls

    def _encode(self, value: object) -> list[Bytes]:
        raise InvalidArgumentError(
            f"{self.label}: on Redis or SQLite, only its queue can write to it"
        )

    def check_many(self, values: object) -> tuple[int, Checked]:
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


class _DeadLetters(LetterCalls, StoredQueue):
    def __init__(self, queue: StoredQueue) -> None:
        settings, session = letters_settings(queue.settings), queue.session
        keys = session.keys.of_dead_letters()
        super().__init__(settings, queue.client, session.connection, keys, {})
        self._queue = queue

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        return self.get_front(wrap)  # nothing dies twice

"""The stored FIFO queue, and its dead letters."""

from collections.abc import Callable
from typing import Any

from aioflow._base.errors import InvalidArgumentError
from aioflow._base.statistics import Statistics
from aioflow._objects.queue import AnyQueue, DeadLetter, QueueFront, QueueSettings, QueueStorage
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec.payloads import Payload, Piece, separate
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import Bytes
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.reads import Borrow, Decoder, Read, counted_read
from aioflow._waiting.seam import LoanTerms


def _pieces(held: list[Any]) -> list[Piece]:
    return [entry[1] for entry in held]


class _Join(Call):
    def __init__(self, stored: StoredObject) -> None:
        super().__init__(stored.session, "join()", {"op": "join"})
        self._stored = stored

    def commit(self) -> None:
        assert self.verdict is not None
        if self.verdict.code not in (Code.OK, Code.RESET):
            raise self._stored.error(self, self.verdict)


class StoredQueue(StoredObject, QueueStorage):
    """A grant is a list of `[position, piece, ...]`."""

    settings: QueueSettings
    settings_type, front_type, statistics_type = QueueSettings, QueueFront, Statistics
    _letters: "_DeadLetters | None" = None

    def prepare(self) -> None:
        self._schema, self.check = self.settings.schema, self._payload
        self._rows = Rows(self.label, self._schema.components, self.client.types)
        self._one, self._many = Decoder(_pieces, self.element), Decoder(_pieces, self.batch)
        self.counts_attempts = self.settings.options["max_attempts"] is not None

    def _payload(self, value: object) -> Payload:
        cells = self._schema.check(value) if self._schema.typed else [value]
        return Payload(self.label, [(1, self._rows.encode(cells))])

    def check_many(self, values: object) -> tuple[int, Payload]:
        blocks = self._schema.check_many(values)
        count = len(blocks[0])
        return count, Payload(self.label, self._rows.encode_many(blocks) if count else [])

    def element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self._schema.pack(self._rows.decode(data))

    def batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        blocks = self._rows.decode_many(data, sizes, sum(piece[0] for piece in _pieces(held)))
        return self._schema.pack(blocks) if self._schema.typed else blocks[0].tolist()

    def enqueue_op(self, row: Payload) -> Call:
        return self.write("enqueue()", {"op": "enqueue", "rows": 1}, row)

    def enqueue_many_op(self, rows: Payload, count: int) -> Call:
        return self.write(f"enqueue_many({count} rows)", {"op": "enqueue", "rows": count}, rows)

    def read_op(self) -> Read:
        return Read(self, "dequeue()", {"op": "dequeue", "want": 1, "least": 1}, self._one)

    def dequeue_many_op(self, method: str, count: int, small: bool, linger: float | None) -> Read:
        return Read(self, f"{method}({count})", self._request(count, small, linger), self._many)

    def borrow_op(self, terms: LoanTerms) -> Borrow:
        request = self._request(terms.rows or 1, True, terms.linger)
        return Borrow(self, request, self._many if terms.rows else self._one, terms)

    def _request(self, count: int, small: bool, linger: float | None) -> Request:
        return counted_read(self, {"op": "dequeue"}, count, small, linger, self._rows.most_rows)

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


class _DeadLetters(StoredQueue):
    """A grant is a list of `[position, piece, attempts, reason]`. A batch is a list of letters."""

    def __init__(self, queue: StoredQueue) -> None:
        names, session = queue.settings.names, queue.session
        options = {"name": f"{names.name} dead letters", "shared_name": names.shared_name}
        settings = QueueSettings("FIFOQueue", None, None, None, options)
        keys = session.keys.of_dead_letters()
        super().__init__(settings, queue.client, session.connection, keys, {})
        self._queue = queue

    def _payload(self, value: object) -> Payload:
        raise InvalidArgumentError(f"{self.label}: on Redis, only its queue can write to it")

    def check_many(self, values: object) -> tuple[int, Payload]:
        return 0, self._payload(values)

    def element(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        return self.batch(held, data, sizes)[0]

    def batch(self, held: list[Any], data: Bytes, sizes: list[int]) -> Any:
        letters = []
        for (_, piece, attempts, reason), rows in zip(held, separate(data, sizes), strict=True):
            for row in separate(rows, [len(rows) // piece[0]] * piece[0]):
                value = self._queue.element(held, row, [len(row)])
                letters.append(DeadLetter(value, attempts, reason.decode("utf-8", "replace")))
        return letters

    def dead_letters(self, wrap: Callable[[QueueStorage], AnyQueue]) -> AnyQueue:
        return self.get_front(wrap)  # nothing dies twice

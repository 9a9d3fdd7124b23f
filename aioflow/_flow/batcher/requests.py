"""A batcher's queue: a FIFO queue from which a caller can take its request back."""

from collections import OrderedDict
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from aioflow._contract.statistics import Statistics
from aioflow._elements.schema import Schema
from aioflow._local.queue.buffers import Buffer
from aioflow._local.queue.rules import Queue
from aioflow._waiting.line import Line, Waiter


class Request(Waiter):
    """A row of input, and the call that waits for its answer."""

    call = "submit()"
    value: Any = None
    result: Any = None
    arrived = 0.0


class _Withdrawable(Buffer):
    def __init__(self, label: str) -> None:
        super().__init__(Schema(label, None, None))
        rows: OrderedDict[Request, None] = OrderedDict()
        self.rows = rows
        self.push, self.pop = rows.setdefault, lambda: rows.popitem(False)[0]

    def pop_many(self, count: int) -> Any:
        return [request for request, _ in map(self.rows.popitem, repeat(False, count))]


class Requests(Queue[Request, list[Request]]):
    """Its readers are the batcher's workers. Callers wait for their results in `answers`."""

    def __init__(self, name: str | None, capacity: int | None) -> None:
        super().__init__(name, None, "", kind="Batcher")
        buffer = _Withdrawable(self._label)
        self._rows = buffer.rows
        self._open(capacity, buffer)
        self.answers: Line[Request] = Line(in_order=True)

    def still_wanted(self, batch: list[Request]) -> list[Request]:
        waiting = self.answers.waiting
        return [request for request in batch if request in waiting and not request.is_cancelled()]

    def abort(self, error: BaseException) -> None:
        """Fail every call that has no answer yet."""
        self.close_nowait(error=error)
        for request in list(self.answers.waiting):
            self.answers.fail(request, self._closure.cancelled_write())

    def statistics_nowait(self) -> Statistics:
        counts = super().statistics_nowait()
        return replace(counts, size=self._size, waiting_readers=self.answers.count())

    def _lines(self) -> tuple[Line[Any], ...]:
        return self._writers, self.answers

    def _state(self) -> str:
        return str(self.statistics_nowait())

    def withdraw(self, request: Request) -> None:
        """Remove a request if its batch has not started."""
        if request not in self._rows:
            return
        was_oldest = self._oldest_spare() is request
        del self._rows[request]
        self._size -= 1
        readers = self._readers
        if self._spare() < 0:
            readers.revoke(next(reversed(readers.woken)))
            was_oldest = True
        if was_oldest:  # linger from the oldest request that is left
            for read in readers.waiting:
                read.stop_lingering()
                read.least = read.want if read.linger else 1
        self._settle()

    def _oldest_spare(self) -> Request | None:
        return next(islice(self._rows, self._readers.held, None), None)

    def _linger_start(self, now: float) -> float:
        oldest = self._oldest_spare()
        return now if oldest is None else oldest.arrived

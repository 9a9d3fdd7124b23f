"""Where a queue keeps its rows. A buffer knows their order, and nothing of waiting or capacity."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aioflow._base import arguments
from aioflow._elements.schema import Schema
from aioflow._memory.queue.packing import Packer


class Returned(NamedTuple):
    place: int
    element: Any
    attempts: int = 0
    """How many of its leases have failed, if the queue counts them."""


class Borrowed(NamedTuple):
    """Rows that have left a buffer and may come back."""

    rows: int
    again: list[Returned]
    """Those that had been returned before."""
    first_place: int
    """The place of the first of the others. They are numbered as they leave."""
    taken: Any
    """The others, as `Buffer.take` gave them."""


class Buffer:
    """Holds objects as they are, and typed elements as rows that are packed when they are checked.

    Rows that were borrowed and came back wait in `returned`, a heap by their old places, ahead of
    all the others. `push`, `pop` and `take` know nothing of them.
    """

    gathers = True
    """Whether the next rows out are known in advance, so that a waiting reader can gather them."""
    push: Callable[[Any], object]
    pop: Callable[[], Any]

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._packer = Packer(schema)
        self.check: Callable[[Any], Any] | None = self._packed if schema.typed else None
        """Turns a caller's value into what `push` takes; None if it takes the value itself."""
        self.returned: list[Returned] = []
        self._places = 0

    def _packed(self, value: object) -> Any:
        return self._packer.pack(self.schema.check(value))

    def _unpacking(self, pop_row: Callable[[], Any]) -> Callable[[], Any]:
        unpack = self._packer.unpack
        return (lambda: unpack(pop_row())) if self.schema.typed else pop_row

    def check_many(self, values: object) -> tuple[int, Any]:
        """Return the number of rows in a caller's batch, and what `extend` takes."""
        if self.schema.typed:
            rows = self._packer.pack_many(self.schema.check_many(values))
        else:
            rows = arguments.listed(f"{self.schema.label}: a batch", values)
        return len(rows), rows

    def extend(self, rows: object, start: int, stop: int) -> None:
        raise NotImplementedError

    def take(self, count: int) -> Any:
        """Remove the next rows, in a form that `elements` and `batch` take."""
        raise NotImplementedError

    def elements(self, taken: Any) -> list[Any]:
        return list(map(self._packer.unpack, taken) if self.schema.typed else taken)

    def batch(self, taken: Any) -> Any:
        """Return a copy of taken rows, as a batch."""
        return self._packer.unpack_many(taken) if self.schema.typed else list(taken)

    def pop_returned(self) -> Any:
        return heapq.heappop(self.returned).element

    def pop_many(self, count: int) -> Any:
        borrowed = self.borrow(count)
        try:
            return self.copy_batch(borrowed)
        except MemoryError:  # padding can make a batch far larger than its rows
            self.restore(borrowed)
            raise

    def borrow(self, count: int) -> Borrowed:
        again: list[Returned] = []
        while self.returned and len(again) < count:
            again.append(heapq.heappop(self.returned))
        first_place = self._places
        self._places += count - len(again)
        return Borrowed(count, again, first_place, self.take(count - len(again)))

    def restore(self, borrowed: Borrowed) -> None:
        self.take_back(self.rows_of(borrowed))

    def rows_of(self, borrowed: Borrowed) -> list[Returned]:
        fresh = enumerate(self.elements(borrowed.taken), borrowed.first_place)
        return [*borrowed.again, *itertools.starmap(Returned, fresh)]

    def take_back(self, rows: Iterable[Returned]) -> None:
        for row in rows:
            heapq.heappush(self.returned, row)

    def borrowable_together(self, most: int) -> int:
        """Count the next rows, up to `most`, that may share a lease: a failed one goes alone."""
        front: list[Returned] = []
        while self.returned and len(front) < most and not self.returned[0].attempts:
            front.append(heapq.heappop(self.returned))
        count = max(1, len(front)) if self.returned else most
        self.take_back(front)
        return count

    def drop(self, count: int, after: int) -> None:
        """Remove the `count` oldest rows but for the first `after`."""
        if len(self.returned) > after:
            kept = self.borrow(after)
            self.borrow(count)
            self.restore(kept)
            return
        missing, first_place = after - len(self.returned), self._places
        if missing:  # set them aside once, however many drops follow
            self._places += missing
            self.restore(Borrowed(missing, [], first_place, self.take(missing)))
        self.take(count)

    def copy_batch(self, borrowed: Borrowed) -> Any:
        if not borrowed.again:
            return self.batch(borrowed.taken)
        return self.schema.stack(
            [row.element for row in borrowed.again] + self.elements(borrowed.taken)
        )

    def copy_one(self, borrowed: Borrowed) -> Any:
        return self.schema.own(
            borrowed.again[0].element if borrowed.again else self.elements(borrowed.taken)[0]
        )


class DequeBuffer(Buffer):
    """First in, first out."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.rows: deque[Any] = deque()
        self.push, self.pop = self.rows.append, self._unpacking(self.rows.popleft)

    def extend(self, rows: Any, start: int, stop: int) -> None:
        self.rows.extend(rows[start:stop])

    def take(self, count: int) -> Any:
        pop = self.rows.popleft
        return [pop() for _ in range(count)]


class SharedElementBuffer(DequeBuffer):
    """A subscription's. Its elements come checked and frozen, and other buffers hold them too."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.pop = self.rows.popleft

    def elements(self, taken: Any) -> list[Any]:
        return list(taken)

    def batch(self, taken: Any) -> Any:
        return self.schema.stack(taken)

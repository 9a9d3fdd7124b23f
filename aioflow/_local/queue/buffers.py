"""Where a queue keeps its rows. A buffer knows their order, and nothing of waiting or capacity."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aioflow._elements.ranking import check_rank
from aioflow._elements.schema import Schema


class Returned(NamedTuple):
    place: int
    element: Any
    attempts: int = 0
    """How many of its leases have failed, if the queue counts them."""


class Lent(NamedTuple):
    """Rows that have left a buffer and may come back."""

    rows: int
    again: list[Returned]
    """Those that had been returned before."""
    first_place: int
    """The place of the first of the others. They are numbered as they leave."""
    taken: Any
    """The others, as `Buffer.take` gave them."""


class Buffer:
    """Holds whole elements, as copies made when they are checked.

    Rows that were lent and came back wait in `returned`, a heap by their old places, ahead of all
    the others. `push`, `pop` and `take` know nothing of them.
    """

    gathers = True
    """Whether the next rows out are known in advance, so that a waiting reader can gather them."""
    push: Callable[[Any], object]
    pop: Callable[[], Any]

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.check: Callable[[Any], Any] | None = schema.own if schema.typed else None
        """Turns a caller's value into what `push` takes; None if it takes the value itself."""
        self.returned: list[Returned] = []
        self._places = 0

    def check_many(self, values: Any) -> tuple[int, Any]:
        """Return the number of rows in a caller's batch, and what `extend` takes."""
        rows = self.schema.split(values)
        return len(rows), rows

    def extend(self, rows: Any, start: int, stop: int) -> None:
        for row in rows[start:stop]:
            self.push(row)

    def take(self, count: int) -> Any:
        """Remove the next rows, in a form that `elements` and `batch` take."""
        pop = self.pop
        return [pop() for _ in range(count)]

    def elements(self, taken: Any) -> list[Any]:
        return list(taken)

    def batch(self, taken: Any) -> Any:
        """Return a copy of taken rows, as a batch."""
        return self.schema.stack(self.elements(taken))

    def pop_returned(self) -> Any:
        return heapq.heappop(self.returned).element

    def pop_many(self, count: int) -> Any:
        lent = self.lend(count)
        try:
            return self.copy_batch(lent)
        except MemoryError:  # padding can make a batch far larger than its rows
            self.restore(lent)
            raise

    def lend(self, count: int) -> Lent:
        again = [heapq.heappop(self.returned) for _ in range(min(count, len(self.returned)))]
        first_place = self._places
        self._places += count - len(again)
        return Lent(count, again, first_place, self.take(count - len(again)))

    def restore(self, lent: Lent) -> None:
        self.take_back(self.rows_of(lent))

    def rows_of(self, lent: Lent) -> list[Returned]:
        fresh = enumerate(self.elements(lent.taken), lent.first_place)
        return [*lent.again, *itertools.starmap(Returned, fresh)]

    def take_back(self, rows: Iterable[Returned]) -> None:
        for row in rows:
            heapq.heappush(self.returned, row)

    def leasable_together(self, most: int) -> int:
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
            kept = self.lend(after)
            self.lend(count)
            self.restore(kept)
            return
        missing, first_place = after - len(self.returned), self._places
        if missing:  # set them aside once, however many drops follow
            self._places += missing
            self.restore(Lent(missing, [], first_place, self.take(missing)))
        self.take(count)

    def copy_batch(self, lent: Lent) -> Any:
        if not lent.again:
            return self.batch(lent.taken)
        return self.schema.stack([row.element for row in lent.again] + self.elements(lent.taken))

    def copy_one(self, lent: Lent) -> Any:
        return self.schema.own(
            lent.again[0].element if lent.again else self.elements(lent.taken)[0]
        )


class DequeBuffer(Buffer):
    """First in, first out."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._rows: deque[Any] = deque()
        self.push, self.pop = self._rows.append, self._rows.popleft

    def extend(self, rows: Any, start: int, stop: int) -> None:
        self._rows.extend(rows[start:stop])


class HeapBuffer(Buffer):
    """Smallest first component first, ties in order of arrival."""

    gathers = False

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        heap: list[tuple[Any, int, Any]] = []
        arrivals = itertools.count()
        self._heap = heap
        self.check = lambda value: _ranked(schema, heap, [schema.own(value)])[0]
        self.push = lambda row: heapq.heappush(heap, (row[0], next(arrivals), row[1]))
        self.pop = lambda: heapq.heappop(heap)[2]

    def check_many(self, values: Any) -> tuple[int, Any]:
        count, rows = super().check_many(values)
        return count, _ranked(self.schema, self._heap, rows)

    def take(self, count: int) -> Any:
        return [heapq.heappop(self._heap) for _ in range(count)]

    def elements(self, taken: Any) -> list[Any]:
        return [entry[2] for entry in taken]

    def restore(self, lent: Lent) -> None:
        """A row's place is its rank, so a more urgent one that came meanwhile stays ahead."""
        for entry in lent.taken:
            heapq.heappush(self._heap, entry)


def _ranked(schema: Schema, heap: list[Any], rows: list[Any]) -> list[tuple[Any, Any]]:
    """Pair rows with their ranks, which must compare with those in the heap."""
    peer = next((entry[0] for entry in heap[:1]), None)  # another thread may empty the heap
    pairs = []
    for row in rows:
        if schema.typed:
            priority = schema.unpack(row)[0]
        else:
            priority = row[0] if isinstance(row, tuple | list) and row else row
        peer = check_rank(f"{schema.label}: priority", priority, peer)
        pairs.append((peer, row))
    return pairs


class ShuffleBuffer(Buffer):
    """Each row is equally likely to come out next."""

    gathers = False

    def __init__(self, schema: Schema, seed: int | None) -> None:
        super().__init__(schema)
        rows: list[Any] = []
        draw = random.Random(seed).randrange

        def pop() -> Any:
            place = draw(len(rows))
            rows[place], rows[-1] = rows[-1], rows[place]
            return rows.pop()

        self.push, self.pop = rows.append, pop

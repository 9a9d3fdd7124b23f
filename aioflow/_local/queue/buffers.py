"""Where a queue keeps its rows. A buffer knows their order, and nothing of waiting or capacity."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable
from typing import Any

from aioflow._elements.ranking import check_rank
from aioflow._elements.schema import Schema


class Buffer:
    """Holds whole elements, as copies made when they are checked."""

    gathers = True
    """Whether the next rows out are known in advance, so that a waiting reader can gather them."""
    push: Callable[[Any], object]
    pop: Callable[[], Any]

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.check: Callable[[Any], Any] | None = schema.own if schema.typed else None
        """Turns a caller's value into what `push` takes; None if it takes the value itself."""

    def check_many(self, values: Any) -> tuple[int, Any]:
        """Return the number of rows in a caller's batch, and what `extend` takes."""
        rows = self.schema.split(values)
        return len(rows), rows

    def extend(self, rows: Any, start: int, stop: int) -> None:
        for row in rows[start:stop]:
            self.push(row)

    def take(self, count: int) -> Any:
        """Remove the next rows, in a form that `restore` takes."""
        pop = self.pop
        return [pop() for _ in range(count)]

    def restore(self, taken: Any) -> None:
        """Put taken rows back, to come out next."""
        raise NotImplementedError

    def batch(self, taken: Any) -> Any:
        """Return a copy of taken rows, as a batch."""
        return self.schema.stack(taken)

    def element(self, taken: Any) -> Any:
        """Return a copy of the first taken row."""
        return self.schema.own(taken[0])

    def pop_many(self, count: int) -> Any:
        taken = self.take(count)
        try:
            return self.batch(taken)
        except MemoryError:  # padding can make a batch far larger than its rows
            self.restore(taken)
            raise


class DequeBuffer(Buffer):
    """First in, first out."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._rows: deque[Any] = deque()
        self.push, self.pop = self._rows.append, self._rows.popleft

    def extend(self, rows: Any, start: int, stop: int) -> None:
        self._rows.extend(rows[start:stop])

    def restore(self, taken: Any) -> None:
        self._rows.extendleft(reversed(taken))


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

    def restore(self, taken: Any) -> None:
        for entry in taken:
            heapq.heappush(self._heap, entry)

    def batch(self, taken: Any) -> Any:
        return self.schema.stack([entry[2] for entry in taken])

    def element(self, taken: Any) -> Any:
        return self.schema.own(taken[0][2])


def _ranked(schema: Schema, heap: list[Any], rows: list[Any]) -> list[tuple[Any, Any]]:
    """Pair rows with their ranks, which must compare with those in the heap."""
    peer = heap[0][0] if heap else None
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
        returned: list[Any] = []
        draw = random.Random(seed).randrange

        def pop() -> Any:
            if returned:
                return returned.pop()
            place = draw(len(rows))
            rows[place], rows[-1] = rows[-1], rows[place]
            return rows.pop()

        self._returned = returned
        self.push, self.pop = rows.append, pop

    def restore(self, taken: Any) -> None:
        self._returned.extend(reversed(taken))

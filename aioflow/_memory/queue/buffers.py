"""Where a queue keeps its rows. A buffer knows their order, and nothing of waiting or capacity."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aioflow._base import arguments
from aioflow._elements.schema import Schema
from aioflow._memory.queue.entries import Entry, EntryHeap
from aioflow._memory.queue.packing import Packer


class Borrowed(NamedTuple):
    """Rows that have left a buffer and may come back."""

    rows: int
    entries: list[Entry]
    first_number: int
    """The number of the first of the plain rows, which come after the entries."""
    taken: Any
    """The plain rows, as `Buffer.take` gave them."""


class Buffer:
    """Holds objects as they are, and typed elements as rows that are packed when they are checked.

    Most rows are *plain*: `push`, `pop`, `extend` and `take` know only those. One that was delayed,
    has come back, can expire or has a key is an `Entry`. `borrow` merges the two sorts.

    Plain rows are numbered as they are borrowed. An entry's rank is the number of the plain row
    that it was, or that it goes before.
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
        self.entries = EntryHeap()
        self.must_merge = False
        """Whether reads must use `borrow`: it has entries, or one is to come among its rows."""
        self._next_number = self._highest_rank = self._next_arrival = 0

    # Plain rows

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
            rows = self._listed(values)
        return len(rows), rows

    def _listed(self, values: object) -> list[Any]:
        return arguments.listed(f"{self.schema.label}: a batch", values)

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

    # Entries

    def own_elements(self, values: object) -> list[Any]:
        """Return checked copies of the elements in a caller's batch."""
        schema = self.schema
        return schema.rows(schema.check_many(values)) if schema.typed else self._listed(values)

    def new_entries(self, elements: list[Any]) -> list[Entry]:
        return list(map(Entry, elements))

    def give_places(self, entries: list[Entry], size: int) -> None:
        """Place new entries behind the `size` rows that it has, whenever they are to go in."""
        rank = self._highest_rank = self._next_number + size - len(self.entries)
        for arrival, entry in enumerate(entries, self._next_arrival):
            entry.rank, entry.arrival = rank, arrival
        self._next_arrival += len(entries)
        self._review()

    def add(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.entries.push(entry)
        self._review()

    def add_delayed(self, entries: list[Entry]) -> None:
        """As `add`, for entries whose time has come."""
        self.add(entries)

    def remove(self, entries: list[Entry]) -> None:
        self.entries.remove(entries)
        self._review()

    def _review(self) -> None:
        self.must_merge = bool(self.entries) or self._next_number < self._highest_rank

    def _comes_first(self, entry: Entry) -> bool:
        """Whether an entry goes before all the plain rows."""
        return bool(entry.rank <= self._next_number)

    def _as_entries(self, first_number: int, taken: Any) -> list[Entry]:
        numbered = enumerate(self.elements(taken), first_number)
        return [Entry(element, number, math.inf) for number, element in numbered]

    # Both sorts

    def pop_merged(self) -> Any:
        return self.entries_of(self.borrow(1))[0].element

    def pop_many(self, count: int) -> Any:
        if self.must_merge or self.schema.typed:
            return self.batch_or_restore(self.borrow(count))
        return self.batch(self.take(count))

    def batch_or_restore(self, borrowed: Borrowed) -> Any:
        try:
            return self.copy_batch(borrowed)
        except MemoryError:  # padding can make a batch far larger than its rows
            self.restore(borrowed)
            raise

    def borrow(self, count: int) -> Borrowed:
        if not self.must_merge:
            return Borrowed(count, [], *self._take_numbered(count))
        entries: list[Entry] = []
        while self.entries and len(entries) < count:
            if self._comes_first(self.entries.first()):
                entries.append(self.entries.pop())
            else:
                entries += self._as_entries(*self._take_numbered(1))
        borrowed = Borrowed(count, entries, *self._take_numbered(count - len(entries)))
        self._review()
        return borrowed

    def _take_numbered(self, count: int) -> tuple[int, Any]:
        self._next_number += count
        return self._next_number - count, self.take(count)

    def restore(self, borrowed: Borrowed) -> None:
        self.add(self.entries_of(borrowed))

    def entries_of(self, borrowed: Borrowed) -> list[Entry]:
        if len(borrowed.entries) == borrowed.rows:
            return borrowed.entries
        return borrowed.entries + self._as_entries(borrowed.first_number, borrowed.taken)

    def borrowable_together(self, most: int) -> int:
        """Count the next rows, up to `most`, that may share a lease: a failed one goes alone."""
        if most == 1 or not self.entries:
            return most
        front: list[Entry] = []
        while self.entries and len(front) < most and not (front and front[-1].attempts):
            front += self.borrow(1).entries
        count = max(1, len(front) - 1) if front[-1].attempts else most
        self.add(front)
        return count

    def drop(self, count: int, after: int) -> list[Entry]:
        """Remove the `count` oldest rows but for the first `after`. Return any entries."""
        if len(self.entries) > after or self._next_number < self._highest_rank:
            kept, dropped = self.borrow(after), self.borrow(count)
            self.restore(kept)
            return dropped.entries
        if missing := after - len(self.entries):  # set them aside once, however many drops follow
            self.add(self._as_entries(*self._take_numbered(missing)))
        self.take(count)
        return []

    def copy_batch(self, borrowed: Borrowed) -> Any:
        if not borrowed.entries:
            return self.batch(borrowed.taken)
        return self.schema.stack([entry.element for entry in self.entries_of(borrowed)])

    def copy_one(self, borrowed: Borrowed) -> Any:
        entries = borrowed.entries
        return self.schema.own(entries[0].element if entries else self.elements(borrowed.taken)[0])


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

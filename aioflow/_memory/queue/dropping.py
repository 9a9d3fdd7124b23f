"""A queue that drops rows when it is full."""

from collections.abc import Callable
from functools import partial

from aioflow._memory.queue.entries import Entry
from aioflow._memory.queue.storage import MemoryQueue


class DroppingQueue(MemoryQueue):
    """No writer waits. Its rows arrive one after another, and each finds room or makes some."""

    def put(self, row: object, is_fast: bool = False) -> None:
        if self.delayed and not is_fast:
            self.run_due_timers()
        if is_fast or self._free() > 0 or self._drop_oldest(1):
            super().put(row, is_fast)
        else:
            self.count_refused(1)
            self.settle()

    def put_many(self, rows: object, start: int, stop: int) -> None:
        self._put_in_turn(partial(super().put_many, rows), start, stop, are_delayed=False)

    def put_entries(self, entries: list[Entry], delay: float) -> None:
        def put(start: int, stop: int) -> None:
            self.admit(entries[start:stop], delay)

        self._put_in_turn(put, 0, len(entries), are_delayed=delay > 0)

    def _put_in_turn(
        self, put: Callable[[int, int], None], start: int, stop: int, are_delayed: bool
    ) -> None:
        """A batch's last rows push out its first ones, unless those are delayed."""
        if self.delayed:
            self.run_due_timers()
        while start < stop and (free := self._free()) > 0:
            end = min(stop, start + free)
            put(start, end)
            self.settle()
            start = end
        replaced = self._drop_oldest(stop - start)
        self.count_refused(stop - start - replaced)
        first = start if are_delayed else stop - replaced
        put(first, first + replaced)

    def _free(self) -> int:
        return self.bound - self.occupied()

    def _drop_oldest(self, most: int) -> int:
        """Drop rows that are not leased, delayed or reserved, and return how many."""
        oldest_go = self.settings.options["overflow"] == "drop_oldest" and not self.readers.waiting
        count = min(most, self.spare()) if oldest_go else 0
        if count:
            self.forget(self.buffer.drop(count, after=self.readers.held))
            self.size -= count
            self.dropped += count
        return count

"""A queue that drops rows when it is full."""

from aioflow._memory.queue.storage import MemoryQueue


class DroppingQueue(MemoryQueue):
    """No writer waits. Its rows arrive one after another, and each finds room or makes some."""

    def put(self, row: object, is_fast: bool = False) -> None:
        if is_fast or self._free() > 0 or self._drop_oldest(1):
            super().put(row, is_fast)
        else:
            self._drop_new(1)
            self.settle()

    def put_many(self, rows: object, start: int, stop: int) -> None:
        while start < stop and (free := self._free()) > 0:
            end = min(stop, start + free)
            super().put_many(rows, start, end)
            self.settle()
            start = end
        replaced = self._drop_oldest(stop - start)
        self._drop_new(stop - start - replaced)
        super().put_many(rows, stop - replaced, stop)

    def _free(self) -> int:
        return self.bound - self.occupied()

    def _drop_oldest(self, most: int) -> int:
        """Drop rows that are neither leased nor reserved, and return how many."""
        oldest_go = self.settings.options["overflow"] == "drop_oldest" and not self.readers.waiting
        count = min(most, self.spare()) if oldest_go else 0
        if count:
            self.buffer.drop(count, after=self.readers.held)
            self.size -= count
            self.dropped += count
        return count

    def _drop_new(self, count: int) -> None:
        self.total_in += count
        self.dropped += count

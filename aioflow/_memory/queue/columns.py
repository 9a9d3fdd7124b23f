"""The buffer of a FIFO queue with fixed shapes: numpy chunks, so that batches move as blocks."""

from collections import deque
from itertools import repeat, starmap
from typing import Any

import numpy as np

from aioflow._elements.casting import Array
from aioflow._elements.component import Component
from aioflow._elements.schema import Schema
from aioflow._memory.queue.buffers import Buffer, DequeBuffer
from aioflow._memory.queue.packing import ByteCells, fits_bytes

_SMALL_CHUNK = 1 << 12
_FIRST_KEPT, _MOST_KEPT = 1 << 16, 1 << 19
_LARGE_CHUNK = 1 << 20


class Column:
    """One component's rows, in a chain of chunks.

    Rows start at `_start` in the first chunk and end at `_fill` in the last. A new chunk is as
    large as the content, between 4 kB and 1 MB, and the last two that were read are kept for
    reuse. An empty column keeps at most 64 kB, or 512 kB if it is filled and emptied again and
    again.

    Once two reads in a row have had the same size, new chunks get that size instead. Such a read is
    then handed a whole chunk, so that its rows are copied only on their way in.
    """

    def __init__(self, component: Component) -> None:
        self._component = component
        row_bytes = max(1, component.row_bytes)
        self._least = max(1, _SMALL_CHUNK // row_bytes)
        self._kept = _FIRST_KEPT
        self._most = max(1, _LARGE_CHUNK // row_bytes)
        self._holds_objects = component.block_dtype.hasobject
        self._none = self._tail = component.empty(0)
        self._chunks: deque[Array] = deque()
        self._spare: list[Array] = []
        self._start = self._fill = self._end = self.size = 0
        self._last_read = self._usual_read = 0

    def _grow(self, incoming: int) -> None:
        if usual := self._usual_read:
            self._tail = self._component.empty(usual - self.size % usual)
        else:
            rows = min(max(self.size, incoming, self._least), self._most)
            reuse = self._spare and 2 * len(self._spare[-1]) >= rows
            self._tail = self._spare.pop() if reuse else self._component.empty(rows)
        self._end = len(self._tail)
        self._chunks.append(self._tail)
        self._fill = 0

    def push(self, cell: object) -> None:
        if self._fill == self._end:
            self._grow(1)
        self._tail[self._fill] = cell
        self._fill += 1
        self.size += 1

    def extend(self, block: Array, start: int, stop: int) -> None:
        usual = self._usual_read
        while start < stop:
            fill, end = self._fill, self._end
            if fill < end:
                step = stop - start if fill + stop - start < end else end - fill
                self._tail[fill : fill + step] = block[start : start + step]
                self._fill = fill + step
            elif usual and start + usual < stop and not self.size % usual:
                step = usual
                self._chunks.append(block[start : start + step].copy())  # then a tail follows
            else:
                step = 0
                self._grow(stop - start)
            self.size += step
            start += step

    def pop(self) -> Any:
        cell = self._component.copy(self._chunks[0][self._start])
        self._advance(1)
        return cell

    def take(self, count: int) -> Array:
        if not count:
            return self._component.empty(0)
        if len(self._chunks[0]) == count and not self._start:
            self.size -= count
            if not self.size:
                self._tail, self._fill, self._end = self._none, 0, 0
                self._spare.clear()
            return self._chunks.popleft()
        is_usual = count == self._last_read and self._least <= count <= self._most
        self._last_read, self._usual_read = count, count if is_usual else 0
        rows = self._chunks[0][self._start : self._start + count]
        if len(rows) == count:
            block = rows.copy()
            self._advance(count)
            return block
        block = self._component.empty(count)
        done = 0
        while done < count:
            rows = self._chunks[0][self._start : self._start + count - done]
            block[done : done + len(rows)] = rows
            done += len(rows)
            self._advance(len(rows))
        return block

    def _advance(self, count: int) -> None:
        """Drop rows from the first chunk."""
        head = self._chunks[0]
        if self._holds_objects:
            head[self._start : self._start + count] = None
        self._start += count
        self.size -= count
        if not self.size:
            self._start = self._fill = 0
            self._chunks.clear()
            self._spare.clear()
            if 0 < self._tail.nbytes <= self._kept:
                self._chunks.append(self._tail)
            else:
                self._tail, self._end = self._none, 0
                self._kept = min(2 * self._kept, _MOST_KEPT)
        elif self._start == len(head):
            self._spare[:-1] = ()  # fresh pages cost more than copying into them does
            self._spare.append(self._chunks.popleft())
            self._start = 0


class ColumnBuffer(Buffer):
    """First in, first out. Values are copied as they go in, straight from the caller's arrays."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        columns = self._columns = [Column(component) for component in schema.components]
        if schema.single:
            self.check = schema.components[0].check
            self.push, self.pop = columns[0].push, columns[0].pop
        else:
            self.check = schema.check
            self.push = lambda cells: list(map(Column.push, columns, cells))
            self.pop = lambda: schema.pack([column.pop() for column in columns])

    def check_many(self, values: object) -> tuple[int, Any]:
        blocks = self.schema.check_many(values)
        return len(blocks[0]), blocks

    def extend(self, rows: Any, start: int, stop: int) -> None:
        for place, column in enumerate(self._columns):
            column.extend(rows[place], start, stop)

    def take(self, count: int) -> Any:
        return [column.take(count) for column in self._columns]

    def elements(self, taken: Any) -> list[Any]:
        return self.schema.rows(taken)

    def batch(self, taken: Any) -> Any:
        return self.schema.pack([np.copy(block) for block in taken])

    def pop_many(self, count: int) -> Any:
        if self.must_merge:
            return super().pop_many(count)
        blocks = self.take(count)
        return blocks[0] if self.schema.single else self.schema.pack(blocks)


class SmallRowBuffer(ColumnBuffer):
    """For one numeric component whose rows are so small that numpy's cost per call dominates.

    Rows that come singly wait as `bytes`, behind those in the column.
    """

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        [component], [column] = schema.components, self._columns
        dtype, shape, ndarray = component.dtype, component.block_shape, np.ndarray
        singles: deque[bytes] = deque()
        cells = ByteCells(component)

        def check(value: object) -> Any:
            if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
                return value.tobytes()
            return cells.pack(component.check(value))

        def pop() -> Any:
            return column.pop() if column.size else cells.unpack(singles.popleft())

        self._component, self._singles, self._cells = component, singles, cells
        self.check, self.push, self.pop = check, singles.append, pop

    def _join_singles(self, count: int) -> Array:
        return self._cells.unpack_many(list(starmap(self._singles.popleft, repeat((), count))))

    def _move_singles(self) -> None:
        while count := min(len(self._singles), 256):
            self._columns[0].extend(self._join_singles(count), 0, count)

    def check_many(self, values: object) -> tuple[int, Any]:
        block = self._component.check_many(values)
        return len(block), block

    def extend(self, rows: Any, start: int, stop: int) -> None:
        if self._singles:
            self._move_singles()
        self._columns[0].extend(rows, start, stop)

    def pop_many(self, count: int) -> Any:
        column = self._columns[0]
        if column.size >= count and not self.must_merge:
            return column.take(count)
        return super().pop_many(count)

    def take(self, count: int) -> Any:
        column = self._columns[0]
        if column.size < count:
            if not column.size:
                return [self._join_singles(count).copy()]
            self._move_singles()
        return [column.take(count)]


def fifo_buffer(schema: Schema) -> Buffer:
    if not (schema.typed and schema.fixed):
        return DequeBuffer(schema)
    component = schema.components[0]
    # Below 64 bytes, a `bytes` object would take more memory than the row in it.
    small = schema.single and fits_bytes(component) and component.row_bytes >= 64
    return SmallRowBuffer(schema) if small else ColumnBuffer(schema)

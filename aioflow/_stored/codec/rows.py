"""Elements as stored rows: raw bytes where every row is equally long, else encoded values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow._elements.casting import Array
from aioflow._elements.component import Component
from aioflow._elements.user_types import UserTypes
from aioflow._stored.codec.payloads import MAX_PIECES, split
from aioflow._stored.codec.values import MAX_BYTES, Bytes, check_size, decode, encode, raw


class Rows:
    """Converts the cells of some components, row by row or as blocks."""

    def __init__(self, label: str, components: Sequence[Component], types: UserTypes) -> None:
        self._label, self._components, self._types = label, components, types
        self.is_raw = all(c.fixed and not c.dtype.hasobject for c in components)
        self._widths = [component.row_bytes for component in components]
        self._width = sum(self._widths)
        self.most_rows = MAX_BYTES // max(1, self._width) if self.is_raw else MAX_PIECES
        """How many one call may move."""

    def encode(self, cells: Sequence[Any]) -> list[Bytes]:
        """Return the bytes of one row of checked cells."""
        if not self.is_raw:
            return encode(self._label, cells[0] if len(cells) == 1 else list(cells), self._types)
        check_size(self._label, self._width)
        pairs = zip(self._components, cells, strict=True)
        return [raw(np.asarray(cell, component.dtype)) for component, cell in pairs]

    def encode_many(self, blocks: Sequence[Array]) -> list[tuple[int, list[Bytes]]]:
        """Return `(rows, bytes)` for each piece of a checked batch. Raw rows make one piece."""
        rows = len(blocks[0])
        if not self.is_raw:
            return [(1, self.encode(cells)) for cells in zip(*blocks, strict=True)]
        check_size(self._label, rows * self._width)
        if len(blocks) == 1:
            return [(rows, [raw(blocks[0])])]
        pairs = zip(blocks, self._widths, strict=True)
        columns = [np.frombuffer(raw(block), np.uint8).reshape(rows, n) for block, n in pairs]
        return [(rows, [raw(np.hstack(columns))])]

    def encode_each(self, block: Array) -> list[tuple[int, list[Bytes]]]:
        """As `encode_many` for one component, with a piece for each row."""
        pieces = self.encode_many([block])
        if not self.is_raw:
            return pieces
        return [(1, [row]) for row in split(pieces[0][1][0], [self._width] * len(block))]

    def decode(self, data: Bytes) -> list[Any]:
        """Return the reader's own cells of one row."""
        if self.is_raw:
            return [block[0] for block in self.decode_many(data, [len(data)], 1)]
        cells = decode(data, self._types, copy=True)
        if len(self._components) == 1 and self._components[0].by_reference:
            return [cells]
        cells = [cells] if len(self._components) == 1 else cells
        checked = (c.check(cell) for c, cell in zip(self._components, cells, strict=True))
        pairs = zip(self._components, checked, strict=True)
        return [cell if c.by_reference or np.ndim(cell) else c.copy(cell) for c, cell in pairs]

    def decode_many(self, data: Bytes, sizes: list[int], rows: int) -> list[Array]:
        """Return the reader's own blocks of the pieces that `data` joins."""
        if not self.is_raw:
            if len(sizes) != rows:
                raise ValueError(f"{len(sizes)} values for {rows} rows")
            decoded = [self.decode(row) for row in split(data, sizes)]
            return [c.stack([row[n] for row in decoded]) for n, c in enumerate(self._components)]
        table = np.frombuffer(data, np.uint8).reshape(rows, self._width)
        blocks, start = [], 0
        for component, width in zip(self._components, self._widths, strict=True):
            column = table[:, start : start + width]
            if width < self._width or not table.flags.writeable:
                column = column.copy()
            block = column.reshape(-1).view(component.dtype.newbyteorder("<"))
            blocks.append(
                block.astype(component.dtype, copy=False).reshape(rows, *component.block_shape)
            )
            start += width
        return blocks

"""Typed elements as rows that can be reordered, without a call of numpy's for each.

A small cell of fixed size is kept as `bytes`. numpy cuts a block into those, and `bytes.join` puts
them together again, in one call each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow._elements.casting import Array
from aioflow._elements.component import Component
from aioflow._elements.schema import Schema

LARGEST_PACKED = 1 << 12
"""In bytes. For larger cells the extra copy costs more than numpy's calls do."""


class Cells:
    """Keeps one component's cells as copies. What goes in must have been checked."""

    def __init__(self, component: Component) -> None:
        self._component = component

    def pack(self, cell: object) -> Any:
        return self._component.copy(cell)

    def pack_many(self, block: Array) -> list[Any]:
        return list(map(self._component.copy, block) if self._component.fixed else block)

    def unpack(self, packed: object) -> Any:
        return packed

    def unpack_many(self, packed: Sequence[Any]) -> Array:
        return self._component.stack(packed)


class ByteCells(Cells):
    def pack(self, cell: object) -> bytes:
        return np.asarray(cell, self._component.dtype).tobytes()

    def pack_many(self, block: Array) -> list[Any]:
        flat = np.ascontiguousarray(block, self._component.dtype).reshape(-1)
        packed: list[bytes] = flat.view(np.uint8).view(f"V{self._component.row_bytes}").tolist()
        return packed

    def unpack(self, packed: Any) -> Any:
        component = self._component
        return component.copy(np.ndarray(component.block_shape, component.dtype, packed))

    def unpack_many(self, packed: Sequence[Any]) -> Array:
        component = self._component
        shape = len(packed), *component.block_shape
        return np.ndarray(shape, component.dtype, bytearray().join(packed))


def fits_bytes(component: Component) -> bool:
    return not component.block_dtype.hasobject and 0 < component.row_bytes <= LARGEST_PACKED


class Packer:
    """A row is one packed cell, or a tuple of them if the elements have several components."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._cells = [(ByteCells if fits_bytes(c) else Cells)(c) for c in schema.components]

    def pack(self, cells: Sequence[Any]) -> Any:
        if self._schema.single:
            return self._cells[0].pack(cells[0])
        return tuple([form.pack(cell) for form, cell in zip(self._cells, cells, strict=True)])

    def pack_many(self, blocks: Sequence[Array]) -> list[Any]:
        columns = [form.pack_many(block) for form, block in zip(self._cells, blocks, strict=True)]
        return columns[0] if self._schema.single else list(zip(*columns, strict=True))

    def unpack(self, row: Any) -> Any:
        """Return the element. It shares with the row whatever is not kept as bytes."""
        if self._schema.single:
            return self._cells[0].unpack(row)
        pairs = zip(self._cells, row, strict=True)
        return self._schema.pack([form.unpack(packed) for form, packed in pairs])

    def unpack_many(self, rows: Sequence[Any]) -> Any:
        """Return a new batch."""
        if self._schema.single:
            return self._cells[0].unpack_many(rows)
        columns = zip(*rows, strict=True) if rows else [()] * self._schema.width
        pairs = zip(self._cells, columns, strict=True)
        return self._schema.pack([form.unpack_many(column) for form, column in pairs])

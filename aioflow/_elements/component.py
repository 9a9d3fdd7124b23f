"""One component of an element: its dtype and shape, and how its values are checked and copied."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.casting import Array, DType, to_dtype, to_text

Shape = tuple[int | None, ...]
_ONE_BY_ONE = "; for one element, use enqueue() or insert()"


def parse_dtype(spec: Any) -> tuple[DType, type[str] | type[bytes] | None]:
    """Return the dtype that holds the values and, for text of any length, its Python type."""
    try:
        if spec is None or isinstance(spec, list | tuple | dict):
            raise TypeError
        dtype = np.dtype(str if isinstance(spec, str) and spec == "string" else spec)
    except (TypeError, ValueError, SyntaxError):
        raise InvalidArgumentError(f"{brief(spec)} is not a dtype") from None
    if dtype.kind == "T" or (dtype.kind in "US" and dtype.itemsize == 0):
        return np.dtype(object), bytes if dtype.kind == "S" else str
    if dtype.kind == "V" and (dtype.shape or dtype.hasobject or not dtype.itemsize):
        raise InvalidArgumentError(f"dtype {dtype} is not supported: declare separate components")
    if _lacks_a_unit(dtype):
        raise InvalidArgumentError(f"dtype {dtype} needs a unit of time, as in 'datetime64[ms]'")
    return dtype, None


def _lacks_a_unit(dtype: DType) -> bool:
    if dtype.names is not None:
        return any(_lacks_a_unit(dtype[name].base) for name in dtype.names)
    return dtype.kind in "mM" and np.datetime_data(dtype)[0] == "generic"


def parse_shape(spec: object) -> Shape:
    sizes = [spec] if isinstance(spec, int | np.integer) else arguments.listed("a shape", spec)
    name = f"each dimension of the shape {brief(spec)}"
    return tuple(None if size is None else arguments.count(name, size) for size in sizes)


def object_array(items: Sequence[Any]) -> Array:
    """Return a flat array of the items themselves, even if they are lists or arrays."""
    return np.fromiter(items, dtype=object, count=len(items))


class Component:
    """Checks values, and converts between single values ("cells") and blocks of them.

    A block is an array with one row per cell. Where the shape is not fixed, it is a flat object
    array of cells that are already copies.
    """

    def __init__(self, label: str, dtype: object, shape: object) -> None:
        self.label = label
        self.dtype, self.text = parse_dtype(dtype)
        self.by_reference = self.dtype == object and self.text is None
        self.shape = None if shape is None else parse_shape(shape)
        if self.by_reference:
            if self.shape:
                raise InvalidArgumentError(f"{label} holds one object, so it takes no shape")
            self.shape = ()
        self.fixed = self.shape is not None and None not in self.shape
        self.block_dtype = self.dtype if self.fixed else np.dtype(object)
        self.block_shape = tuple(size or 0 for size in self.shape or ()) if self.fixed else ()
        self.row_bytes = self.block_dtype.itemsize * math.prod(self.block_shape)
        self._numeric = None if self.dtype == object else self.dtype

    @property
    def dtype_name(self) -> str:
        return self.text.__name__ if self.text else str(self.dtype)

    def check(self, value: object) -> Any:
        """Return a valid cell, which may still share memory with `value`."""
        if type(value) is np.ndarray and value.dtype is self._numeric and value.shape == self.shape:
            return value
        if self.by_reference or (type(value) is self.text and not self.shape):
            return value
        array = self._convert(value)
        if not self._fits(array.shape):
            raise self._refusal(f"has shape {array.shape}, expected {self.shape}")
        return array if array.ndim else array[()]

    def copy(self, cell: object) -> Any:
        """Return a cell that shares no memory with `cell`; a scalar if it has no dimensions."""
        if self.by_reference or not isinstance(cell, np.ndarray | np.void):
            return cell
        copy: Any = cell.copy()
        return copy if copy.ndim else copy[()]

    def cells(self, block: Array) -> list[Any]:
        """Return the cells of a block, which share no memory with it."""
        if self.block_shape:
            return [row.copy() for row in block]
        return [self.copy(cell) for cell in block] if self.fixed else list(block)

    def read_only(self, cell: object) -> Any:
        """Freeze a cell of our own, and return a view that cannot be made writable again."""
        if self.by_reference or not isinstance(cell, np.ndarray | np.void):
            return cell
        array = np.asarray(cell)
        array.flags.writeable = False
        return array.view() if array.ndim else array[()]

    def own(self, value: object) -> Any:
        return self.copy(self.check(value))

    def check_many(self, values: Any) -> Array:
        """Return a valid block, which may still share memory with `values`."""
        exact = type(values) is np.ndarray and values.dtype is self._numeric
        array: Array = values
        if exact and array.ndim and array.shape[1:] == self.shape:
            return array
        if self.by_reference:
            return object_array(arguments.listed(f"{self.label}: a batch", values))
        if not self.fixed and isinstance(values, list | tuple):
            return object_array([self.own(value) for value in values])
        if not exact:
            array = self._convert(values)
        if array.ndim == 0:
            raise self._refusal(f"is a single value, expected a batch of them{_ONE_BY_ONE}")
        if array.shape == (0,):
            return self.empty(0)
        if not self._fits(array.shape[1:]):
            wanted = ", ".join(map(str, ("n", *(self.shape or ()))))
            cure = _ONE_BY_ONE if self._fits(array.shape) else ""
            raise self._refusal(f"has shape {array.shape}, expected a batch of ({wanted}){cure}")
        return array if self.fixed else object_array([self.copy(row) for row in array])

    def empty(self, rows: int) -> Array:
        return np.empty((rows, *self.block_shape), self.block_dtype)

    def stack(self, cells: Sequence[Any]) -> Array:
        """Return a new batch of the cells, padded where a dimension is None."""
        if self.by_reference:
            return object_array(cells)
        if self.fixed:
            return np.array(cells, self.dtype).reshape(len(cells), *self.block_shape)
        sizes = [
            max((cell.shape[axis] for cell in cells), default=0) if size is None else size
            for axis, size in enumerate(self.shape or ())
        ]
        batch: Array = np.zeros((len(cells), *sizes), self.dtype)
        if self.text:
            batch.fill(self.text())
        for row, cell in enumerate(cells):
            batch[row][tuple(map(slice, cell.shape))] = cell
        return batch

    def _convert(self, value: object) -> Array:
        try:
            return to_text(value, self.text) if self.text else to_dtype(value, self.dtype)
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            reason = str(error)
            if not reason.startswith(("has ", "is ")):
                reason = f"cannot be read as an array ({reason})"
            raise self._refusal(reason) from None

    def _fits(self, got: tuple[int, ...]) -> bool:
        want = self.shape
        if want is None or got == want:
            return True
        return len(got) == len(want) and all(w in (None, g) for g, w in zip(got, want, strict=True))

    def _refusal(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.label} {reason}; nothing was changed")

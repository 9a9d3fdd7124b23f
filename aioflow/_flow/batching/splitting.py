"""Taking a batch apart into its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from aioflow._base.arguments import brief, is_table
from aioflow._base.errors import InvalidArgumentError


def split(source: str, output: Any, rows: int | None = None) -> list[Any]:
    """Return one result, or exception, for each row. Without `rows`, the first column decides.

    `source` names, for messages, what has made the batch.
    """
    if type(output) is not list:
        if is_table(output):
            output = _columns(source, output)
        if isinstance(output, tuple | Mapping) and output:
            first, *others = output.values() if isinstance(output, Mapping) else output
            columns = [split(source, first, rows)]
            columns += [split(source, part, len(columns[0])) for part in others]
            return [_row(output, cells) for cells in zip(*columns, strict=True)]
        if hasattr(output, "__array__") and np.ndim(output):
            output = _cells(output)
    if not isinstance(output, list) or rows not in (None, len(output)):
        got = f"{len(output)} results" if isinstance(output, list) else brief(output)
        batch = "a batch" if rows is None else f"a batch of {rows}"
        raise InvalidArgumentError(
            f"{source} returned {got} for {batch}; it must return a list, an array "
            "or a data frame with one result per row, or a tuple or dict of those"
        )
    if any(issubclass(kind, np.ndarray | np.void) for kind in set(map(type, output))):
        return [cell.copy() if _is_view(cell) else cell for cell in output]
    return output


def _columns(source: str, table: Any) -> dict[Any, Any]:
    """As one array, a table's columns would all be converted to one dtype."""
    names = list(table.column_names if hasattr(type(table), "column_names") else table.columns)
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"{source} returned columns with equal names: {brief(names)}")
    return {name: table[name] for name in names}


def _row(output: Any, cells: tuple[Any, ...]) -> Any:
    for cell in cells:
        if isinstance(cell, BaseException):
            return cell
    if isinstance(output, Mapping):
        return dict(zip(output, cells, strict=True))
    return getattr(output, "_make", tuple)(cells)


def _cells(column: Any) -> list[Any]:
    to_list = getattr(column, "to_list", None) or getattr(column, "to_pylist", None)
    if to_list is not None and not isinstance(getattr(column, "dtype", None), np.dtype):
        return list(to_list())  # as an array, nullable integers would become floats
    return list(np.asanyarray(column))


def _is_view(cell: Any) -> bool:
    return isinstance(cell, np.ndarray | np.void) and cell.base is not None

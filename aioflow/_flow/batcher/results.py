"""Turning what `fn` returns or raises into an answer for each caller that is that caller's own."""

import asyncio
import copy
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from aioflow._base.arguments import brief, is_table
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.exceptions import attributes_of, rebuild, set_attributes
from aioflow._workers.functions import ordinary
from aioflow._workers.worker import Stopped


def split(label: str, output: Any, rows: int) -> list[Any]:
    """Return one result, or exception, for each row."""
    if type(output) is not list:
        if is_table(output):
            output = _columns(label, output)
        if isinstance(output, tuple | Mapping) and output:
            parts = output.values() if isinstance(output, Mapping) else output
            columns = [split(label, part, rows) for part in parts]
            return [_row(output, cells) for cells in zip(*columns, strict=True)]
        if hasattr(output, "__array__") and np.ndim(output):
            output = _cells(output)
    if not isinstance(output, list) or len(output) != rows:
        got = f"{len(output)} results" if isinstance(output, list) else brief(output)
        raise InvalidArgumentError(
            f"{label}: fn returned {got} for a batch of {rows}; it must return a list, an array "
            "or a data frame with one result per row, or a tuple or dict of those"
        )
    if any(issubclass(kind, np.ndarray | np.void) for kind in set(map(type, output))):
        return [cell.copy() if _is_view(cell) else cell for cell in output]
    return output


def _columns(label: str, table: Any) -> dict[Any, Any]:
    """As one array, a table's columns would all be converted to one dtype."""
    names = list(table.column_names if hasattr(type(table), "column_names") else table.columns)
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"{label}: fn returned columns with equal names: {brief(names)}")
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


def is_the_batchs_own(error: BaseException) -> bool:
    """Whether it only fails its batch, as even `SystemExit` does, and leaves its worker running."""
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is not threading.main_thread()
    return not isinstance(error, Stopped | asyncio.CancelledError | GeneratorExit)


def with_own_errors(results: list[Any]) -> list[Any]:
    """Make every exception an ordinary one, and copy each that goes to several callers."""
    if not any(issubclass(kind, BaseException) for kind in set(map(type, results))):
        return results
    uses = Counter(map(id, results))
    return [
        ordinary(each if uses[id(each)] == 1 else _copy(each))
        if isinstance(each, BaseException)
        else each
        for each in results
    ]


def _copy(error: BaseException) -> BaseException:
    """Return an equal exception, whose traceback and notes can grow without touching `error`."""
    args, attributes = error.args, attributes_of(error)
    if isinstance(error, BaseExceptionGroup):
        args = error.message, [_copy(member) for member in error.exceptions]
    if "__notes__" in attributes:
        attributes["__notes__"] = list(error.__notes__)
    try:
        twin = rebuild(type(error), args, {})
    except TypeError:  # a type from an extension module, which only it can make
        try:
            twin = copy.copy(error)
        except Exception:
            return error
    for name in ("args", "__cause__", "__context__", "__traceback__"):
        object.__setattr__(twin, name, getattr(error, name))  # a frozen class refuses `setattr`
    set_attributes(twin, attributes)
    return twin

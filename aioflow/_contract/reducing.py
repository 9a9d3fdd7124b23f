"""The arithmetic of `all_reduce`. It goes by rank, so that every member gets the same bits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.casting import Array

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "prod": np.multiply,
}


def check_op(op: str) -> str:
    if not isinstance(op, str) or op not in _UFUNCS:
        raise InvalidArgumentError(f"op must be one of {tuple(_UFUNCS)}; got {brief(op)}")
    return op


def _is_numbers(value: Any) -> bool:
    return all(_is_numbers(each) if type(each) is list else np.isscalar(each) for each in value)


def as_arrays(value: Any) -> Any:
    """Return the value with an array in place of each number, or list of numbers."""
    if isinstance(value, dict):
        return {name: as_arrays(part) for name, part in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_numbers(value)):
        return _like(value, list(map(as_arrays, value)))
    try:
        array = np.asarray(value)
    except ValueError:  # its rows differ in length
        array = np.asarray(None)
    if array.dtype.kind not in "biufc" or np.ma.isMaskedArray(value):
        raise InvalidArgumentError(
            "all_reduce takes numbers, arrays, and tuples, lists and dicts of those; "
            f"got {brief(value)}"
        )
    return array


def _like(container: Any, parts: list[Any]) -> Any:
    return getattr(container, "_make", list if isinstance(container, list) else tuple)(parts)


def flatten(arrays: Any) -> list[Array]:
    """The order does not depend on that of a dict's keys."""
    if isinstance(arrays, np.ndarray):
        return [arrays]
    parts = [arrays[name] for name in sorted(arrays, key=repr)] if type(arrays) is dict else arrays
    return [array for part in parts for array in flatten(part)]


def rebuild(model: Any, arrays: Iterator[Array]) -> Any:
    """Undo `flatten`. An array of no dimensions becomes a numpy scalar."""
    if isinstance(model, np.ndarray):
        array = next(arrays)
        return array if array.ndim else array[()]
    if type(model) is dict:
        return model | {name: rebuild(model[name], arrays) for name in sorted(model, key=repr)}
    return _like(model, [rebuild(part, arrays) for part in model])


def reduce(op: str, by_rank: Sequence[Sequence[Array]]) -> list[Array]:
    with np.errstate(all="ignore"):  # a warning that is an error must not fail one member alone
        return [_reduce(op, operands) for operands in zip(*by_rank, strict=True)]


def _reduce(op: str, operands: Sequence[Array]) -> Array:
    dtype = working = operands[0].dtype.newbyteorder("=")
    if op == "mean":
        dtype = dtype if dtype.kind in "fc" else np.dtype("float64")
        working = np.promote_types(dtype, "float32")  # or a sum of float16 could overflow
    total, so_far = np.empty(operands[0].shape, working), operands[0]
    for operand in operands[1:]:
        so_far = _UFUNCS[op](so_far, operand, out=total, dtype=working)
    if op == "mean":
        np.divide(so_far, len(operands), out=total, dtype=working)
    elif len(operands) == 1:
        total[...] = so_far
    return total.astype(dtype, copy=False)

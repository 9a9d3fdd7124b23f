"""The arithmetic of `all_reduce`. It goes by rank, so that every member gets the same bits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.casting import Array, DType, is_mapping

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


def as_arrays(value: object) -> Any:
    """Return the value with an array in place of each number, or list of numbers."""
    if isinstance(value, dict):
        return {name: as_arrays(part) for name, part in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_numbers(value)):
        return _like(value, list(map(as_arrays, value)))
    try:
        array = np.asarray(value)
    except ValueError:  # its rows differ in length
        array = np.asarray(None)
    if array.dtype.kind not in "biufc" or np.ma.isMaskedArray(value) or is_mapping(value):
        raise InvalidArgumentError(
            "all_reduce takes numbers, arrays, and tuples, lists and dicts of those; "
            f"got {brief(value)}"
        )
    return array


def _like(container: object, parts: list[Any]) -> Any:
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


def reduce(op: str, by_rank: Sequence[Sequence[Array]], *, as_in_0_2: bool = False) -> list[Array]:
    """Beside a member on release 0.2, all must round and overflow as that one does."""
    with np.errstate(all="ignore"):  # a warning that is an error must not fail one member alone
        return [_reduce(op, operands, as_in_0_2) for operands in zip(*by_rank, strict=True)]


def _reduce(op: str, operands: Sequence[Array], as_in_0_2: bool) -> Array:
    """A float overflows or underflows only if the result does, not on the way to it."""
    dtype = operands[0].dtype.newbyteorder("=")
    if op == "mean" and dtype.kind not in "fc":
        dtype = np.dtype("float64")
    if dtype.kind not in "fc" or op in ("min", "max"):
        return _fold(op, operands, dtype)
    working = np.promote_types(dtype, "float32")
    if as_in_0_2:
        return _fold(op, operands, working if op == "mean" else dtype).astype(dtype, copy=False)
    try:
        with np.errstate(over="raise", under="raise"):
            total = _fold(op, operands, working)
    except FloatingPointError:
        operands = [operand.astype(working) for operand in operands]
        total = _scaled_product(operands) if op == "prod" else _scaled_sum(op, operands)
    return total.astype(dtype, copy=False)


def _fold(op: str, operands: Sequence[Array], dtype: DType) -> Array:
    total, so_far = np.empty(operands[0].shape, dtype), operands[0]
    for operand in operands[1:]:
        so_far = _UFUNCS[op](so_far, operand, out=total, dtype=dtype)
    if op == "mean":
        np.divide(so_far, len(operands), out=total, dtype=dtype)
    elif len(operands) == 1:
        total[...] = so_far
    return total


def _scaled_sum(op: str, operands: Sequence[Array]) -> Array:
    """Where a sum or a mean overflows, work it out on numbers that are too small to."""
    dtype, exponent = operands[0].dtype, len(operands).bit_length()
    plain = _fold(op, operands, dtype)
    small = _fold(op, [_scale(operand, -exponent) for operand in operands], dtype)
    return np.where(np.isfinite(plain), plain, _scale(small, exponent))


def _scaled_product(operands: Sequence[Array]) -> Array:
    """Multiply the mantissas, and add up the exponents apart from them."""
    product, exponent = _split(operands[0])
    for mantissa, its_exponent in map(_split, operands[1:]):
        product, carry = _split(product * mantissa)
        exponent = exponent + its_exponent + carry
    return _scale(product, exponent)


def _split(array: Array) -> tuple[Array, Array]:
    """As `np.frexp`, for complex numbers too."""
    _, exponent = np.frexp(np.maximum(abs(array.real), abs(array.imag)))
    return _scale(array, -exponent), exponent


def _scale(array: Array, exponent: Array | int) -> Array:
    """As `np.ldexp`, for complex numbers too."""
    scaled = np.empty(array.shape, array.dtype)
    scaled.real = np.ldexp(array.real, exponent)
    if array.dtype.kind == "c":
        scaled.imag = np.ldexp(array.imag, exponent)
    return scaled

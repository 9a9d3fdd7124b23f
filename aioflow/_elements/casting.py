"""Turn what a caller gives into an array of a dtype, refusing whatever would change a value.

Every refusal is a `ValueError` that says why; the component adds whose value it was.
"""

from numbers import Complex, Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow._base.arguments import brief

Array = NDArray[Any]
DType = np.dtype[Any]

_ACCEPTED_KINDS = {"b": "biu", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
_MAX_DIMENSIONS = 64


def to_dtype(value: Any, dtype: DType) -> Array:
    """Return `value` as an array of `dtype`. It may share memory with `value`."""
    if dtype.kind in "US":
        return _exactly(to_text(value, str if dtype.kind == "U" else bytes), dtype)
    for cls in _survey(value):
        if issubclass(cls, str | bytes):  # before numpy pads every item to the longest
            name = "text" if issubclass(cls, str) else "bytes"
            raise ValueError(f"has {name} values, expected {dtype}")
    array = np.asarray(value)
    if array.dtype == dtype:
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if dtype.kind in "iu" and array.dtype.kind == "f" and isinstance(value, list | tuple):
        array = np.array(value, dtype=object)  # numpy makes floats of int64 mixed with uint64
    kind = _kind_of_objects(array, dtype) if array.dtype == object else array.dtype.kind
    if kind not in _ACCEPTED_KINDS.get(dtype.kind, dtype.kind):
        raise ValueError(f"has {_KIND_NAMES.get(kind, array.dtype)} values, expected {dtype}")
    if dtype.kind in "biu":
        return _in_range(array, dtype)
    if dtype.kind in "fc":
        return _without_overflow(array, dtype)
    return _exactly(array, dtype)


def to_text(value: Any, kind: type[str] | type[bytes]) -> Array:
    """Return a new object array whose items are exactly `str`, or exactly `bytes`."""
    _survey(value)
    array = np.array(_plain_bytes(value) if kind is bytes else value, dtype=object, order="C")
    flat = array.reshape(-1)
    if set(map(type, flat)) - {kind}:
        for place, item in enumerate(flat):
            if not isinstance(item, kind):
                raise ValueError(f"has {brief(item)}, expected {kind.__name__}")
            flat[place] = str.__str__(item) if isinstance(item, str) else bytes(item)
    return array


_KIND_NAMES = {"f": "float", "c": "complex", "U": "text", "S": "bytes", "i": "integer"}


def _plain_bytes(value: Any) -> Any:
    """numpy would read a bytearray or a memoryview as a row of numbers."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return [_plain_bytes(item) for item in value] if isinstance(value, list | tuple) else value


def _survey(value: Any, depth: int = 0) -> set[type]:
    """Return the types of the items in nested lists. A mask or endless nesting is refused."""
    if isinstance(value, list | tuple):
        if depth > _MAX_DIMENSIONS:
            raise ValueError("is nested too deeply to be an array")
        types = set(map(type, value))
        if types <= {int, float, bool, str, bytes, np.ndarray}:
            return types
        return {cls for item in value for cls in _survey(item, depth + 1)}
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise ValueError("has masked values, and the mask would be dropped; use .filled()")
    return {type(value)}


def _kind_of_objects(array: Array, dtype: DType) -> str:
    kind = "i"
    for cls, item in {type(item): item for item in array.flat}.items():
        if issubclass(cls, Integral | np.bool_):
            continue
        if not issubclass(cls, Complex):
            raise ValueError(f"has {brief(item)}, expected {dtype}")
        kind = "f" if issubclass(cls, Real) and kind != "c" else "c"
    return kind


def _in_range(array: Array, dtype: DType) -> Array:
    if not np.can_cast(array.dtype, dtype):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise ValueError(f"has {brief(extreme)}, which overflows {dtype}")
    return array.astype(dtype)


def _without_overflow(array: Array, dtype: DType) -> Array:
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(dtype)
    except (FloatingPointError, OverflowError):
        raise ValueError(f"has a value that overflows {dtype}") from None


def _exactly(array: Array, dtype: DType) -> Array:
    """For fixed-width text, times and records: the cast must be reversible."""
    cast = array.astype(dtype)
    back = cast.astype(array.dtype)
    if array.dtype.names != dtype.names or not np.all((back == array) | (array != array)):
        raise ValueError(f"has a value that would be cut short or changed as {dtype}")
    return cast

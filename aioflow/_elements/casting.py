"""Turn what a caller gives into an array of a dtype, refusing whatever would change a value.

Every refusal is a `ValueError` that says why; the component adds whose value it was.
"""

from array import array as packed_array
from collections.abc import Mapping, Sequence
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aioflow._base.arguments import brief

Array = NDArray[Any]
DType = np.dtype[Any]

_ACCEPTED_KINDS = {"b": "biu", "i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
_KIND_NAMES = {
    "i": "integer",
    "f": "float",
    "c": "complex",
    "U": "text",
    "S": "bytes",
    "m": "timedelta",
    "M": "datetime",
    "V": "record",
}
_MAX_DIMENSIONS = 64
_PLAIN_TYPES = {int, float, bool, str, bytes}
_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, packed_array)


def to_dtype(value: Any, dtype: DType) -> Array:
    """Return `value` as an array of `dtype`. It may share memory with `value`."""
    if dtype.kind in "US":
        return _exactly(to_text(value, str if dtype.kind == "U" else bytes), dtype)
    leaves = _survey(value)
    for leaf in leaves:  # before numpy looks for a common type, which can change them
        if _kind_of_leaf(leaf) in ("USmMV" if dtype.kind in _ACCEPTED_KINDS else "US"):
            raise ValueError(f"has {_KIND_NAMES[_kind_of_leaf(leaf)]} values, expected {dtype}")
    if len(leaves) > 1 and dtype.kind not in _ACCEPTED_KINDS:
        return np.array([to_dtype(item, dtype) for item in value], dtype)
    array = np.asarray(value)
    if array.dtype.kind == "f" and (array is not value) and _has_gaps(value, array):
        raise ValueError("has missing values, which would become NaN; fill them first")
    if array.dtype == dtype:
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if dtype.kind in "iu" and array.dtype.kind == "f" and _is_nested(value):
        array = np.array(value, dtype=object)  # numpy makes floats of int64 mixed with uint64
    kind = _kind_of_objects(array, dtype) if array.dtype == object else array.dtype.kind
    if kind not in _ACCEPTED_KINDS.get(dtype.kind, dtype.kind):
        raise ValueError(f"has {_KIND_NAMES.get(kind, array.dtype)} values, expected {dtype}")
    if dtype.kind in "biu":
        return _in_range(array, dtype)
    if dtype.kind in "fc":
        return _without_overflow(array, dtype)
    if dtype.names is not None:
        return _field_by_field(array, dtype)
    if not np.can_cast(array.dtype, dtype, "same_kind"):  # a month is no fixed number of days
        raise ValueError(f"has {array.dtype} values, which would be changed as {dtype}")
    return _exactly(array, dtype)


def to_text(value: object, kind: type[str] | type[bytes]) -> Array:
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


def _plain_bytes(value: object) -> Any:
    """numpy would read a bytearray or a memoryview as a row of numbers."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return [_plain_bytes(item) for item in value] if isinstance(value, list | tuple) else value


def _is_nested(value: object) -> bool:
    """Whether numpy would look into this item by item, as it does into a list."""
    return isinstance(value, Sequence) and not isinstance(value, _FLAT_SEQUENCES)


def is_mapping(value: object) -> bool:
    """Whether this is a mapping and no array. numpy reads most of those as a row of their keys."""
    return isinstance(value, Mapping) and not hasattr(value, "__array__")


def _survey(value: Any, depth: int = 0) -> set[Any]:
    """Return the dtypes, or else the types, of the leaves of nested lists.

    A mask, a mapping or endless nesting is refused.
    """
    if type(value) in _PLAIN_TYPES:
        return {type(value)}
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype):
        if isinstance(value, np.ndarray) and type(value) is not np.ndarray and _is_masked(value):
            raise ValueError("has masked values, and the mask would be dropped; use .filled()")
        return {dtype}
    if is_mapping(value):
        raise ValueError(
            f"has the mapping {brief(value)} in place of an array; give its values, as from "
            "list(mapping.values()), or declare dtypes as a dict"
        )
    if not _is_nested(value):
        return {type(value)}
    if depth > _MAX_DIMENSIONS:
        raise ValueError("is nested too deeply to be an array")
    types = set(map(type, value))
    if types <= _PLAIN_TYPES:
        return types
    if all(cls is np.ndarray or issubclass(cls, np.generic) for cls in types):
        return {item.dtype for item in value}
    return {leaf for item in value for leaf in _survey(item, depth + 1)}


def _is_masked(array: Array) -> bool:
    mask = np.ma.getmask(array)
    return mask is not np.ma.nomask and any(mask.tobytes())  # a record's has a flag per field


def _kind_of_leaf(leaf: DType | type) -> str:
    if isinstance(leaf, np.dtype):
        return leaf.kind
    return "U" if issubclass(leaf, str) else "S" if issubclass(leaf, bytes) else "O"


def _has_gaps(column: object, array: Array) -> bool:
    """Whether a nullable column has entries that are missing, rather than NaN."""
    to_list = getattr(column, "to_list", None) or getattr(column, "to_pylist", None)
    if to_list is None or not np.isnan(array).any():
        return False
    return not all(isinstance(cell, Real | list) for cell in to_list())


def _kind_of_objects(array: Array, dtype: DType) -> str:
    kind = "i"
    for cls, item in {type(item): item for item in array.flat}.items():
        if issubclass(cls, np.timedelta64) or not issubclass(cls, Complex | np.bool_):
            raise ValueError(f"has {brief(item)}, expected {dtype}")
        if not issubclass(cls, Integral | np.bool_):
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


def _field_by_field(array: Array, dtype: DType) -> Array:
    if array.dtype.names != dtype.names:
        raise ValueError(f"has the fields {array.dtype.names}, expected {dtype.names}")
    records = np.zeros(array.shape, dtype)
    for name in dtype.names or ():
        given, wanted = array.dtype[name], dtype[name]
        try:
            if given.shape != wanted.shape:
                raise ValueError(f"has shape {given.shape}, expected {wanted.shape}")
            records[name] = to_dtype(array[name], wanted.base)
        except ValueError as error:
            raise ValueError(f"{error}, in the field {name!r}") from None
    return records


def _exactly(array: Array, dtype: DType) -> Array:
    """For fixed-width text and times: the cast must be reversible."""
    cast = array.astype(dtype)
    back = cast.astype(array.dtype)
    if array.dtype.names or not np.all((back == array) | (array != array)):
        raise ValueError(f"has a value that would be cut short or changed as {dtype}")
    return cast

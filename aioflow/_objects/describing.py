"""How the values of a group's rounds are described, copied and shared."""

from collections.abc import Callable, Hashable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.component import parse_dtype, parse_shape

_SCALARS = (Number, str, bytes, np.generic)
Facts = dict[str, Hashable]
"""The dtype and the shape that a member gives or expects."""


def _holds(items: Any, kinds: tuple[type, ...]) -> bool:
    """Whether any item is of one of these kinds, without a Python step for each item."""
    return any(issubclass(kind, kinds) for kind in set(map(type, items)))


def map_arrays(value: object, change: Callable[[Any], Any], inside: tuple[int, ...] = ()) -> Any:
    """Apply `change` to each array in tuples, lists and dicts. The rest stays by reference."""
    if isinstance(value, np.ndarray):
        return change(value)
    if not isinstance(value, tuple | list | dict) or id(value) in inside:
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    if not _holds(old, (np.ndarray, tuple, list, dict)):
        return value
    new = [map_arrays(item, change, (*inside, id(value))) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        changed = value.copy()
        changed.update(zip(value, new, strict=True))
        return changed
    return getattr(value, "_make", list if isinstance(value, list) else tuple)(new)


def _frozen_copy(array: Any) -> Any:
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def freeze(value: object) -> Any:
    return map_arrays(value, _frozen_copy)


def share(frozen: object, hint: str) -> Any:
    """Return one receiver's value: containers of its own, and views or copies of the arrays."""
    return map_arrays(frozen, lambda array: array.copy() if hint == "copy" else array.view())


# Dtypes and shapes are compared as hashable descriptions that mirror the value's structure.


def _mirror(
    spec: object, is_leaf: Callable[[Any], bool], leaf: Callable[[Any], Hashable]
) -> Hashable:
    if isinstance(spec, Mapping):
        pairs = ((name, _mirror(part, is_leaf, leaf)) for name, part in spec.items())
        return tuple(sorted((repr(name), part) for name, part in pairs))
    if isinstance(spec, list | tuple) and not is_leaf(spec):
        return tuple(_mirror(part, is_leaf, leaf) for part in spec)
    return leaf(spec)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "text or object" if dtype.kind in "OSTU" else str(dtype.newbyteorder("="))


def _exact_shape(spec: object) -> Hashable:
    shape = parse_shape(spec)
    if None in shape:
        raise InvalidArgumentError(f"shape {shape} has a None dimension: leave shape out instead")
    return shape


def _is_flat(items: object) -> bool:
    return not _holds(items, (list, tuple, Mapping))


def _is_plain(value: object) -> bool:
    """Whether this is a scalar, or nested lists of them, and so stands for one array."""
    if isinstance(value, list | tuple):
        scalars = all(issubclass(kind, _SCALARS) for kind in set(map(type, value)))
        return scalars or all(map(_is_plain, value))
    return isinstance(value, _SCALARS)


def expected(dtype: object, shape: object) -> Facts:
    """Describe what a receiver expects."""
    facts = {}
    if dtype is not None:
        facts["dtype"] = _mirror(dtype, lambda _: False, lambda d: _dtype_name(parse_dtype(d)[0]))
    if shape is not None:
        facts["shape"] = _mirror(shape, _is_flat, _exact_shape)
    return facts


def _as_array(value: object) -> Any:
    if isinstance(value, np.ndarray):
        return value
    try:
        if not _is_plain(value):
            return np.asarray(value if hasattr(value, "__array__") else None)
        items = np.array(value, object)  # as text, every item would be padded to the longest
        return items if _holds(items.flat, (str, bytes)) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.asarray(None)


def actual(value: object) -> Facts:
    """Describe what a sender gives."""
    try:
        return {
            "dtype": _mirror(value, _is_plain, lambda part: _dtype_name(_as_array(part).dtype)),
            "shape": _mirror(value, _is_plain, lambda part: _as_array(part).shape),
        }
    except RecursionError:
        return actual(None)

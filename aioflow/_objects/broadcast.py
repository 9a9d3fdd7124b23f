"""A broadcast's arguments and refusals, and how its values are described, copied and shared."""

from collections.abc import Callable, Hashable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError, InvalidArgumentError
from aioflow._elements.component import parse_dtype, parse_shape

_HINTS = ("auto", "copy", "shared", "ring", "nccl")
_SCALARS = (Number, str, bytes, np.generic)


def group_name(group_key: Any, shared_name: str | None) -> str | None:
    if group_key is None:
        return shared_name
    name = group_key if isinstance(group_key, str) else arguments.integer("group_key", group_key)
    if shared_name not in (None, str(name)):
        raise InvalidArgumentError("a group_key is the group's shared_name: give one of them")
    return str(name)


def round_failed(label: str, key: Hashable, why: str) -> FlowError:
    return InvalidArgumentError(f"{label}: round {brief(key)} failed: {why}")


def attendance(arrived: int, size: int, has_sender: bool | None) -> str:
    """A collective round has None for its sender."""
    if has_sender is None:
        return f"{arrived} of {size} have arrived"
    sender = "the sender has arrived" if has_sender else "the sender is missing"
    return f"{arrived} of {size} have arrived; {sender}"


def check_hint(hint: str) -> str:
    if not isinstance(hint, str) or hint not in _HINTS:
        raise InvalidArgumentError(f"communication_hint must be one of {_HINTS}; got {brief(hint)}")
    return hint


def check_timeout(timeout_seconds: float | None, timeout_ms: float | None) -> float | None:
    if timeout_seconds is None:
        return arguments.timeout(timeout_ms)
    if timeout_ms is not None:
        raise InvalidArgumentError("give timeout_seconds or timeout_ms, not both")
    return arguments.timeout(arguments.amount("timeout_seconds", timeout_seconds) * 1000) or None


def _holds(items: Any, kinds: tuple[type, ...]) -> bool:
    """Whether any item is of one of these kinds, without a Python step for each item."""
    return any(issubclass(kind, kinds) for kind in set(map(type, items)))


def map_arrays(value: Any, change: Callable[[Any], Any], inside: tuple[int, ...] = ()) -> Any:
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


def freeze(value: Any) -> Any:
    return map_arrays(value, _frozen_copy)


def share(frozen: Any, hint: str) -> Any:
    """Return one receiver's value: containers of its own, and views or copies of the arrays."""
    return map_arrays(frozen, lambda array: array.copy() if hint == "copy" else array.view())


# Dtypes and shapes are compared as hashable descriptions that mirror the value's structure.


def _mirror(spec: Any, is_leaf: Callable[[Any], bool], leaf: Callable[[Any], Hashable]) -> Hashable:
    if isinstance(spec, Mapping):
        pairs = ((name, _mirror(part, is_leaf, leaf)) for name, part in spec.items())
        return tuple(sorted((repr(name), part) for name, part in pairs))
    if isinstance(spec, list | tuple) and not is_leaf(spec):
        return tuple(_mirror(part, is_leaf, leaf) for part in spec)
    return leaf(spec)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "text or object" if dtype.kind in "OSTU" else str(dtype.newbyteorder("="))


def _exact_shape(spec: Any) -> Hashable:
    shape = parse_shape(spec)
    if None in shape:
        raise InvalidArgumentError(f"shape {shape} has a None dimension: leave shape out instead")
    return shape


def _is_flat(items: Any) -> bool:
    return not _holds(items, (list, tuple, Mapping))


def _is_plain(value: Any) -> bool:
    """Whether this is a scalar, or nested lists of them, and so stands for one array."""
    if isinstance(value, list | tuple):
        scalars = all(issubclass(kind, _SCALARS) for kind in set(map(type, value)))
        return scalars or all(map(_is_plain, value))
    return isinstance(value, _SCALARS)


def expected(dtype: Any, shape: Any) -> dict[str, Hashable]:
    """Describe what a receiver expects."""
    facts = {}
    if dtype is not None:
        facts["dtype"] = _mirror(dtype, lambda _: False, lambda d: _dtype_name(parse_dtype(d)[0]))
    if shape is not None:
        facts["shape"] = _mirror(shape, _is_flat, _exact_shape)
    return facts


def _as_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    try:
        if not _is_plain(value):
            return np.asarray(value if hasattr(value, "__array__") else None)
        items = np.array(value, object)  # as text, every item would be padded to the longest
        return items if _holds(items.flat, (str, bytes)) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.asarray(None)


def actual(value: Any) -> dict[str, Hashable]:
    """Describe what a sender gives."""
    try:
        return {
            "dtype": _mirror(value, _is_plain, lambda part: _dtype_name(_as_array(part).dtype)),
            "shape": _mirror(value, _is_plain, lambda part: _as_array(part).shape),
        }
    except RecursionError:
        return actual(None)

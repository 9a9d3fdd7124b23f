"""Keys and values as bytes. Nothing is pickled, and decoding trusts no size that it reads.

A value is a MessagePack header followed by the raw little-endian bytes of its arrays, in order.
In the header, what MessagePack lacks is a list that starts with an empty extension as its tag.

An array's tag may end in a hint: a name and its details, for what the array alone does not say.
Older clients skip a hint and read an equal value, so it needs no newer format.
"""

import contextlib
import functools
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import msgpack
import numpy as np

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError, ResourceExhaustedError
from aioflow._elements.casting import Array
from aioflow._elements.component import object_array
from aioflow._elements.user_types import Form, UserTypes
from aioflow._stored.codec import standard_types

Bytes = bytes | memoryview

MAX_BYTES = 1 << 30
MAX_KEY_BYTES = 1 << 16
_MAX_DEPTH = 100
_ALIGNMENT = 16
_LENGTH = struct.Struct("<I")
_PLAIN = {type(None), bool, float, str, bytes}
_ONLY_TEXT = frozenset({str})
_SCALARS = frozenset(np.sctypeDict.values())
_NUMPY_TYPES = _SCALARS | {np.ndarray, np.memmap}
_TEXT_HINTS = {bytearray: "bytearray", np.bytes_: "bytes_", np.str_: "str_"}
_TYPE_HINTS = {np.memmap: "memmap", np.longlong: "longlong", np.ulonglong: "ulonglong"}
_DTYPE = re.compile(r"[<|][biufcSUMm][1-9]\d{0,9}(\[\w{1,12}\])?")
_FORMAT_1_TAGS = "tuple", "array", "scalar", "objects", "int", "complex", "set", "frozenset", "dict"
_FORMAT_2_TAGS = "standard", "user"
_TAGS = {
    name: msgpack.ExtType(code, b"") for code, name in enumerate(_FORMAT_1_TAGS + _FORMAT_2_TAGS)
}


class NewerParts(list[Bytes]):
    """The bytes of a value that a client of an older `format` would take for corrupt and remove."""

    def __init__(self, parts: list[Bytes], format: int) -> None:
        super().__init__(parts)
        self.format = format


def encode_key(label: str, key: Any) -> bytes:
    """Return bytes that sort as keys of one type do, and that differ between types."""
    if isinstance(key, str):
        encoded = b"s" + key.encode("utf-8", "surrogatepass")
    elif isinstance(key, bytes):
        encoded = b"b" + key
    else:
        try:
            encoded = b"i" + (operator.index(key) + (1 << 63)).to_bytes(8, "big")
        except (TypeError, OverflowError):
            raise InvalidArgumentError(
                f"{label}: on Redis or SQLite, a key is a str, bytes or an int64; got {brief(key)}"
            ) from None
    if len(encoded) - 1 > MAX_KEY_BYTES:
        raise InvalidArgumentError(f"{label}: key {brief(key)} is over {MAX_KEY_BYTES} bytes")
    return encoded


def decode_key(encoded: bytes) -> Hashable:
    if encoded[:1] == b"i":
        return int.from_bytes(encoded[1:], "big") - (1 << 63)
    return encoded[1:].decode("utf-8", "surrogatepass") if encoded[:1] == b"s" else encoded[1:]


def check_size(label: str, nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ResourceExhaustedError(
            f"{label}: {nbytes} bytes are over the limit of {MAX_BYTES} for one call on Redis or "
            "SQLite"
        )


def raw(array: Array) -> memoryview:
    """Return an array's little-endian bytes in C order, without a copy if it has them."""
    plain = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return plain.reshape(-1).view(np.uint8).data


class _Found:
    """What tagging a value comes upon."""

    format = 1
    """The oldest stored format whose clients can read all of it."""
    is_in_an_attribute = False

    def __init__(self, label: str, types: UserTypes) -> None:
        self.label, self.types = label, types
        self.arrays: list[Array] = []

    def trial(self) -> "_Found":
        """Return another, for a part that may not be stored after all."""
        return _Found(self.label, self.types)


def encode(label: str, value: object, types: UserTypes) -> list[Bytes]:
    """Return a value's bytes, in parts that may share memory with its arrays."""
    found = _Found(label, types)
    packer = msgpack.Packer(unicode_errors="surrogatepass", buf_size=256)
    header = packer.pack(_tagged(found, value, 0))
    size = _LENGTH.size + len(header)
    check_size(label, size + sum([array.nbytes for array in found.arrays]))
    parts: list[Bytes] = [_LENGTH.pack(len(header)) + header]
    for array in found.arrays:
        padding = -size % _ALIGNMENT
        parts += bytes(padding), raw(array)
        size += padding + array.nbytes
    return parts if found.format == 1 else NewerParts(parts, found.format)


def array_offsets(encoded: Sequence[Bytes]) -> list[int]:
    """Return where each array's bytes begin, in what `encode` gave."""
    return list(itertools.accumulate(map(len, encoded)))[1::2]


def _each_tagged(found: _Found, depth: int, items: Any) -> list[Any]:
    return [_tagged(found, item, depth) for item in items]


def _tagged(found: _Found, value: Any, depth: int) -> Any:
    label, kind = found.label, type(value)
    if kind in _PLAIN:
        if (kind is str or kind is bytes) and len(value) > MAX_BYTES:
            check_size(label, len(value))
        return value
    if kind is int:
        if -(1 << 63) <= value < 1 << 64:
            return value
        return [_TAGS["int"], value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
    if depth > _MAX_DEPTH:
        raise InvalidArgumentError(
            f"{label}: a value nested over {_MAX_DEPTH} deep cannot be stored"
        )

    if kind is dict and _ONLY_TEXT.issuperset(map(type, value)):
        return {key: _tagged(found, item, depth + 1) for key, item in value.items()}
    each = functools.partial(_each_tagged, found, depth + 1)
    if kind is list:
        return each(value)
    if kind is dict:
        return [_TAGS["dict"], *each(item for pair in value.items() for item in pair)]
    if kind in (tuple, set, frozenset):
        return [_TAGS[kind.__name__], *each(value)]
    if kind is complex:
        return [_TAGS["complex"], value.real, value.imag]
    if kind in _TEXT_HINTS:
        return _tagged_text(found, value)
    if kind in _NUMPY_TYPES:
        if value.dtype.kind in "OT":
            return [_TAGS["objects"], _tagged_shape(found, value, depth), *each(value.flat)]
        dtype = value.dtype.newbyteorder("<").str
        if _DTYPE.fullmatch(dtype) and value.dtype.type in _SCALARS:
            found.arrays.append(value)
            tagged = [_TAGS["scalar" if kind in _SCALARS else "array"], dtype, value.shape]
            return [*tagged, _TYPE_HINTS[kind]] if kind in _TYPE_HINTS else tagged
    if kind in standard_types.FORMS:
        found.format = max(found.format, 2)
        return [_TAGS["standard"], kind.__name__, *each(standard_types.FORMS[kind][0](value))]
    if form := found.types.form(kind):
        return _tagged_user_value(found, form, value, depth)
    raise _refusal(
        label,
        value,
        "use None, numbers, text, bytes, arrays, times, the classes given to connect(types=...), "
        "and lists, tuples, sets and dicts of those",
    )


def _refusal(label: str, value: object, why: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{label}: {brief(value)} of type {type(value).__name__} would not come back from storage "
        f"as it is; {why}"
    )


def _hinted(found: _Found, tag: str, array: Array, *hint: object) -> list[Any]:
    """The hint is tagged already: arrays in it come before this one, as a reader meets them."""
    found.arrays.append(array)
    return [_TAGS[tag], array.dtype.newbyteorder("<").str, array.shape, *hint]


def _tagged_text(found: _Found, value: bytearray | np.bytes_ | np.str_) -> list[Any]:
    check_size(found.label, len(value))
    text = str.__str__(value) if isinstance(value, str) else bytes(value)
    if text and ord(text[-1:]) == 0:  # numpy drops NULs at the end, and so would an older client
        found.format = 3
    return _hinted(found, "scalar", np.array(text), _TEXT_HINTS[type(value)], len(text))


def _tagged_shape(found: _Found, array: Array, depth: int) -> object:
    """Return the shape for "objects": with a hint, unless it is a plain array of objects."""
    is_memmap, strings = type(array) is np.memmap, None
    if array.dtype.kind == "T":
        names = [name for name in ("coerce", "na_object") if hasattr(array.dtype, name)]
        strings = {name: _tagged(found, getattr(array.dtype, name), depth + 1) for name in names}
    elif not is_memmap:
        return array.shape
    return _hinted(found, "array", np.array(array.shape, np.int64), "shape", is_memmap, strings)


def _tagged_user_value(found: _Found, form: Form, value: object, depth: int) -> list[Any]:
    found.format = max(found.format, form.format)
    try:
        parts, attributes = form.take_apart(value)
    except Exception as error:
        why = str(error) if type(error) is ValueError else f"it is incomplete ({error!r:.200})"
        raise _refusal(found.label, value, why) from error
    form.trim(parts, lambda part: bool(_tagged_attributes(found.trial(), {"": part}, depth + 2)))
    attributes = attributes and form.without_cached_hash(value, attributes)
    name: object = form.name
    tagged = _tagged_attributes(found, attributes, depth + 2)
    if (left_out := attributes.keys() - tagged.keys()) and form.comparison_needs(value, left_out):
        names = ", ".join(sorted(left_out))
        raise _refusal(found.label, value, f"its == or hash needs what cannot be stored: {names}")
    if tagged:
        name = _hinted(found, "scalar", np.array(form.name), "attributes", tagged)
    return [_TAGS["user"], name, _tagged(found, parts, depth + 1)]


def _tagged_attributes(found: _Found, attributes: dict[str, Any], depth: int) -> dict[str, Any]:
    """Leave out each one that cannot be stored, such as a lock, or a link back to its owner."""
    if found.is_in_an_attribute:  # only the outermost is left out, so that a cycle ends at once
        return {name: _tagged(found, each, depth) for name, each in attributes.items()}
    tagged = {}
    for name, each in attributes.items():
        trial = found.trial()
        trial.is_in_an_attribute = True
        with contextlib.suppress(InvalidArgumentError):
            tagged[name] = _tagged(trial, each, depth)
            found.arrays += trial.arrays
            found.format = max(found.format, trial.format)
    return tagged


def decode(data: Bytes, types: UserTypes, *, copy: bool) -> Any:
    """Return the value in `data`. Without `copy`, its arrays are views of `data`."""
    [length] = _LENGTH.unpack_from(data)
    end = _LENGTH.size + length
    header = data[_LENGTH.size : end]
    if length > 64:  # unpacking allocates for a list's claimed length; skipping does not
        checker = msgpack.Unpacker(max_buffer_size=len(header), read_size=len(header))
        checker.feed(header)
        checker.skip()

    def untag(items: list[Any]) -> Any:
        nonlocal end
        if not items or type(items[0]) is not msgpack.ExtType:
            return items
        tag, rest = _NAMES[items[0]], items[1:]
        if tag in ("array", "scalar"):
            if not _DTYPE.fullmatch(rest[0]) or any(type(n) is not int or n < 0 for n in rest[1]):
                raise ValueError("bad dtype or shape")
            end += -end % _ALIGNMENT
            array = np.frombuffer(data, rest[0], math.prod(rest[1]), end).reshape(rest[1])
            end += array.nbytes
            if copy and tag == "array":
                array = array.copy()
            if len(rest) > 2:
                return _HINTS[rest[2]](array, *rest[3:])
            return array[()] if tag == "scalar" else array
        return _user_value(types, *rest) if tag == "user" else _BUILDERS[tag](rest)

    value = msgpack.unpackb(header, list_hook=untag, unicode_errors="surrogatepass")
    if end != len(data):
        raise ValueError(f"{len(data)} bytes where the header describes {end}")
    return value


def _user_value(types: UserTypes, name: str | tuple[str, dict[str, Any]], parts: object) -> object:
    if isinstance(name, str):
        return types.build(name, parts)
    value = types.build(name[0], parts)
    types.restore(value, name[1])
    return value


def _objects(rest: list[Any]) -> Array:
    shape, is_memmap, strings = rest[0] if type(rest[0]) is tuple else (rest[0], False, None)
    array = object_array(rest[1:]).reshape(shape)
    if strings is not None and hasattr(np.dtypes, "StringDType"):  # numpy 1 lacks it
        array = array.astype(np.dtypes.StringDType(**strings))
    return array.view(np.memmap) if is_memmap else array


def _whole_text(array: Array, length: int) -> str:
    return array.tobytes().decode("utf-32-le", "surrogatepass")[:length]


_HINTS: dict[str, Callable[..., object]] = {
    "bytearray": lambda array, length: bytearray(array.tobytes()[:length]),
    "bytes_": lambda array, length: np.bytes_(array.tobytes()[:length]),
    "str_": lambda array, length: np.str_(_whole_text(array, length)),
    "memmap": lambda array: array.view(np.memmap),
    "longlong": lambda array: np.longlong(array.item()),
    "ulonglong": lambda array: np.ulonglong(array.item()),
    "shape": lambda shape, is_memmap, strings: (shape, is_memmap, strings),
    "attributes": lambda name, attributes: (name.item(), attributes),
}
_NAMES = {tag: name for name, tag in _TAGS.items()}
_BUILDERS: dict[str, Any] = {
    "standard": lambda rest: standard_types.BUILDERS[rest[0]](*rest[1:]),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": lambda rest: dict(zip(rest[::2], rest[1::2], strict=True)),
    "int": lambda rest: int.from_bytes(rest[0], "little", signed=True),
    "complex": lambda rest: complex(*rest),
    "objects": _objects,
}

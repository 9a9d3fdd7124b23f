"""The messages between a parent and its process: a header, and a pickle.

Where Linux's `memfd_create` exists, large buffers such as those of arrays go through a *region* of
shared memory in place of the socket. They are copied out of it, so that it can be used again.
"""

import enum
import functools
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

_HEADER = struct.Struct("<BQId")
HEADER_SIZE = _HEADER.size
_LARGE_BUFFER = 1 << 16
_PLAIN = {int, float, str, bytes, bool, type(None)}
_Cached = type(functools.cache(len))


class Kind(enum.IntEnum):
    INSTALL = 0
    CALL = 1
    RESULT = 2
    FAILURE = 3
    NOT_STARTED = 4
    """The gate was shut."""
    LOG = 5


class Header(NamedTuple):
    kind: int
    size: int
    """Of the body: the sizes of the buffers in the region, and then the pickle."""
    buffers: int
    seconds: float
    """How long a call took."""


def read_header(data: bytes | bytearray) -> Header:
    return Header._make(_HEADER.unpack_from(data))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """A cached function would go by its name, which no process finds in the main script."""
        if type(obj) is _Cached and not _is_importable(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)


def _is_importable(function: Any) -> bool:
    if function.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return False
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def dumps(value: Any, buffer_callback: Callable[[Any], bool] | None = None) -> bytes:
    if type(value) in _PLAIN:
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback).dump(value)
    return file.getvalue()


def encode(kind: Kind, value: Any, region: int | None = None, seconds: float = 0) -> bytes:
    sizes: list[int] = []
    offset = 0

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        nonlocal offset
        with buffer.raw() as data:
            if region is None or data.nbytes < _LARGE_BUFFER:
                return True
            done = 0
            while done < data.nbytes:
                done += os.pwrite(region, data[done:], offset + done)
            sizes.append(data.nbytes)
            offset += data.nbytes
        return False

    body = dumps(value, stays_in_the_pickle)
    if sizes:
        body = struct.pack(f"<{len(sizes)}Q", *sizes) + body
    return _HEADER.pack(kind, len(body), len(sizes), seconds) + body


def decode(
    header: Header,
    body: bytes | bytearray,
    region: int | None = None,
    allocate: Callable[[int], Any] = bytearray,
) -> Any:
    if region is None or not header.buffers:
        return pickle.loads(body)
    buffers, offset = [], 0
    for size in struct.unpack_from(f"<{header.buffers}Q", body):
        buffers.append(allocate(size))
        view, done = memoryview(buffers[-1]), 0
        while done < size:
            done += os.preadv(region, [view[done:]], offset + done)
        offset += size
    return pickle.loads(memoryview(body)[8 * header.buffers :], buffers=buffers)

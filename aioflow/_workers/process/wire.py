"""The messages between a parent and its process: a header, and a pickle.

Where Linux's `memfd_create` exists, large buffers such as those of arrays go through a *region* of
shared memory in place of the socket. They are copied out of it, so that it can be used again.
"""

import functools
import io
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle

_HEADER = struct.Struct("<BQId")
HEADER_SIZE = _HEADER.size
_LARGE_BUFFER = 1 << 16
_PLAIN = {int, float, str, bytes, bool, type(None)}
_Cached = type(functools.cache(len))


INSTALL, CALL, RESULT, FAILURE, NOT_STARTED, LOG = range(6)
"""The kinds of message. A call is not started if the gate is shut."""

Header = tuple[int, int, int, float]
"""The kind, the size of the body, the number of buffers in the region, and a call's seconds.

The body has the sizes of those buffers, and then the pickle.
"""
read_header = _HEADER.unpack_from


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


def encode(kind: int, value: Any, region: int | None = None, seconds: float = 0) -> bytes:
    if region is None or type(value) in _PLAIN:
        body = dumps(value)
        return _HEADER.pack(kind, len(body), 0, seconds) + body
    writer = _RegionWriter(region)
    body, sizes = dumps(value, writer.stays_in_the_pickle), writer.sizes
    if sizes:
        body = struct.pack(f"<{len(sizes)}Q", *sizes) + body
    return _HEADER.pack(kind, len(body), len(sizes), seconds) + body


class _RegionWriter:
    def __init__(self, region: int) -> None:
        self._region, self._offset = region, 0
        self.sizes: list[int] = []

    def stays_in_the_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        with buffer.raw() as data:
            if data.nbytes < _LARGE_BUFFER:
                return True
            done = 0
            while done < data.nbytes:
                done += os.pwrite(self._region, data[done:], self._offset + done)
        self.sizes.append(done)
        self._offset += done
        return False


def decode(
    body: bytes | bytearray,
    count: int = 0,
    region: int | None = None,
    allocate: Callable[[int], Any] = bytearray,
) -> Any:
    """Return the value of a message that has `count` buffers in `region`."""
    if region is None or not count:
        return pickle.loads(body)
    buffers, offset = [], 0
    for size in struct.unpack_from(f"<{count}Q", body):
        buffers.append(allocate(size))
        view, done = memoryview(buffers[-1]), 0
        while done < size:
            done += os.preadv(region, [view[done:]], offset + done)
        offset += size
    return pickle.loads(memoryview(body)[8 * count :], buffers=buffers)

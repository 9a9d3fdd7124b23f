"""The messages between a parent and its process: a header, and a pickle.

Where Linux's `memfd_create` exists, large buffers such as those of arrays go through a *region* of
shared memory in place of the socket. They are copied out of it, so that it can be used again.
"""

import functools
import io
import mmap
import os
import pickle
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

_HEADER = struct.Struct("<BQBId")
HEADER_SIZE = _HEADER.size
_LARGE_BUFFER = 1 << 16
_PLAIN = {int, float, str, bytes, bool, type(None)}
_Cached = type(functools.cache(len))


INSTALL, CALL, RESULT, FAILURE, NOT_STARTED, LOG = range(6)
"""The kinds of message. A call is not started if the gate is shut."""

Header = tuple[int, int, int, int, float]
"""The kind, the size of the body, a region and how many buffers are in it, and a call's seconds.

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


def encode(kind: int, value: Any, region: "Region | None" = None, seconds: float = 0) -> bytes:
    number = 0 if region is None else region.number
    if region is None or type(value) in _PLAIN:
        body = dumps(value)
        return _HEADER.pack(kind, len(body), number, 0, seconds) + body
    large: list[memoryview] = []

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes >= _LARGE_BUFFER:
            large.append(data)
        return data.nbytes < _LARGE_BUFFER

    body = dumps(value, stays_in_the_pickle)
    if large:
        region.write(large)
        body = struct.pack(f"<{len(large)}Q", *map(len, large)) + body
    return _HEADER.pack(kind, len(body), number, len(large), seconds) + body


def decode(
    body: bytes | bytearray,
    buffers: int = 0,
    region: "Region | None" = None,
    copy: Callable[[memoryview], Any] = bytearray,
) -> Any:
    """Return the value of a message that has so many buffers in `region`."""
    if region is None or not buffers:
        return pickle.loads(body)
    copies = region.read(struct.unpack_from(f"<{buffers}Q", body), copy)
    return pickle.loads(memoryview(body)[8 * buffers :], buffers=copies)


class Region:
    """Holds the large buffers of one call, and then those of its result. It only grows."""

    def __init__(self, number: int, descriptor: int) -> None:
        self.number, self.descriptor = number, descriptor
        self._memory: mmap.mmap | None = None

    def write(self, buffers: list[memoryview]) -> None:
        memory, start = self._mapped(sum(map(len, buffers))), 0
        for buffer in buffers:
            memory[start : start + len(buffer)] = buffer
            start += len(buffer)

    def read(self, sizes: Sequence[int], copy: Callable[[memoryview], Any]) -> list[Any]:
        copies, start = [], 0
        with memoryview(self._mapped(sum(sizes))) as memory:
            for size in sizes:
                copies.append(copy(memory[start : start + size]))
                start += size
        return copies

    def _mapped(self, size: int) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            if os.fstat(self.descriptor).st_size < size:
                os.ftruncate(self.descriptor, size)
            self._memory = mmap.mmap(self.descriptor, size)
        return self._memory

    def close(self) -> None:
        self._memory = None
        os.close(self.descriptor)

"""The messages between a parent and its process: a header, and a pickle.

Where Linux's `memfd_create` exists, large buffers such as those of arrays go through a *region* of
shared memory in place of the socket. They are copied out of it, so that it can be used again.
"""

import mmap
import os
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

from aioflow._workers.process.pickling import PLAIN, dumps

_HEADER = struct.Struct("<BQBId")
HEADER_SIZE = _HEADER.size
_LARGE_BUFFER = 1 << 16


INSTALL, SET_UP, CALL, TEAR_DOWN, RESULT, FAILURE, NOT_STARTED, LOG, SPAN = range(9)
"""The kinds of message. A call is not started if the gate is shut."""

Header = tuple[int, int, int, int, float]
"""The kind, the size of the body, a region and how many buffers are in it, and a call's seconds.

The body has the sizes of those buffers, and then the pickle.
"""
read_header = _HEADER.unpack_from


def request(kind: int) -> bytes:
    """Return a message that has no body."""
    return _HEADER.pack(kind, 0, 0, 0, 0)


def encode(kind: int, value: Any, region: "Region | None" = None, seconds: float = 0) -> bytes:
    number = 0 if region is None else region.number
    if region is None or type(value) in PLAIN:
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

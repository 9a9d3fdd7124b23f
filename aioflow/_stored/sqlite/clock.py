"""The time that the scripts see. It never runs backwards, and never stands still.

It follows the wall clock forwards. While that is behind, as after it was set back, it goes on at
the pace of the monotonic clock, which all the processes of a host share until it restarts.
"""

import struct
import time
from typing import NamedTuple

_STORED = struct.Struct(">qq")


class Reading(NamedTuple):
    """In microseconds."""

    time: int = 0
    monotonic: int = 2**63 - 1

    def next(self) -> "Reading":
        wall, monotonic = time.time_ns() // 1000, time.monotonic_ns() // 1000
        return Reading(max(wall, self.time + max(1, monotonic - self.monotonic)), monotonic)

    def packed(self) -> bytes:
        return _STORED.pack(*self)


def unpacked(stored: bytes) -> Reading:
    return Reading(*_STORED.unpack(stored))

"""The time that the scripts see. It never runs backwards, and never stands still.

It follows the wall clock forwards. While that is behind, as after it was set back, it goes on at
the pace of the monotonic clock. That clock means nothing after a restart or on another host, so it
is believed only as far as the wall clock agrees.
"""

import struct
import time
from typing import NamedTuple

_STORED = struct.Struct(">qqq")
_MOST_UNCONFIRMED = 10_000_000
"""How far it may go in one step at which the wall clock has not gone forwards at all."""


class Reading(NamedTuple):
    """In microseconds."""

    time: int = 0
    wall: int = 0
    monotonic: int = 0

    def next(self) -> "Reading":
        wall, monotonic = time.time_ns() // 1000, time.monotonic_ns() // 1000
        most = wall - self.wall if wall > self.wall else _MOST_UNCONFIRMED
        gain = max(1, min(monotonic - self.monotonic, most))
        return Reading(max(wall, self.time + gain), wall, monotonic)

    def packed(self) -> bytes:
        return _STORED.pack(*self)


def unpacked(stored: bytes) -> Reading:
    return Reading(*_STORED.unpack(stored))

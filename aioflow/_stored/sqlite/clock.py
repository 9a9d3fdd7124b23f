"""The time that the scripts see. It never runs backwards, and never stands still.

It follows the wall clock forwards. While that is behind, as after it was set back, it goes on at
the pace of the monotonic clock. That clock means nothing after a restart or on another host, so it
is believed only as far as the wall clock agrees.
"""

import struct
import time
from typing import NamedTuple

_STORED = struct.Struct(">qqqq")
_MOST_UNCONFIRMED = 10_000_000
"""How far it may go in one step at which the wall clock has not gone forwards at all."""


class Reading(NamedTuple):
    """In microseconds."""

    time: int = 0
    wall: int = 0
    monotonic: int = 0
    resumed: int = 0
    """The time of the last reading that came after a long pause."""

    def next(self, long_pause: float = float("inf")) -> "Reading":
        """`long_pause` is in seconds."""
        wall, monotonic = time.time_ns() // 1000, time.monotonic_ns() // 1000
        most = wall - self.wall if wall > self.wall else _MOST_UNCONFIRMED
        gain = max(1, min(monotonic - self.monotonic, most))
        now = max(wall, self.time + gain)
        has_paused = self.time > 0 and now - self.time > long_pause * 1e6
        return Reading(now, wall, monotonic, now if has_paused else self.resumed)

    def packed(self) -> bytes:
        return _STORED.pack(*self)


def unpacked(stored: bytes) -> Reading:
    return Reading(*_STORED.unpack(stored))

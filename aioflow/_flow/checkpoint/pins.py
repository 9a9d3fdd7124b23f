"""Copies of the locks by which SQLite tells other programs that it has a file open.

SQLite's own end when the process closes any descriptor of the file, as a step does that reads every
file in a folder. Another program then takes itself for the only user: it empties the shared memory,
which crashes this process, and deletes the log. Linux has locks that belong to one descriptor.

Closing those descriptors would do the same harm to a connection of the user's in this process. So
they are *parked* while the shared memory exists, which shows that someone has the file open.
"""

import contextlib
import os
import struct
import sys
import threading
from typing import NamedTuple

from aioflow._workers.forks import after_fork

if sys.platform == "linux":
    import fcntl

_PLACES = {"": (0x40000002, 510), "-shm": (128, 1)}
"""By a file's ending: the start and the length of what each connection locks in it."""


class _Pin(NamedTuple):
    descriptor: int
    database: str
    ending: str


_parked: list[_Pin] = []
_parking = threading.Lock()
"""A fork never finds it held, since that waits for every use of a checkpoint's file."""


class Pins:
    """Make them once a connection is open. Close that between `allow_closing` and `close`."""

    def __init__(self, database: str) -> None:
        self._pins: list[_Pin] = []
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # not every file system has such locks
                for ending in _PLACES:
                    self._pins.append(pin := _parked_or_new(database, ending))
                    _set_lock(pin, fcntl.F_RDLCK)

    def allow_closing(self) -> None:
        """Or the connection would take the pin for another user, and leave its log behind."""
        _unlock(self._pins[:1])

    def close(self) -> None:
        pins, self._pins = self._pins, []
        _unlock(pins)
        with _parking:
            pins += _parked
            _parked.clear()
            for pin in pins:
                if os.fstat(pin.descriptor).st_nlink and os.path.exists(pin.database + "-shm"):
                    _parked.append(pin)
                else:
                    os.close(pin.descriptor)


def _parked_or_new(database: str, ending: str) -> _Pin:
    with _parking:
        for pin in _parked:
            if os.path.samestat(os.fstat(pin.descriptor), os.stat(database + ending)):
                _parked.remove(pin)
                return pin._replace(database=database)
    return _Pin(os.open(database + ending, os.O_RDONLY), database, ending)


def _unlock(pins: list[_Pin]) -> None:
    for pin in pins:
        with contextlib.suppress(OSError):  # then it was never locked
            _set_lock(pin, fcntl.F_UNLCK)


def _set_lock(pin: _Pin, kind: int) -> None:
    flock = struct.pack("hhqqi0q", kind, os.SEEK_SET, *_PLACES[pin.ending], 0)
    fcntl.fcntl(pin.descriptor, fcntl.F_OFD_SETLK, flock)


def _close_in_a_child() -> None:
    """It has none of SQLite's locks yet, and would share those that its parent takes later."""
    while _parked:
        os.close(_parked.pop().descriptor)


after_fork(_close_in_a_child)

"""Copies of the locks by which SQLite tells other programs that it has a file open.

SQLite's own end when the process closes any descriptor of the file, as a step does that reads every
file in a folder. Another program then takes itself for the only user: it empties the shared memory,
which crashes this process, and deletes the log. Linux has locks that belong to one descriptor.
"""

import contextlib
import os
import struct
import sys

if sys.platform == "linux":
    import fcntl

_READERS_BYTES = 0x40000002, 510
"""The start and the length of what each connection locks in the database."""
_USERS_BYTE = 128, 1
"""The same in the shared memory."""


class Pins:
    """Make them once a connection is open. Close that between `allow_closing` and `close`."""

    def __init__(self, path: str) -> None:
        self._descriptors: list[int] = []
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # not every file system has such locks
                for ending, place in (("", _READERS_BYTES), ("-shm", _USERS_BYTE)):
                    self._descriptors.append(os.open(path + ending, os.O_RDONLY))
                    _set_lock(self._descriptors[-1], fcntl.F_RDLCK, *place)

    def allow_closing(self) -> None:
        """Or the connection would take the pin for another user, and leave its log behind."""
        if sys.platform == "linux" and self._descriptors:
            with contextlib.suppress(OSError):
                _set_lock(self._descriptors[0], fcntl.F_UNLCK, *_READERS_BYTES)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _set_lock(descriptor: int, kind: int, start: int, length: int) -> None:
    flock = struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, flock)

"""The memory that a step shares with all its processes, so that neither side waits to be told.

It starts with a flag for the parent and one for each process. No call starts while any is set. Then
comes each process's present call, so that a death or a timeout costs that one item alone.
"""

import mmap
import os
import struct
import sys

_STATUS = struct.Struct("qd")
_SET = b"\x01"


class Page:
    def __init__(self, processes: int, handle: int | str | None = None) -> None:
        """Make one or, with the `handle` of the parent's, open that."""
        self.processes = processes
        self._flags = 1 + processes
        self._first_status = self._flags + -self._flags % _STATUS.size
        size = self._first_status + processes * _STATUS.size
        self.handle: int | str
        if sys.platform == "win32":
            self.handle = handle or f"aioflow-{os.urandom(16).hex()}"
            self._memory = mmap.mmap(-1, size, tagname=str(self.handle))
        else:
            self.handle = _empty_file(size) if handle is None else handle
            self._memory = mmap.mmap(int(self.handle), size)

    def is_shut(self) -> bool:
        return self._memory.find(_SET, 0, self._flags) >= 0

    def set_parents_flag(self, is_set: bool) -> None:
        self._memory[0] = is_set

    def set_flag(self, process: int, is_set: bool) -> None:
        self._memory[1 + process] = is_set

    def set_status(self, process: int, serial: int, began: float) -> None:
        """`began` is by `time.monotonic`, which processes share. It is 0 once the call is over."""
        start = self._first_status + process * _STATUS.size
        # Not `pack_into`, which clears the memory first.
        self._memory[start : start + _STATUS.size] = _STATUS.pack(serial, began)

    def status(self, process: int) -> tuple[int, float]:
        return _STATUS.unpack_from(self._memory, self._first_status + process * _STATUS.size)

    def close(self) -> None:
        self._memory.close()
        if isinstance(self.handle, int):
            os.close(self.handle)


def _empty_file(size: int) -> int:
    import tempfile  # which is slow to import, and only the parent needs it

    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return os.dup(file.fileno())

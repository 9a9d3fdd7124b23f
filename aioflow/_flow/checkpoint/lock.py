"""The lock that keeps a second run out, and that ends with its process.

It is on a file of its own. The checkpoint has SQLite's locks, which `flock` would collide with on
macOS, and it is closed for each fork.
"""

import contextlib
import os
import sys

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class RunLock:
    def __init__(self, path: str) -> None:
        self._path = path
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """Return False if another run has it."""
        while True:
            self._descriptor = descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o666)
            try:
                _lock(descriptor)
                if os.path.samestat(os.fstat(descriptor), os.stat(self._path)):
                    return True
            except FileNotFoundError:  # its last holder has just removed it
                pass
            except (BlockingIOError, PermissionError):
                self.close()
                return False
            self.close()

    def release(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # Windows keeps a file that is open
                os.unlink(self._path)
            self.close()

    def close(self) -> None:
        """Leave the file where it is."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

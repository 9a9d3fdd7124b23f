"""Stopping short of a full disk.

Even a read writes to the log, and the log can be reused only once it has been moved into the file.
If the disk had no room for that move, nothing could be drained. So on a disk that is nearly full,
each transaction is moved at once, and those that add data must leave a margin.
"""

import os
import shutil
import sqlite3
import sys

from aioflow._stored.sqlite.errors import NoRoomError
from aioflow._stored.sqlite.schema import pragma

if sys.platform != "win32":
    import resource

_PLENTY = 128 << 20
"""In bytes: several times what one transaction can add."""
_LEAST_MARGIN, _MOST_MARGIN = 256 << 10, 16 << 20


def free_bytes(path: str) -> int:
    """Return by how much the file could grow."""
    free = shutil.disk_usage(os.path.dirname(path)).free
    if sys.platform != "win32":
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        if limit != resource.RLIM_INFINITY:
            return min(free, limit - os.path.getsize(path))
    return free


def is_tight(path: str) -> bool:
    return free_bytes(path) < _PLENTY


def require_room(database: sqlite3.Connection, path: str) -> None:
    """Call this before the commit of a transaction that adds data."""
    size = os.path.getsize(path)
    growth = pragma(database, "page_count") * pragma(database, "page_size") - size
    margin = min(max(size // 8, _LEAST_MARGIN), _MOST_MARGIN)
    if growth > 0 and free_bytes(path) < 2 * growth + margin:  # once in the log, once in the file
        raise NoRoomError

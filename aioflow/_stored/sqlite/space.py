"""Stopping short of a full disk.

Even a read writes to the log, and the log can be reused only once it has been moved into the file.
If the disk had no room for that move, nothing could be drained. So on a disk that is nearly full,
a transaction is committed only if there is room to move it, and is moved at once. Those that add
data must also leave a margin for the others.
"""

import os
import shutil
import sqlite3
import sys

from aioflow._sqlite.errors import NoRoomError
from aioflow._sqlite.opening import pragma

if sys.platform != "win32":
    import resource

_PLENTY = 128 << 20
"""In bytes: the largest margin, and more than one transaction can add."""
_LEAST_MARGIN, _MOST_MARGIN = 256 << 10, 64 << 20
"""Between these, it is the file's size: one tick may rewrite most of the content."""
USUAL_CACHE_PAGES, TIGHT_CACHE_PAGES = 500, 16
"""With so small a cache, most of a transaction is in the log before its commit."""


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


def require_room(
    database: sqlite3.Connection, path: str, adds_data: bool, is_log_stuck: bool
) -> None:
    """Call this before a commit, with a cache of `TIGHT_CACHE_PAGES`."""
    size, page_size = os.path.getsize(path), pragma(database, "page_size")
    growth = pragma(database, "page_count") * page_size - size
    not_yet_logged = 2 * TIGHT_CACHE_PAGES * page_size
    margin = min(max(size, _LEAST_MARGIN), _MOST_MARGIN) if adds_data else 0
    takes_room = growth > 0 or (adds_data and is_log_stuck)
    if takes_room and free_bytes(path) < max(growth, 0) + not_yet_logged + margin:
        raise NoRoomError


def pages_to_move(path: str) -> int:
    """Return how many pages one transaction can safely move. Each changes a few others too."""
    return max(1, free_bytes(path) // (8 * 4096))


def has_long_log(path: str) -> bool:
    return os.path.getsize(path + "-wal") > _LEAST_MARGIN

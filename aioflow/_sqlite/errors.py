"""What SQLite's errors mean to a caller."""

import sqlite3

from aioflow._base.errors import BackendError

_FAILED_WRITES = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE
"""A quota or a limit on files' sizes gives a plain write error."""


class NoRoomError(Exception):
    """A transaction would take the last of the disk."""


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def is_busy(error: BaseException) -> bool:
    return _code(error) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def is_full(error: BaseException) -> bool:
    codes = *_FAILED_WRITES, sqlite3.SQLITE_IOERR_SHMSIZE
    return isinstance(error, NoRoomError) or _code(error) in codes


def may_have_committed(error: BaseException) -> bool:
    """Any other error of a commit can come after its last page has reached the log."""
    return _code(error) not in _FAILED_WRITES


def full(name: str) -> BackendError:
    return BackendError(f"the disk that holds {name} is full; nothing was written")


def locked(name: str) -> BackendError:
    return BackendError(
        f"{name} is locked by another program, or by a process that was stopped while it wrote"
    )


def explained(name: str, error: BaseException) -> BackendError:
    if isinstance(error, BackendError):
        return BackendError(str(error))
    if is_busy(error):
        return locked(name)
    if is_full(error):
        return full(name)
    if _code(error) == sqlite3.SQLITE_NOTADB:
        return BackendError(f"{name} is not a SQLite database, or is corrupt")
    if _code(error) & 0xFF == sqlite3.SQLITE_CORRUPT:
        return BackendError(f"{name} is corrupt: {error}")
    if isinstance(error, sqlite3.Error | OSError):
        return BackendError(f"{name} cannot be used: {error}")
    return BackendError(f"a call on {name} failed: {error!r:.200}")

"""Creating and opening a file, and telling our files from others."""

import contextlib
import os
import sqlite3
from pathlib import Path
from typing import NamedTuple

from aioflow._base.errors import BackendError
from aioflow._sqlite.location import Location

_LONGEST_PATH, _LONGEST_NAME = 504, 247
"""In bytes, on Unix. SQLite takes 512 and a file system 255, with the `-journal` that is added."""


class Layout(NamedTuple):
    """One kind of file."""

    application_id: int
    format: int
    tables: tuple[str, ...]
    """The statements that create them."""
    largest_to_check: int
    """In bytes. A larger file would take too long to read through whenever it is opened."""
    busy_seconds: float
    """How long one try waits for SQLite's own lock. A fork waits for that try."""


def pragma(database: sqlite3.Connection, name: str) -> int:
    [(value,)] = database.execute(f"PRAGMA {name}").fetchall()
    return int(value)


def _connect(path: str, mode: str, layout: Layout) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{Path(path).as_uri()}?mode={mode}",
        uri=True,
        timeout=layout.busy_seconds,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=512,
    )


def prepare(location: Location, layout: Layout, may_create: bool) -> None:
    """Make sure that the file is one of ours. One that is not stays as it is."""
    path = location.path
    require_access(location, may_create)
    if os.path.exists(path):
        # Closing a connection that may write would move another program's log into its file.
        mode = "ro" if os.path.exists(path + "-wal") else "rw"
        with contextlib.closing(_connect(path, mode, layout)) as database:
            database.execute("BEGIN")
            if not _is_blank(database, location, layout):
                _require_sound(database, location, layout)
                return
    if not may_create:
        raise BackendError(f"{location.name} is empty")
    with contextlib.closing(_connect(path, "rwc", layout)) as database:
        database.execute("PRAGMA auto_vacuum = INCREMENTAL")
        database.execute("BEGIN IMMEDIATE")
        if _is_blank(database, location, layout):  # another process may have been quicker
            _remove_stale_log(database, path)
            for statement in layout.tables:
                database.execute(statement)
            database.execute(f"PRAGMA application_id = {layout.application_id}")
            database.execute(f"PRAGMA user_version = {layout.format}")
        database.execute("COMMIT")


def _remove_stale_log(database: sqlite3.Connection, path: str) -> None:
    """The clients of a deleted file of this name may still be using it."""
    if database.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
        for ending in ("-wal", "-shm"):
            Path(path + ending).unlink(missing_ok=True)


def open_prepared(location: Location, layout: Layout) -> sqlite3.Connection:
    database = _connect(location.path, "rw", layout)
    try:
        if _is_blank(database, location, layout):
            raise BackendError(f"{location.name} was emptied")
        if database.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
            raise BackendError(f"{location.name} is on a file system that cannot keep SQLite's log")
        database.execute(f"PRAGMA synchronous = {location.synchronous}")
        database.execute("PRAGMA fullfsync = ON")  # macOS's plain fsync does not reach the disk
        database.execute("PRAGMA secure_delete = OFF")  # or each blob would be written twice
        database.execute(f"PRAGMA journal_size_limit = {16 << 20}").fetchall()
        pragma(database, "data_version")  # a first read opens the log
    except BaseException:
        database.close()
        raise
    return database


def require_access(location: Location, may_create: bool) -> None:
    """SQLite says "unable to open database file" for most of these."""
    path, folder = location.path, os.path.dirname(location.path)
    if os.name == "posix" and len(os.fsencode(path)) > _LONGEST_PATH:
        trouble = f"has a path of over {_LONGEST_PATH} bytes, which SQLite cannot open"
    elif os.name == "posix" and len(os.fsencode(os.path.basename(path))) > _LONGEST_NAME:
        trouble = f"has a name of over {_LONGEST_NAME} bytes, which SQLite cannot open"
    elif not os.path.isdir(folder):
        trouble = "cannot be opened: its folder does not exist"
    elif not os.access(folder, os.W_OK):
        trouble = "cannot be opened: its folder is read-only, and SQLite keeps its log there"
    elif not os.path.exists(path):
        trouble = "" if may_create else "does not exist"
    elif not os.path.isfile(path):
        trouble = "is a folder, or something else than a file"
    elif not os.access(path, os.R_OK | os.W_OK):
        trouble = "is read-only, or may not be read"
    elif os.path.getsize(path) == 1:  # SQLite would take it for empty, and overwrite it
        trouble = "is not a SQLite database"
    else:
        trouble = ""
    if trouble:
        raise BackendError(f"{location.name} {trouble}")


def _is_blank(database: sqlite3.Connection, location: Location, layout: Layout) -> bool:
    """Return whether it holds nothing yet. Raise if it is someone else's, or too new."""
    owner, version = pragma(database, "application_id"), pragma(database, "user_version")
    if owner == layout.application_id:
        if version > layout.format:
            raise BackendError(
                f"{location.name} has format version {version}, and this release of aioflow reads "
                f"versions up to {layout.format}: upgrade it"
            )
        return False
    if owner.to_bytes(4, signed=True).startswith(b"aio"):
        raise BackendError(
            f"{location.name} is another kind of aioflow file; a checkpoint and a back end each "
            "need a file of their own"
        )
    if owner or version or database.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
        raise BackendError(
            f"{location.name} is another program's database; give aioflow a file of its own"
        )
    return True


def _require_sound(database: sqlite3.Connection, location: Location, layout: Layout) -> None:
    if pragma(database, "page_count") * pragma(database, "page_size") <= layout.largest_to_check:
        [(verdict,)] = database.execute("PRAGMA quick_check(1)").fetchall()
        if verdict != "ok":
            raise BackendError(f"{location.name} is corrupt: {verdict.splitlines()[-1]}")

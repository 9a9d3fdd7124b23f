"""One open connection to the file, and its transactions."""

import contextlib
import sqlite3
from collections.abc import Sequence
from typing import Any

from aioflow._stored.sqlite import clock, schema, space
from aioflow._stored.sqlite.interpreter import Interpreter
from aioflow._stored.sqlite.location import Location

_BYTES_BETWEEN_LOOKS = 1 << 14
"""New data between two looks at the disk's free space."""


class Database:
    def __init__(self, location: Location) -> None:
        self._path = location.path
        self.sql = schema.open_prepared(location)
        self._interpreter = Interpreter(self.sql)
        self._data_version: int | None = None
        """It changes when another connection commits."""
        self._clock = clock.Reading()
        self._look_at_disk()
        self._has_new_data = self._has_unmoved_data = False

    @property
    def now(self) -> int:
        """The time of the present transaction, in microseconds. It is later than all before."""
        return self._clock.time

    def begin(self) -> None:
        """Take the write lock."""
        self.sql.execute("BEGIN IMMEDIATE")
        version = schema.pragma(self.sql, "data_version")
        if version != self._data_version:
            self._interpreter.forget()
            self._clock, self._data_version = self._stored_clock(), version
        self._clock = self._clock.next()

    def _stored_clock(self) -> clock.Reading:
        rows = self.sql.execute("SELECT value FROM hashes WHERE key = ?", [b"clock"]).fetchall()
        return clock.unpacked(rows[0][0]) if rows else clock.Reading()

    def present_time(self) -> int:
        """Return what `now` would be in a transaction that began here."""
        return self._stored_clock().next().time

    def run(self, script: str, prefix: bytes, arguments: Sequence[bytes]) -> Any:
        return self._interpreter.run(script, self.now, prefix + b"meta", arguments)

    def forget_cache(self) -> None:
        """Have the next transaction start afresh, as it must once plain SQL has changed keys."""
        self._data_version = None

    def finish_scripts(self) -> list[tuple[bytes, bytes]]:
        """Write what they have changed, and return what they have published, by channel."""
        return self._interpreter.finish(self._clock.packed())

    def check_room_for_new_data(self, nbytes: int) -> None:
        self._has_new_data = True
        self._bytes_since_looking += nbytes
        if self._bytes_since_looking > _BYTES_BETWEEN_LOOKS:
            self._look_at_disk()
        if self._is_disk_tight:
            space.require_room(self.sql, self._path)

    def _look_at_disk(self) -> None:
        self._is_disk_tight, self._bytes_since_looking = space.is_tight(self._path), 0

    def return_free_pages(self, count: int) -> None:
        """The file shrinks when the log is next moved into it."""
        self._has_new_data = True
        for _ in range(count):  # Python's sqlite3 may stop this statement after one page
            self.sql.execute("PRAGMA incremental_vacuum(1)").fetchall()

    def commit(self) -> None:
        self.sql.execute("COMMIT")
        if self._is_disk_tight:
            self.move_log_into_file()

    def roll_back(self, disk_is_full: bool) -> None:
        self.forget_cache()
        with contextlib.suppress(sqlite3.Error):
            self.sql.rollback()
        if disk_is_full:
            self._is_disk_tight = True
            self.move_log_into_file()

    def rest(self) -> None:
        """Call this now and then. Once new data stops coming, it is moved out of the log."""
        self._look_at_disk()
        if self._has_unmoved_data and not self._has_new_data:
            self.move_log_into_file()
        self._has_unmoved_data, self._has_new_data = self._has_new_data, False

    def move_log_into_file(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # the data is safe in the log
            self.sql.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

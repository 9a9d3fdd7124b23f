"""A SQLite file, as another program sees it, and the way to a client's own link to it."""

import contextlib
import fnmatch
import sqlite3
from urllib.parse import quote

KEYED_TABLES = "hashes", "sorted_sets", "lists", "chunks", "uploads"


def link_of(backend):
    return backend._catalog._store._link


class SqliteFile:
    def __init__(self, path):
        self.path = path
        self.url = f"sqlite:///{quote(str(path))}"

    def opened(self):
        database = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        return contextlib.closing(database)

    def rows(self, statement, *parameters):
        with self.opened() as database:
            return database.execute(statement, parameters).fetchall()

    def keys(self, pattern="aioflow:*"):
        rows = self.rows(" UNION ".join(f"SELECT key FROM {table}" for table in KEYED_TABLES))
        return [key for (key,) in rows if fnmatch.fnmatchcase(key, pattern.encode())]

    def bytes_used(self, pattern="*"):
        """Count the bytes in the rows of these keys."""
        rows = [
            row
            for table in KEYED_TABLES
            for row in self.rows(f"SELECT key, * FROM {table}")
            if fnmatch.fnmatchcase(row[0], pattern.encode())
        ]
        return sum(len(cell) if isinstance(cell, bytes) else 8 for row in rows for cell in row[1:])

    def is_sound(self):
        return self.rows("PRAGMA integrity_check") == [("ok",)]

    @contextlib.contextmanager
    def locked(self):
        with self.opened() as database:
            database.execute("BEGIN IMMEDIATE")
            yield

"""What is done to the tables without a script: blobs, looking, sweeping and tidying."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from aioflow._sqlite.opening import pragma
from aioflow._stored import keys
from aioflow._stored.sqlite.database import Database
from aioflow._stored.sqlite.schema import KEYED_TABLES
from aioflow._stored.store import FIRST_PAGE, UNADOPTED_MS, Chunk

Row = tuple[Any, ...]

PAGE = 1000
"""Rows in one job."""
_FEW_ROWS = 16
"""The same for chunks, or when the log has little room."""
_END = b"\xff"
"""It sorts after the ASCII that follows a prefix in any key."""
_SPARE_PAGES = 2048
"""Free pages that are kept for reuse in any case. As many again are returned in one step."""


# Blobs


def put_chunks(database: Database, chunks: Sequence[Chunk]) -> None:
    execute = database.sql.execute
    for key, data in chunks:
        if execute("INSERT OR IGNORE INTO chunks VALUES (?, ?)", (key, data)).rowcount:
            execute("INSERT INTO uploads VALUES (?, ?)", (key, database.now))


def drop_chunks(database: Database, chunk_keys: Sequence[bytes]) -> None:
    rows = [(key,) for key in chunk_keys]
    database.sql.executemany("DELETE FROM chunks WHERE key = ?", rows)
    database.sql.executemany("DELETE FROM uploads WHERE key = ?", rows)


def read_chunks(database: Database, spans: Sequence[tuple[bytes, int, int]]) -> list[bytes]:
    with database.sql as sql:
        sql.execute("BEGIN")  # or a row id could be reused before it is read
        return [_read_span(sql, *span) for span in spans]


def _read_span(sql: sqlite3.Connection, key: bytes, start: int, stop: int) -> bytes:
    rows = sql.execute("SELECT rowid FROM chunks WHERE key = ?", [key]).fetchall()
    if not rows:
        return b""
    with sql.blobopen("chunks", "data", rows[0][0], readonly=True) as blob:
        blob.seek(min(start, len(blob)))
        return blob.read(stop - start)


def chunk_lengths(database: Database, chunk_keys: Sequence[bytes]) -> list[int]:
    statement = "SELECT coalesce(max(length(data)), 0) FROM chunks WHERE key = ?"
    return [database.sql.execute(statement, [key]).fetchall()[0][0] for key in chunk_keys]


# Looking. A page goes on from the last row of the one before.


def fields(database: Database, key: bytes, names: Sequence[bytes]) -> list[bytes | None]:
    places = ", ".join("?" * len(names))
    statement = f"SELECT field, value FROM hashes WHERE key = ? AND field IN ({places})"
    found = dict(database.sql.execute(statement, (key, *names)).fetchall())
    return [found.get(name) for name in names]


def hash_page(database: Database, last: Row | None, key: bytes) -> list[Row]:
    return database.sql.execute(
        "SELECT field, value FROM hashes WHERE key = ? AND field >= ? ORDER BY field LIMIT ?",
        (key, last[0] + b"\0" if last else b"", PAGE),
    ).fetchall()


def list_page(database: Database, last: Row | None, key: bytes) -> list[Row]:
    return database.sql.execute(
        "SELECT position, value FROM lists WHERE key = ? AND position > ? "
        "ORDER BY position LIMIT ?",
        (key, last[0] if last else 0, PAGE),
    ).fetchall()


def sorted_page(
    database: Database, last: Row | None, key: bytes, least: float, most: float
) -> list[Row]:
    score, member = (last[0], last[1] + b"\0") if last else (least, b"")
    return database.sql.execute(
        "SELECT score, member FROM sorted_sets WHERE key = ? AND (score, member) >= (?, ?) "
        "AND score <= ? ORDER BY score, member LIMIT ?",
        (key, score, member, most, PAGE if last else FIRST_PAGE),
    ).fetchall()


def count_sorted(database: Database, key: bytes, most: float) -> int:
    statement = "SELECT count(*) FROM sorted_sets WHERE key = ? AND score <= ?"
    return int(database.sql.execute(statement, (key, most)).fetchall()[0][0])


def object_page(
    database: Database, last: Row | None, container: str, names: Sequence[bytes]
) -> list[Row]:
    """Return objects' prefixes, each with these fields of its `meta`."""
    start = keys.container_prefix(container)
    after = last[0] + _END if last else start
    rows: list[Row] = []
    while len(rows) < PAGE and (owner := _next_owner(database, "hashes", after, start + _END)):
        prefix, after = owner[0], owner[0] + _END
        if any(values := fields(database, prefix + b"meta", names)):
            rows.append((prefix, values))
    return rows


def _next_owner(database: Database, table: str, after: bytes, before: bytes) -> keys.Owner | None:
    statement = f"SELECT min(key) FROM {table} WHERE key > ? AND key < ?"
    [(key,)] = database.sql.execute(statement, (after, before)).fetchall()
    return key and keys.parse(key)


# Removing


def sweep(database: Database, table: str, start: bytes, after: bytes) -> bytes | None:
    """Delete a slice of what earlier incarnations have left, among the keys that have this `start`.

    Return the key after which to go on, or None at the end.
    """
    database.forget_cache()
    columns = KEYED_TABLES[table]
    most = _FEW_ROWS if table == "chunks" or database.is_disk_tight else PAGE
    for _ in range(PAGE):
        if not (owner := _next_owner(database, table, after, start + _END)):
            return None
        prefix, incarnation = owner
        first = prefix + (b"meta" if incarnation is None else incarnation + b":")
        if incarnation not in (None, *fields(database, prefix + b"meta", [b"incarnation"])):
            some = f"SELECT {columns} FROM {table} WHERE key > ? AND key < ? LIMIT ?"
            statement = f"DELETE FROM {table} WHERE ({columns}) IN ({some})"
            most -= database.sql.execute(statement, (first, first + _END, most)).rowcount
            if not most:
                break
        after = first + _END
    return after


def tidy(database: Database) -> bool:
    """Remove what dead clients have left, and return free space. Say whether more remains."""
    sql, long_ago = database.sql, database.now - 1000 * UNADOPTED_MS
    sql.execute("DELETE FROM wake_ups WHERE time < ?", [long_ago])
    statement = "SELECT key FROM uploads WHERE time < ? LIMIT ?"
    expired = [key for (key,) in sql.execute(statement, (long_ago, _FEW_ROWS)).fetchall()]
    drop_chunks(database, expired)
    is_sparse = pragma(sql, "freelist_count") > max(2 * _SPARE_PAGES, pragma(sql, "page_count") / 2)
    returns_pages = is_sparse and not database.is_log_stuck  # or the log would only grow
    if returns_pages:
        database.return_free_pages(_SPARE_PAGES)
    return returns_pages or bool(expired)

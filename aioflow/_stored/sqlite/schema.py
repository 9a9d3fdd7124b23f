"""The tables. `docs/sqlite-format.md` explains them."""

from aioflow._sqlite.opening import Layout

KEYED_TABLES = {
    "hashes": "rowid",
    "sorted_sets": "key, member",
    "lists": "rowid",
    "chunks": "rowid",
}
"""Those that hold objects' keys, with the columns that pick out one row."""
_TABLES = (
    "CREATE TABLE hashes (key BLOB, field BLOB, value BLOB, UNIQUE (key, field))",
    "CREATE TABLE sorted_sets (key BLOB, member BLOB, score REAL, PRIMARY KEY (key, member)) "
    "WITHOUT ROWID",
    "CREATE INDEX sorted_sets_in_order ON sorted_sets (key, score, member)",
    "CREATE TABLE lists (position INTEGER PRIMARY KEY, key BLOB, value BLOB)",
    "CREATE INDEX lists_by_key ON lists (key)",
    "CREATE TABLE chunks (key BLOB UNIQUE, data BLOB)",
    "CREATE TABLE uploads (key BLOB PRIMARY KEY, time INTEGER) WITHOUT ROWID",
    "CREATE TABLE wake_ups (client BLOB PRIMARY KEY, notice BLOB, time INTEGER) WITHOUT ROWID",
)
LAYOUT = Layout(int.from_bytes(b"aiof"), 1, _TABLES, largest_to_check=16 << 20, busy_seconds=0.02)

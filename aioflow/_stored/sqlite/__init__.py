"""A SQLite file as a store. `docs/sqlite-format.md` describes the file."""

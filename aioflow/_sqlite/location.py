"""Where a file is, and what messages call it."""

import os
from typing import NamedTuple


class Location(NamedTuple):
    path: str
    """Absolute and without links, so that every process finds the same files beside it."""
    synchronous: str
    noun: str = "SQLite file"

    @property
    def name(self) -> str:
        return f"the {self.noun} {self.path!r}"


def real_path(path: str) -> str | None:
    """Return the path for a `Location`, or None if it names no file."""
    if path in ("", ":memory:") or "\0" in path:
        return None
    return os.path.realpath(os.path.expanduser(path))

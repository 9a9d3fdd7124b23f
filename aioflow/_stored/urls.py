"""Which store a URL names. Its libraries are imported only then."""

import os
from collections.abc import Callable
from functools import partial

from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._sqlite.location import Location
from aioflow._stored.home import Home
from aioflow._stored.sqlite import location
from aioflow._stored.store import Store

Url = str | os.PathLike[str]
_ENDINGS_OF_FILES = ".db", ".sqlite", ".sqlite3"


def store_maker(url: Url, wait: float = 0, may_create: bool = True) -> Callable[[Home], Store]:
    if isinstance(url, os.PathLike):
        return _sqlite(location.from_path(os.fsdecode(url)), wait, may_create)
    if not isinstance(url, str):
        raise InvalidArgumentError(f"url must be a str, a path or None; got a {type(url).__name__}")
    url = url.strip()
    if url.lower().startswith("sqlite"):
        return _sqlite(location.from_url(url), wait, may_create)
    if "://" not in url and url.lower().endswith(_ENDINGS_OF_FILES):
        raise InvalidArgumentError("url looks like a file's path: write it as sqlite:///path")
    try:
        import msgpack  # noqa: F401

        from aioflow._stored.redis.store import RedisStore
    except ModuleNotFoundError as error:
        raise BackendError(f"a Redis URL needs aioflow's `redis` extra: {error}") from error
    return partial(RedisStore, url, wait)


def _sqlite(where: Location, wait: float, may_create: bool) -> Callable[[Home], Store]:
    try:
        import msgpack  # noqa: F401

        from aioflow._stored.sqlite.store import SqliteStore
    except ModuleNotFoundError as error:
        raise BackendError(f"a SQLite file needs aioflow's `sqlite` extra: {error}") from error
    return partial(SqliteStore, where, wait, may_create)

"""A SQLite file as a `Store`."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._sqlite import errors
from aioflow._sqlite.location import Location
from aioflow._stored import keys
from aioflow._stored.home import Home
from aioflow._stored.sqlite import tables
from aioflow._stored.sqlite.database import Database
from aioflow._stored.sqlite.link import Link, Request
from aioflow._stored.sqlite.schema import KEYED_TABLES
from aioflow._stored.sqlite.tables import Row
from aioflow._stored.sqlite.ticker import SqliteTicker
from aioflow._stored.sqlite.worker import Job
from aioflow._stored.store import FIRST_PAGE, Chunk, Connection, Runs, Store, TickSource


def _run(database: Database, script: str, prefix: bytes, args: Sequence[object]) -> Any:
    as_bytes = [each if isinstance(each, bytes) else str(each).encode() for each in args]
    return database.run(script, prefix, as_bytes)


async def _rows(
    link: Link, page_of: Callable[..., list[Row]], first_page: int | None = None, **which: Any
) -> AsyncIterator[Row]:
    last, full = None, first_page or tables.PAGE
    while True:
        page = await link.read(partial(page_of, last=last, **which))
        for row in page:
            yield row
        if len(page) < full:
            return
        last, full = page[-1], tables.PAGE


class SqliteConnection(Connection):
    def __init__(self, link: Link) -> None:
        self._link = link
        self.client_prefix, self.path = link.wake_ups.client_prefix, link.path

    @property
    def name(self) -> str:
        return self._link.name

    async def check(self) -> bool:
        await self._link.prepare_for_a_client()
        return self._link.was_away()

    async def run(self, script: str, prefix: bytes, *args: object) -> Any:
        return await self._link.write(partial(_run, script=script, prefix=prefix, args=args))

    def ticker(self, source: TickSource) -> SqliteTicker:
        return SqliteTicker(self._link, source)

    def silence(self) -> str:
        return f"{self.name} is locked, or busy with a large call"

    def full(self) -> BackendError:
        return errors.full(self.name)

    async def sweep(self, prefix: bytes) -> None:
        for table in KEYED_TABLES:
            after: bytes | None = prefix
            while after is not None:
                step = partial(tables.sweep, table=table, start=prefix, after=after)
                after = await self._link.write(step)

    async def put_chunks(self, chunks: Sequence[Chunk]) -> None:
        nbytes = sum(len(data) for _, data in chunks)
        await self._link.write(partial(tables.put_chunks, chunks=chunks), nbytes)

    def drop_chunks(self, keys: Sequence[bytes]) -> None:
        if not self._link.home.closed:
            drop = partial(tables.drop_chunks, chunk_keys=keys)
            Request(self._link, drop, writes=True).then(lambda _: None)

    async def read_chunks(self, spans: Sequence[tuple[bytes, int, int]]) -> list[bytes]:
        return await self._link.read(partial(tables.read_chunks, spans=spans))

    async def chunk_lengths(self, keys: Sequence[bytes]) -> list[int]:
        return await self._link.read(partial(tables.chunk_lengths, chunk_keys=keys))

    async def fields(self, key: bytes, names: Sequence[bytes]) -> list[bytes | None]:
        return await self._link.read(partial(tables.fields, key=key, names=names))

    async def hash_items(self, key: bytes) -> AsyncIterator[tuple[bytes, bytes]]:
        async for field, value in _rows(self._link, tables.hash_page, key=key):
            yield field, value

    async def list_items(self, key: bytes) -> AsyncIterator[bytes]:
        async for _, value in _rows(self._link, tables.list_page, key=key):
            yield value

    async def sorted_items(
        self, key: bytes, above: float = -math.inf, up_to: float = math.inf
    ) -> AsyncIterator[tuple[bytes, float]]:
        least = math.nextafter(above, math.inf) if above > -math.inf else above
        which = {"key": key, "least": least, "most": up_to}
        async for score, member in _rows(self._link, tables.sorted_page, FIRST_PAGE, **which):
            yield member, score

    async def count_sorted(self, key: bytes, up_to: float = math.inf) -> int:
        return await self._link.read(partial(tables.count_sorted, key=key, most=up_to))

    async def time(self) -> float:
        return await self._link.read(lambda database: database.present_time() / 1000)


class _BlockingRuns(Job):
    """Nobody waits for these."""

    writes = True

    def __init__(self, script: str, runs: Runs) -> None:
        self._script, self._runs = script, runs

    def work(self, database: Database) -> None:
        for _, prefix, args in self._runs:
            _run(database, self._script, prefix, args)


class SqliteStore(Store):
    def __init__(self, location: Location, wait: float, may_create: bool, home: Home) -> None:
        self._link, self._wait = Link(location, may_create, home), wait
        self._blocking_runs: _BlockingRuns | None = None
        home.store_name = location.name

    async def start(self) -> None:
        opening = Request(self._link, lambda _: None)
        opening.patience = max(opening.patience, self._wait)
        await opening.outcome()

    async def close(self) -> None:
        await self._link.close()

    def connect(self) -> SqliteConnection:
        return SqliteConnection(self._link)

    async def objects(
        self, container: str, fields: Sequence[bytes]
    ) -> AsyncIterator[tuple[bytes, list[bytes | None]]]:
        found = _rows(self._link, tables.object_page, container=container, names=fields)
        async for prefix, values in found:
            yield prefix, values

    async def sweep(self, container: str) -> None:
        await self.connect().sweep(keys.container_prefix(container))

    # From another thread

    def run_blocking(self, script: str, runs: Runs) -> None:
        self.close_blocking()
        if runs:
            self._blocking_runs = _BlockingRuns(script, runs)
            self._link.worker.add(self._blocking_runs)

    def close_blocking(self) -> None:
        if self._blocking_runs is not None:
            self._link.worker.recall(self._blocking_runs)

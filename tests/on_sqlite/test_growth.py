"""What grows with the content or the traffic, and what does not. Times are in a benchmark."""

import asyncio
import sys

import numpy as np
import pytest
from helpers import drain, eventually
from sqlite_files import link_of

import aioflow
from aioflow._stored.sqlite import link, tables

pytestmark = pytest.mark.real_time


async def steps_of_sqlite(backend, calls):
    """Count the instructions that SQLite runs for them, starting with an empty cache."""
    steps = 0

    def count():
        nonlocal steps
        steps += 1

    def start(database):
        database.forget_cache()
        database.sql.set_progress_handler(count, 1)

    await link_of(backend).read(start)
    await calls()
    await link_of(backend).read(lambda database: database.sql.set_progress_handler(None, 1))
    return steps


async def test_a_call_costs_the_same_however_much_is_stored(sqlite_file):
    async with aioflow.connect(sqlite_file.url, lease_ms=3_600_000) as backend:
        q = await backend.fifo_queue("q")
        barrier = await backend.barrier("b", [int, int], ttl_ms=1e9, remember_ms=1e9)
        staging = await backend.staging_map("m", ordered=True)
        keys = iter(range(10**6))

        async def calls():
            for key in [next(keys) for _ in range(30)]:
                await q.enqueue("new")
                async with q.lease(2):
                    await barrier.insert(0, key, 1)
                    await barrier.insert(1, key, 2)
                    await barrier.take()
                await staging.stage(key, "new")
                await staging.unstage_no_key()
            await backend.list()

        costs = []
        for size in (500, 5000):
            await q.enqueue_many([str(number) * 2 for number in range(size)])
            await barrier.insert_many(0, [next(keys) for _ in range(size)], [0] * size)
            await asyncio.gather(*(staging.stage(next(keys), "old") for _ in range(size)))
            costs.append(await steps_of_sqlite(backend, calls))
    assert costs[1] < 1.3 * costs[0]


@pytest.mark.parametrize("usual", [0.005, 0.000123, 0.00001])
async def test_threads_switch_quickly_during_a_transaction_and_only_then(sqlite_file, usual):
    default = sys.getswitchinterval()
    try:
        sys.setswitchinterval(usual)
        usual = sys.getswitchinterval()
        async with aioflow.connect(sqlite_file.url) as backend:
            for _ in range(20):
                assert await link_of(backend).write(lambda _: sys.getswitchinterval()) < 60e-6
            assert sys.getswitchinterval() == usual
            await link_of(backend).write(lambda _: sys.setswitchinterval(0.25))
            assert sys.getswitchinterval() == 0.25
    finally:
        sys.setswitchinterval(default)


async def test_the_file_does_not_grow_with_traffic(sqlite_file):
    url, pages = f"{sqlite_file.url}?synchronous=normal", []
    for _ in range(8):
        async with aioflow.connect(url) as here, aioflow.connect(url) as there:
            q, other = await here.fifo_queue("q"), await there.fifo_queue("q")
            for _ in range(10):
                values = [bytes(size) for size in (10, 500, 5000, 50_000)] * 10
                await asyncio.gather(q.dequeue_many(len(values)), other.enqueue_many(values))
        pages += sqlite_file.rows("PRAGMA page_count")[0]
    assert pages[-1] < 2 * min(pages)  # with 80 times that much written
    assert sqlite_file.keys() == [b"aioflow:{/q}:meta"]


async def test_freed_space_is_returned(sqlite_file, monkeypatch):
    monkeypatch.setattr(link, "_TIDY_SECONDS", 0)
    async with aioflow.connect(sqlite_file.url) as backend:
        q = await backend.fifo_queue("q")
        await q.enqueue(np.ones(60 << 20, "uint8"))
        assert sqlite_file.path.stat().st_size > 50 << 20
        assert (await q.dequeue()).all()

        async def has_shrunk():
            return sqlite_file.path.stat().st_size < 20 << 20

        await eventually(has_shrunk)
    assert sqlite_file.is_sound()


async def test_what_dead_clients_left_goes_after_a_while(sqlite_file, monkeypatch):
    monkeypatch.setattr(link, "_TIDY_SECONDS", 0)
    async with aioflow.connect(sqlite_file.url) as backend:
        q = await backend.fifo_queue("q")
        await q.enqueue(bytes(5000))
        connection = q._flow_storage.session.connection
        await connection.put_chunks([(b"old %d" % n, b"data") for n in range(40)])
        sqlite_file.rows("UPDATE uploads SET time = time - 601000000")
        sqlite_file.rows("INSERT INTO wake_ups VALUES (x'00', x'', 1)")
        await connection.put_chunks([(b"recent", b"data")])

        async def is_tidy():
            return not sqlite_file.keys("old*")

        await eventually(is_tidy)
        assert sqlite_file.rows("SELECT * FROM wake_ups") == []
        assert sqlite_file.keys("recent") and await drain(q) == [bytes(5000)]


async def test_listing_and_sweeping_go_in_pages_and_spare_the_neighbours(sqlite_file, monkeypatch):
    monkeypatch.setattr(tables, "PAGE", 3)
    names = ["q", "q1", "q}", "r", *(f"s{number}" for number in range(7))]
    async with (
        aioflow.connect(sqlite_file.url, container="a") as backend,
        aioflow.connect(sqlite_file.url, container="ab") as neighbour,
    ):
        values = [bytes(1 << 20), *range(10)]
        for each in (backend, neighbour):
            for name in names:
                await (await each.fifo_queue(name)).enqueue_many(values)
        await backend.delete("q")
        assert [info.shared_name for info in await backend.list()] == names[1:]
        assert sqlite_file.keys("aioflow:{a/q}*") == []
        assert await drain(await backend.open("q1")) == values
        await backend.reset()
        assert sqlite_file.keys("aioflow:{a/*") == []
        assert [await drain(await neighbour.open(name)) for name in names] == [values] * len(names)

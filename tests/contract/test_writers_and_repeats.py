"""`writer` blocks, a barrier's leases, and `remember_ms`, on every back end."""

import asyncio

import pytest
from helpers import drain, ends, eventually, until, waiting

import aioflow

pytestmark = pytest.mark.real_loops
PAIR = {"a": "int64", "b": "int64"}, {"a": (), "b": ()}


@pytest.mark.parametrize("kind", ["fifo_queue", "barrier", "staging_map"])
async def test_the_last_writer_closes_and_one_that_fails_can_be_replaced(both, kind):
    x, other = await both(kind, "x", *([[int]] if kind == "barrier" else []))
    for _ in range(2):
        async with x.writer(of=3, name="restarted") as given:
            assert given is x
    with pytest.raises(KeyError):
        async with other.writer(of=3):
            raise KeyError
    with pytest.raises(aioflow.InvalidArgumentError, match=r"of=3\), not of=2"):
        async with other.writer(of=2):
            pass
    async with other.writer(of=3):
        reader = await waiting(x, x)
    assert not await x.is_closed()
    async with other.writer(of=3):
        pass
    assert await ends(reader)
    for bad in ({"of": 0}, {"of": "2"}, {"name": 1}):
        with pytest.raises(aioflow.InvalidArgumentError):
            x.writer(**bad)


async def test_barrier_lease(both):
    b, other = await both("barrier", "b", *PAIR, capacity=3)
    for component in "ab":
        await b.insert_many(component, [1, 2, 3], [10, 20, 30])
    with pytest.raises(KeyError):
        async with b.lease() as first, b.lease(5) as rest:
            assert (first, rest.keys) == ((0, 1, {"a": 10, "b": 10}), [2, 3])
            await until(other, size=0, leased=3)
            with pytest.raises(aioflow.DeadlineExceededError):
                await other.insert("a", 4, 40, timeout_ms=0)
            raise KeyError
    await b.close()
    async with b.lease(2) as again:
        assert (again.values["b"].tolist(), (await b.take()).key) == ([10, 20], 3)
        reader = await waiting(b, other.take())
    assert await ends(reader)
    await until(b, total_in=3, total_out=3)


async def test_an_error_does_not_wait_for_a_barriers_lease(here):
    b = await here.barrier("b", [int])
    await b.insert(0, "k", 1)
    async with b.lease():
        reader = await waiting(b, b.take())
        await b.close(error=KeyError())
        with pytest.raises(aioflow.BrokenError):
            await reader


async def test_repeated_parts_open_no_ghost_keys_in_a_barrier(both):
    b, other = await both("barrier", "b", *PAIR, capacity=2, remember_ms=1e6)
    await b.insert_many("a", [1, 1, 2], [10, 11, 20])
    await other.insert("a", 2, 21)
    await b.insert_many("b", [1, 1], [10, 11])
    await b.close()
    await other.insert_many("b", [1, 2, 2], [12, 20, 21], timeout_ms=0)
    assert [tuple(row.values.values()) for row in await drain(b)] == [(10, 10), (20, 20)]
    await other.insert("a", 1, 13)
    await until(b, dropped=6, incomplete=0, total_in=2)


async def test_repeated_parts_in_a_map(both):
    m, other = await both("staging_map", "m", *PAIR, capacity=1, remember_ms=1e6)
    await m.stage(1, {"a": 10})
    await other.stage(1, {"a": 11, "b": 10})
    twins = [await waiting(m, m.stage(2, {"a": n, "b": n})) for n in (20, 21)]
    await other.stage(1, {"b": 11}, timeout_ms=0)
    assert await m.unstage(1) == {"a": 10, "b": 10}
    await asyncio.gather(*twins)
    await m.close()
    await other.stage(1, {"a": 12})
    assert await drain(m) == [(2, {"a": 20, "b": 20})]
    await until(m, dropped=5, nbytes=0)


@pytest.mark.parametrize("kind", ["barrier", "staging_map"])
async def test_an_expired_key_is_remembered_for_its_time_alone(here, kind):
    reports = aioflow.FIFOQueue()
    x = await getattr(here, kind)(
        "x", *PAIR, ttl_ms=10, remember_ms=500, on_expire=reports.enqueue_nowait
    )

    async def opens():
        await (x.insert("a", "k", 1) if kind == "barrier" else x.stage("k", {"a": 1}))
        stats = await x.statistics()
        return stats.incomplete + stats.expired > 1

    await opens()
    await reports
    assert not await opens() and (await x.statistics()).dropped == 1
    await eventually(opens)

"""Work that grows with an object goes in slices, and a read keeps to the limit for one call."""

import asyncio
import contextlib
from functools import partial

import numpy as np
import pytest
import redis.asyncio
from helpers import eventually, until
from servers import Proxy

import aioflow

pytestmark = pytest.mark.real_time
MANY = 6000


def counts_after_each_tick(x, field):
    """Return a list that gets the field's value as every tick of this client leaves it."""
    seen = []

    async def watch():
        while True:
            seen.append(getattr(await x.statistics(), field))

    return seen, asyncio.create_task(watch())


async def assert_falls_in_slices(x, field, action):
    await until(x, **{field: MANY})
    seen, watcher = counts_after_each_tick(x, field)
    result = await action()
    await until(x, **{field: 0})
    watcher.cancel()
    assert any(0 < count < MANY for count in seen), "it went in one script"
    return result


@pytest.fixture
async def backend(server):
    async with aioflow.connect(server.url) as backend:
        yield backend


async def test_cancelling_close_reports_every_key_once(backend):
    reports = []
    b = await backend.barrier("b", [int, int], [(), ()], on_expire=reports.append)
    await b.insert_many(0, range(MANY), np.arange(MANY))
    await assert_falls_in_slices(b, "incomplete", lambda: b.close(cancel_pending_enqueues=True))

    async def all_told():
        return len(reports) >= MANY

    await eventually(all_told)
    assert sorted((each.key, each.parts[0]) for each in reports) == [(n, n) for n in range(MANY)]


async def test_clear(backend):
    m = await backend.staging_map("m")
    await asyncio.gather(*(m.stage(key, key) for key in range(MANY)))

    async def clear():
        await m.clear()
        assert await m.size() == 0

    await assert_falls_in_slices(m, "size", clear)


@pytest.mark.parametrize("kind", ["queue", "barrier", "map", "writers"])
async def test_close_ends_many_waiting_calls(backend, kind):
    if kind == "barrier":
        x = await backend.barrier("x", [int])
    else:
        x = await (backend.staging_map("x") if kind == "map" else backend.fifo_queue("x", 1))
    if kind == "writers":
        await x.enqueue(0)
    call = {"map": lambda n: x.unstage(n), "writers": lambda n: x.enqueue(n)}.get(
        kind, lambda _: asyncio.ensure_future(x)
    )
    calls = asyncio.gather(*map(call, range(MANY)), return_exceptions=True)
    field = "waiting_writers" if kind == "writers" else "waiting_readers"
    await assert_falls_in_slices(x, field, lambda: x.close(cancel_pending_enqueues=True))
    ending = aioflow.EnqueueCancelledError if kind == "writers" else aioflow.OutOfRangeError
    assert set(map(type, await calls)) == {ending}


@pytest.mark.parametrize("how", ["leaves", "dies"])
async def test_a_client_with_many_calls_is_dropped(server, backend, how):
    q = await backend.fifo_queue("q")
    async with Proxy(server) as proxy:
        block = aioflow.connect(proxy.url, lease_ms=2000)
        other = await (await block.__aenter__()).fifo_queue("q")
        calls = asyncio.gather(*(other.dequeue() for _ in range(MANY)), return_exceptions=True)

        async def go():
            if how == "dies":
                await proxy.__aexit__()
                await calls
            await block.__aexit__(None, None, None)

        await assert_falls_in_slices(q, "waiting_readers", go)
    assert set(map(type, await calls)) == {aioflow.BackendError}
    await q.enqueue(1)
    assert await q == 1


async def test_a_read_keeps_to_the_limit_for_one_call(backend):
    q = await backend.fifo_queue("q")
    for rows in (60_000, 40_003):
        await q.enqueue_many([None] * rows)
    with pytest.raises(aioflow.ResourceExhaustedError, match="limit of 100000"):
        await q.dequeue_many(100_001)
    await q.close()
    assert [len(batch) async for batch in q.batches(10**12)] == [100_000, 3]
    b = await backend.barrier("b", [int], [()])
    with pytest.raises(aioflow.ResourceExhaustedError, match="limit"):
        await b.take_many(10**12)


@pytest.mark.parametrize("collective", [False, True])
async def test_the_servers_commands_for_a_round_grow_linearly(server, backend, collective):
    async def commands_per_member(size):
        group = await backend.broadcast_group(size, size)
        async with contextlib.AsyncExitStack() as stack, redis.asyncio.from_url(server.url) as raw:
            members = [await stack.enter_async_context(group.member(n)) for n in range(size)]
            before, calls = (await raw.info())["total_commands_processed"], []
            for me in members:  # one tick each, as from separate processes
                broadcast = partial(me.recv, 0) if me.rank else partial(me.send, 1, 0)
                calls.append(
                    asyncio.create_task(me.all_reduce(1, 0) if collective else broadcast())
                )
                await group.statistics()
            await asyncio.gather(*calls)
            return ((await raw.info())["total_commands_processed"] - before) / size

    assert await commands_per_member(200) < 1.2 * await commands_per_member(20)

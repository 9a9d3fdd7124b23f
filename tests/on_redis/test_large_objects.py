"""Work that grows with an object goes in slices, and a read keeps to the limit for one call."""

import asyncio
import contextlib
from functools import partial

import numpy as np
import pytest
import redis.asyncio
from helpers import eventually, until
from released import released
from servers import Proxy

import aioflow

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]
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
@pytest.mark.slow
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


@pytest.mark.parametrize("kind", ["queue", "barrier", "map"])
@pytest.mark.slow
async def test_one_write_wakes_many_readers_in_their_order(backend, kind):
    if kind == "queue":
        x = await backend.fifo_queue("x")
        read, write, wanted = x.dequeue, partial(x.enqueue_many, range(MANY)), list(range(MANY))
    elif kind == "barrier":
        x = await backend.barrier("x", [int], [()])
        read, write = x.take, partial(x.insert_many, 0, range(MANY), np.arange(MANY))
        wanted = [(0, n, (n,)) for n in range(MANY)]
    else:
        x = await backend.staging_map("x")
        read, write, wanted = partial(x.peek, "k"), partial(x.stage, "k", 7), [7] * MANY
    calls = asyncio.gather(*(read() for _ in range(MANY)))
    await assert_falls_in_slices(x, "waiting_readers", write)
    assert await calls == wanted


async def test_a_keyless_read_does_not_pass_the_peeks_that_wait_for_a_slice(backend):
    m = await backend.staging_map("m")
    peeks = asyncio.gather(*(m.peek("k") for _ in range(MANY)))
    await until(m, waiting_readers=MANY)
    assert await asyncio.gather(m.stage("k", 7), m.unstage_no_key()) == [None, ("k", 7)]
    assert await peeks == [7] * MANY


@pytest.mark.parametrize("how", ["discard", "clear", "expiry"])
async def test_a_key_goes_only_once_all_who_waited_for_it_have_seen_it(backend, how):
    m = await backend.staging_map("m", ttl_ms=1 if how == "expiry" else None)
    peeks = asyncio.gather(*(m.peek("k") for _ in range(MANY)))
    await until(m, waiting_readers=MANY)
    await m.stage("k", 7)
    if how != "expiry":
        await (m.discard("k") if how == "discard" else m.clear())
    await until(m, size=0)
    assert (await m.statistics()).waiting_readers == 0
    assert await peeks == [7] * MANY


async def test_the_released_clients_readers_are_not_left_to_a_later_slice(server, backend):
    """Its script would not go on with that work, if this client died."""
    m = await backend.staging_map("m")
    async with released("0.2").connect(server.url) as old_backend:
        old = await old_backend.open("m")
        peeks = asyncio.gather(*(old.peek("k") for _ in range(2000)))
        await until(m, waiting_readers=2000)
        _, after = await asyncio.gather(m.stage("k", 7), m.statistics())
        assert after.waiting_readers == 0
        assert await peeks == [7] * 2000


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.parametrize("line", ["readers", "writers"])
async def test_a_call_that_may_not_wait_is_judged_after_the_slices(
    backend, patient_reads, line, spare
):
    count = 1500  # three slices
    q = await backend.fifo_queue("q", None if line == "readers" else 1)
    if line == "readers":
        calls = asyncio.gather(*(q.dequeue() for _ in range(count)))
        change, poll = partial(q.enqueue_many, range(count + spare)), q.dequeue
    else:
        calls = asyncio.gather(*map(q.enqueue, range(count + 1)))
        change, poll = partial(backend.resize, "q", count + 1 + spare), partial(q.enqueue, -1)
    await until(q, **{f"waiting_{line}": count})
    await change()
    if spare:
        assert await poll(timeout_ms=0) == (count if line == "readers" else None)
    else:
        with pytest.raises(aioflow.DeadlineExceededError):
            await poll(timeout_ms=0)
    await calls
    assert (await q.statistics()).size == (0 if line == "readers" else count + 1 + spare)


@pytest.mark.parametrize("kind", ["queue", "barrier", "map"])
@pytest.mark.slow
async def test_new_room_lets_many_writers_in(backend, kind):
    if kind == "queue":
        x = await backend.fifo_queue("x", 1)
        write = x.enqueue
    elif kind == "barrier":
        x = await backend.barrier("x", [object], capacity=1)
        write = partial(x.insert, 0, value=None)
    else:
        x = await backend.staging_map("x", capacity=1)
        write = partial(x.stage, values=None)
    calls = asyncio.gather(*map(write, range(MANY + 1)))
    await assert_falls_in_slices(x, "waiting_writers", lambda: backend.resize("x", None))
    await calls
    assert (await x.statistics()).size == MANY + 1


async def test_rows_that_wait_for_a_slice_of_readers_keep_their_room(backend):
    q = await backend.fifo_queue("q", MANY)
    leases = [q.lease() for _ in range(MANY)]
    entries = asyncio.gather(*(lease.__aenter__() for lease in leases))
    await until(q, waiting_readers=MANY)
    writes = q.enqueue_many(range(MANY)), q.enqueue(-1, timeout_ms=0)
    first, second = await asyncio.gather(*writes, return_exceptions=True)
    assert first is None and isinstance(second, aioflow.DeadlineExceededError)
    assert await entries == list(range(MANY))


async def test_counts_include_all_that_happened_while_no_client_ticked(server, backend):
    async with aioflow.connect(server.url) as earlier:
        dying = await earlier.fifo_queue("dying", max_attempts=1)
        retrying = await earlier.fifo_queue("retrying", retry_after_ms=500)
        expiring = await earlier.barrier("expiring", [int, int], [(), ()], ttl_ms=500)
        for q in (dying, retrying):
            await q.enqueue_many(range(MANY))
            with contextlib.suppress(KeyError):
                async with q.lease(MANY):
                    raise KeyError
        await expiring.insert_many(0, range(MANY), np.arange(MANY))

    async def retries_are_listed():
        return [each.statistics.size for each in await backend.list()] == [0, 0, MANY]

    await eventually(retries_are_listed)
    assert await (await backend.open("dying")).dead_letters.size() == MANY
    assert await (await backend.open("retrying")).size() == MANY
    await asyncio.sleep(0.5)
    assert await (await backend.open("expiring")).incomplete_size() == 0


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


@pytest.mark.slow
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

"""Portable code, run on every back end. `here` and `there` are two clients."""

import asyncio
import contextlib

import anyio
import numpy as np
import pytest
from helpers import cancel, drain, ends, turns, until, waiting

import aioflow
from aioflow import Expired, abc

pytestmark = pytest.mark.real_loops


async def test_objects_satisfy_the_protocols_and_compare_their_settings(here, there):
    q = await here.fifo_queue("q", capacity=2, dtypes="float32", shapes=[2])
    assert isinstance(here, abc.Backend) and isinstance(q, abc.FIFOQueue)
    assert isinstance(await here.barrier("b", [int]), abc.Barrier)
    assert isinstance(await here.staging_map("m"), abc.StagingMap)
    assert isinstance(await here.broadcast_group(2, 7), abc.BroadcastGroup)
    assert await there.fifo_queue("q", 2, np.float32, (2,))
    with pytest.raises(aioflow.InvalidArgumentError, match=r"'q'.*capacity=2, not 3"):
        await there.fifo_queue("q", 3, "float32", (2,))
    with pytest.raises(aioflow.InvalidArgumentError, match="kind='FIFOQueue'"):
        await there.staging_map("q")
    with pytest.raises(TypeError, match=r"close\(\)"):
        async with q:
            pass


async def test_any_text_is_a_name_or_a_key(here):
    names = ["", "a", "{a}", "a}:meta", "*", "a/b", "a%2Fb", "\0\r\n", "猫", "\udc80", "]]..'"]
    for name in names:
        await (await here.staging_map(name)).stage(name, name)
    assert [await (await here.staging_map(name)) for name in names] == [(n, n) for n in names]
    keys = [1, "1", b"1", 2**63 - 1, 2**63 - 2, -(2**63), 10**14 + 1]
    b = await here.barrier("keys", [object, object])
    for component in range(2):
        await b.insert_many(component, keys, keys)
    batch = await b.take_many(len(keys))
    assert batch.keys == batch.values[1].tolist() == keys


async def test_ordered_map(both):
    m, other = await both("staging_map", "m", ordered=True)
    for key in (10, -3, 2**53 + 1, 2**53, 9):
        await m.stage(key, None)
    assert [key for key, _ in await drain(other)] == [-3, 9, 10, 2**53, 2**53 + 1]


@pytest.mark.parametrize("width", [3, 300, 400_000])
async def test_typed_batches_are_split_and_joined(both, width):
    dtypes, shapes = {"x": "float32", "n": ">i2"}, {"x": (width,), "n": ()}
    q, other = await both("fifo_queue", "q", capacity=4, dtypes=dtypes, shapes=shapes)
    x = np.random.default_rng(0).random((9, width), "float32")
    writer = asyncio.create_task(q.enqueue_many({"x": x, "n": range(9)}))
    first = await other
    rest = [await other.dequeue_many(5), await other.dequeue_up_to(3)]
    await writer
    assert np.array_equal(np.vstack([first["x"], *(batch["x"] for batch in rest)]), x)
    assert [first["n"], *rest[0]["n"], *rest[1]["n"]] == list(range(9))
    assert first["x"].flags.writeable and rest[0]["x"].flags.writeable
    assert rest[0]["n"].dtype == ">i2"


async def test_zero_timeout_changes_nothing(both):
    q, other = await both("fifo_queue", "q", 1)
    await q.enqueue(0, timeout_ms=0)
    writer = await waiting(q, q.enqueue(1))
    for call in (other.dequeue_many(2, timeout_ms=0), other.enqueue(2, timeout_ms=0)):
        with pytest.raises(aioflow.DeadlineExceededError, match="'q'"):
            await call
    assert (await q.statistics()).total_in == 1
    await cancel(writer)
    with pytest.raises(aioflow.DeadlineExceededError) as caught:
        await q.enqueue_many([3, 4], timeout_ms=0)
    assert (caught.value.enqueued, await drain(q)) == (0, [0])


async def test_cut_stream_counts_its_rows(here):
    q = await here.fifo_queue("q", 2)
    with pytest.raises(aioflow.DeadlineExceededError) as caught:
        await q.enqueue_many([bytes(2000)] * 5, timeout_ms=200)
    assert caught.value.enqueued == len(await drain(q)) == 2


async def test_expiry_is_reported_once_and_frees_room(here, there):
    reports, settings = aioflow.FIFOQueue(), {"capacity": 1, "ttl_ms": 50}
    b = await here.barrier("b", {"a": str, "b": str}, **settings)
    await there.barrier("b", {"a": str, "b": str}, on_expire=reports.enqueue_nowait, **settings)
    await b.insert("a", "first", "x" * 5000)
    await b.insert("b", "second", "y")
    await b.close(cancel_pending_enqueues=True)
    assert sorted(await reports.dequeue_many(2), key=lambda report: report.key) == [
        Expired("first", {"a": "x" * 5000}, ("b",)),
        Expired("second", {"b": "y"}, ("a",)),
    ]
    m = await here.staging_map("m", ttl_ms=20, on_expire=reports.enqueue_nowait)
    await m.stage(1, "unread")
    assert await reports == Expired(1, {0: "unread"}, ())
    assert ((await b.statistics()).expired, (await m.statistics()).nbytes) == (2, 0)
    assert await reports.size() == 0


async def test_bounded_barrier_with_uneven_chunks(both):
    handles = await both("barrier", "b", [int, int], [(), ()], capacity=10)

    async def source(component, chunk):
        for keys in np.split(np.arange(70), 70 // chunk):
            await handles[component].insert_many(component, keys, keys)

    sources = asyncio.gather(source(0, 7), source(1, 10))
    assert [(await handles[0]).key for _ in range(70)] == list(range(70))
    await sources
    with pytest.raises(aioflow.ResourceExhaustedError):
        await handles[0].insert_many(0, range(11), range(11))
    await handles[0].insert(0, "k", 1)
    assert [await b.discard("k") for b in handles] == [True, False]


async def test_map_memory_limit_and_plain_close(both):
    m, other = await both("staging_map", "m", [bytes, bytes], memory_limit=5000)
    await m.stage("whole", (bytes(2000), bytes(2000)))
    await m.stage("begun", [b"a"], indices=[0])
    writer = await waiting(m, m.stage("waits", (bytes(2000), b"")))
    absent = await waiting(m, other.unstage("absent"))
    await m.close()
    assert await ends(absent)
    with pytest.raises(aioflow.ClosedError):
        await other.stage("new", (b"", b""))
    await other.stage("begun", [b"b"], indices=[1])
    assert [key async for key, _ in other] == ["whole", "begun", "waits"]
    await writer


async def test_close_with_an_error_reaches_the_other_client(both):
    q, other = await both("fifo_queue", "q", 1)
    await q.enqueue(1)
    writer, cause = await waiting(q, other.enqueue(2)), ValueError("naïve")
    await q.close(error=cause)
    await other.close(error=KeyError("later"))
    assert await other == 1
    for call in (writer, other.dequeue(), q.dequeue()):
        with pytest.raises(aioflow.BrokenError) as caught:
            await call
        assert caught.value.reason == "ValueError: naïve"
    assert caught.value.__cause__ is cause


async def test_reset_wakes_other_clients_and_frees_the_name(both, here, there):
    q, other = await both("fifo_queue", "q", 1)
    await q.enqueue(bytes(5000))
    writer = await waiting(q, other.enqueue(bytes(5000)))
    m = await there.staging_map("m")
    reader = await waiting(m, m.unstage("k"))
    await here.reset()
    with pytest.raises(aioflow.EnqueueCancelledError):
        await writer
    assert await ends(reader) and await other.is_closed()
    await q.close()
    assert await (await there.fifo_queue("q", 5)).size() == 0


async def test_pipe_takes_these_queues_and_leaves_them_open(here, there):
    source, sink = await here.fifo_queue("in", 4), await there.fifo_queue("out", 4)
    stage = asyncio.create_task(aioflow.pipe(source, str, sink, workers=3, ordered=True))
    feeder = asyncio.gather(source.enqueue_many(range(30)), source.close())
    assert await sink.dequeue_many(30) == list(map(str, range(30)))
    await asyncio.gather(stage, feeder)
    assert not await sink.is_closed()


@pytest.mark.parametrize("hint", ["auto", "shared", "copy"])
@pytest.mark.parametrize("size", [3, 700_000])
async def test_broadcast(both, hint, size):
    g, other = await both("broadcast_group", 3, "g")
    value = {"w": [np.arange(size, dtype="float32")], "step": 7}
    sent, *got = await asyncio.gather(
        g.send(value, 0, communication_hint=hint, timeout_seconds=30), g.recv(0), other.recv(0)
    )
    assert sent is value
    for each in got:
        assert np.array_equal(each["w"][0], value["w"][0]) and each["step"] == 7
        assert each["w"][0].flags.writeable == (hint == "copy")
    with pytest.raises(TimeoutError, match="1 of 3 have arrived; the sender is missing"):
        await g.recv(1, timeout_ms=5)


async def test_gathered_writes_and_then_a_close_all_arrive_in_order(here):
    q = await here.fifo_queue("q", 100)
    writes = asyncio.gather(*map(q.enqueue, range(300)), q.close())
    assert [row async for row in q] == list(range(300))
    await writes


@pytest.mark.parametrize("how", ["cancel", "asyncio.timeout", "anyio"])
async def test_a_loop_of_writes_can_be_cancelled_and_its_count_is_true(here, how):
    q, returned = await here.fifo_queue("q"), 0

    async def write(scope):
        nonlocal returned
        async with contextlib.AsyncExitStack() as stack:
            if how == "anyio":
                stack.enter_context(scope)
            elif how == "asyncio.timeout":
                stack.enter_context(contextlib.suppress(TimeoutError))
                await stack.enter_async_context(scope)
            while True:
                await q.enqueue(returned)
                returned += 1
        await turns(3)  # no cancellation may leak out of its scope

    for gap in range(1, 30):
        scope = anyio.CancelScope() if how == "anyio" else asyncio.timeout(None)
        task = asyncio.create_task(write(scope))
        await turns(gap)
        if how == "asyncio.timeout":
            scope.reschedule(-1)
        else:
            (scope if how == "anyio" else task).cancel()
        await asyncio.wait([task])
        assert task.cancelled() if how == "cancel" else task.result() is None
    assert await drain(q) == list(range(returned))


@pytest.mark.parametrize("kind", ["barrier", "staging_map"])
async def test_many_dropped_keys_make_one_warning(here, kind, caplog):
    x = await getattr(here, kind)("x", [int, int])
    if kind == "barrier":
        await x.insert_many(0, range(2500), list(range(2500)))
    else:
        await asyncio.gather(*(x.stage(key, [key], indices=[0]) for key in range(2500)))
    await x.close(cancel_pending_enqueues=True)
    await until(x, incomplete=0, expired=2500)
    [warning] = caplog.messages
    assert "dropped 2500 keys: [" in warning and len(warning) < 200


@pytest.mark.parametrize("error", [None, OSError("stop")])
async def test_pipe_ends_when_another_client_closes_its_sink(both, error):
    sink, other = await both("fifo_queue", "q")
    running = asyncio.Event()

    async def work(item):
        running.set()
        await asyncio.Event().wait()

    stage = asyncio.create_task(aioflow.pipe([1], work, sink))
    await running.wait()
    await other.close(error=error)
    with pytest.raises(aioflow.BrokenError if error else aioflow.ClosedError):
        await stage

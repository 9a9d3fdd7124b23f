"""`list`, `open`, `resize` and `delete`, on every back end."""

import numpy as np
import pytest
from helpers import drain, until, waiting

import aioflow
from aioflow import BrokenError, InvalidArgumentError, NotFoundError

pytestmark = pytest.mark.real_loops


async def test_list_agrees_with_each_object(here, there):
    q = await here.fifo_queue("a/{b}: *é", 5, max_attempts=2)
    barrier, staging = await here.barrier("b", ["int32"] * 2), await here.staging_map("m")
    group = await here.broadcast_group(2, "g")
    await q.enqueue_many([1, 2, 3])
    await barrier.insert(0, "k", 1)
    await staging.stage("k", b"abc")
    async with q.lease():
        infos = await there.list()
        assert [(info.shared_name, info.kind, info.statistics) for info in infos] == [
            ("a/{b}: *é", "FIFOQueue", await q.statistics()),
            ("b", "Barrier", await barrier.statistics()),
            ("g", "BroadcastGroup", await group.statistics()),
            ("m", "StagingMap", await staging.statistics()),
        ]
    assert infos[0].settings["max_attempts"] == 2


@pytest.mark.parametrize(
    ("dtypes", "shapes", "value"),
    [
        (None, None, {"any": "thing"}),
        (np.dtype([("a", "i4")]), (), np.array((1,), [("a", "i4")])[()]),
        (["int8", str, object], [(), (), None], (1, "é", None)),
        ({"a': b": "float32", 3: bytes}, {3: ()}, {"a': b": 0.5, 3: b"x"}),
    ],
)
async def test_open_has_the_stored_settings(here, there, dtypes, shapes, value):
    await (await here.fifo_queue("q", 1, dtypes, shapes)).enqueue(value)
    await (await here.staging_map("m", dtypes, shapes, ttl_ms=9e6)).stage("k", value)
    assert await (await there.open("q")).dequeue() == value
    assert await (await there.open("m")).unstage("k") == value


async def test_a_missing_name_is_not_created(here):
    for call in (here.open("x"), here.resize("x", 1), here.delete("x")):
        with pytest.raises(NotFoundError, match="no object 'x'"):
            await call
    assert await here.list() == []


async def test_a_bad_name_is_refused_under_the_argument_s_own_name(here):
    with pytest.raises(InvalidArgumentError, match="group_key must be a str"):
        await here.broadcast_group(2, None)
    with pytest.raises(TypeError, match="unexpected keyword argument 'container'"):
        await here.barrier("b", ["int32"], container="other")
    assert await here.list() == []


async def test_resizing_a_queue(both, here, there):
    q, other = await both("fifo_queue", "q", 2)
    stream = await waiting(other, other.enqueue_many(range(4)))
    await here.resize("q", 9)
    await stream
    whole = await waiting(other, other.enqueue_many(range(4, 12)))
    await here.resize("q", 3)
    await until(other, size=4, capacity=3)
    assert [await q.dequeue() for _ in range(12)] == list(range(12))
    await whole
    for capacity in (2, 3):
        assert await there.fifo_queue("q", capacity) is other
    with pytest.raises(InvalidArgumentError, match="capacity=3, not 9"):
        await there.fifo_queue("q", 9)
    with pytest.raises(InvalidArgumentError, match="capacity"):
        await here.resize("q", 0)
    await here.resize("q", None)
    assert (await there.list())[0].settings["capacity"] is None


async def test_resizing_keyed_objects(both, here):
    _, staging = await both("staging_map", "m")
    await here.resize("m", 1)
    await staging.stage(1, 1)
    write = await waiting(staging, staging.stage(2, 2))
    await here.resize("m", 2)
    await write
    _, barrier = await both("barrier", "b", ["int32"] * 2, [(), ()], capacity=3)
    await barrier.insert(0, "k", 1)
    write = await waiting(barrier, barrier.insert_many(0, [*"abc"], [1, 2, 3]))
    await here.resize("b", 2)
    with pytest.raises(aioflow.ResourceExhaustedError, match="2"):
        await write
    await here.broadcast_group(2, "g")
    with pytest.raises(InvalidArgumentError, match="no capacity"):
        await here.resize("g", 1)


async def test_delete_breaks_old_handles_and_frees_the_name(both, here, there):
    _, q = await both("fifo_queue", "q", 3, max_attempts=1)
    _, staging = await both("staging_map", "m")
    kept = await here.fifo_queue("q2")
    await kept.enqueue("kept")
    await q.enqueue_many([1, 2, 3])
    await staging.stage("k", bytes(5000))
    calls = [
        await waiting(q, q.enqueue(4)),
        await waiting(staging, staging.unstage("other")),
        await waiting(q.dead_letters, q.dead_letters.dequeue()),
    ]
    await here.delete("q")
    await here.delete("m")
    for call in (*calls, q.dequeue(), q.enqueue(1), q.statistics(), staging.unstage("k")):
        with pytest.raises(BrokenError, match="deleted"):
            await call
    await q.close()
    assert [info.shared_name for info in await here.list()] == ["q2"]
    assert await drain(await there.fifo_queue("q")) == [] and await kept == "kept"


def test_blocking(url, aioflow_container):
    with aioflow.connect(url, container=aioflow_container) as backend:
        backend.staging_map("m").stage("k", 1)
        backend.resize("m", 5)
        assert backend.list()[0].statistics.capacity == 5 and backend.open("m").unstage("k") == 1
        backend.delete("m")
        assert backend.list() == []

import asyncio

import numpy as np
import pytest
from helpers import drain, ends, start

import aioflow
from aioflow import InvalidArgumentError, StagingMap
from aioflow.testing import wait_until_idle

pytestmark = pytest.mark.virtual_time


async def test_a_view_counts_and_keeps_only_its_own_bytes():
    m = StagingMap("uint8")
    await m.stage("k", np.zeros(8_000_000, "uint8")[:8000])
    assert (await m.statistics()).nbytes == 8000
    assert (await m.unstage("k")).base is None


async def test_sizes_of_text_and_objects():
    m = StagingMap([str, bytes, object], sizeof=lambda _: 100)
    await m.stage(0, (["ab", "c"], b"1234", object()))
    assert (await m.statistics()).nbytes == 107


async def test_peek_is_read_only_and_unaffected_by_the_reader():
    m = StagingMap("int64")
    await m.stage("k", [1, 2])
    view = await m.peek("k")
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 9
    (await m.unstage("k"))[0] = 9
    assert view.tolist() == [1, 2]


async def test_named_parts():
    m = StagingMap({"a": "int8", "b": str, "c": object})
    await m.stage("k", {"b": "x"})
    await m.stage("k", [None, 1], indices=["c", "a"])
    assert await m.unstage("k", indices=["b"]) == {"b": "x"}
    with pytest.raises(InvalidArgumentError, match="already unstaged"):
        await m.unstage("k")
    with pytest.raises(InvalidArgumentError, match="no component -1"):
        await m.unstage("k", indices=[-1])
    assert await m.unstage("k", indices=["a", "c"]) == {"a": 1, "c": None}


async def test_close_wakes_readers_and_keeps_what_is_there_or_begun():
    m = StagingMap([int, int])
    await m.stage("there", (1, 2))
    await m.stage("begun", [3], indices=[0])
    absent, peeker, begun = [await start(c) for c in (m.unstage(0), m.peek(0), m.unstage("begun"))]
    await m.close()
    assert await ends(absent) and await ends(peeker)
    with pytest.raises(aioflow.ClosedError):
        await m.stage("new", (1, 2))
    await m.stage("begun", [4], indices=[1])
    assert (await begun, await m.unstage("there")) == ((3, 4), (1, 2))


@pytest.mark.parametrize("remove", ["clear", "discard"])
async def test_woken_readers_wait_again_in_their_old_places(remove):
    m = StagingMap()
    readers = [await start(m.unstage_no_key()) for _ in range(3)]
    m.stage_nowait("a", 0)
    m.stage_nowait("b", 0)
    for key in "ab":
        await (m.clear() if remove == "clear" else m.discard(key))
    await wait_until_idle()
    for key in range(3):
        await m.stage(key, None)
    assert [(await reader)[0] for reader in readers] == [0, 1, 2]


async def test_writers_are_woken_oldest_first_and_small_ones_pass():
    m = StagingMap(bytes, memory_limit=4)
    await m.stage("held", b"12")
    await m.stage("old", b"12")
    sizes = {"large": 3, "first": 2, "second": 2}
    writers = {key: await start(m.stage(key, b"x" * size)) for key, size in sizes.items()}
    await m.unstage("old")
    await wait_until_idle()
    assert [key for key, task in writers.items() if task.done()] == ["first"]
    assert len(await drain(m)) == 4


async def test_bounded_map_restores_order():
    m = StagingMap(capacity=2)
    writers = asyncio.gather(*(m.stage(key, key) for key in reversed(range(50))))
    assert [await m.unstage(key) for key in range(50)] == list(range(50))
    await writers


async def test_ordered_map_gives_the_smallest_and_refuses_keys_without_order():
    m = StagingMap(ordered=True)
    reader = await start(m.unstage_no_key())
    for key in "cab":
        m.stage_nowait(key, None)
    with pytest.raises(InvalidArgumentError, match="cannot be ranked"):
        m.stage_nowait(1, None)
    assert (await reader)[0] == "a"
    assert [key for key, _ in await drain(m)] == ["b", "c"]

import asyncio

import pytest
from helpers import now, start

from aioflow import Barrier, Expired, InvalidArgumentError, StagingMap
from aioflow.testing import run, wait_until_idle

pytestmark = pytest.mark.virtual_time
PARTS = dict.fromkeys("abc", object)


def timers():
    return sum(not timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)


async def test_key_with_two_of_three_parts_is_reported_once_and_frees_its_room():
    reports = []
    b = Barrier(PARTS, capacity=1, ttl_ms=600_000, on_expire=reports.append)
    await b.insert("a", "k", 1)
    await asyncio.sleep(599)
    await b.insert("c", "k", 3)
    await b.insert("a", "next", 0)
    assert (now(), reports) == (600, [Expired("k", {"a": 1, "c": 3}, ("b",))])
    await b.insert("b", "k", 2)  # late: it starts the key afresh
    await asyncio.sleep(3600)
    assert [(r.key, r.parts) for r in reports[1:]] == [("next", {"a": 0}), ("k", {"b": 2})]
    assert (await b.statistics()).expired == 3


async def test_one_timer_and_none_when_empty():
    m = StagingMap(ttl_ms=1000)
    assert timers() == 0
    for key in range(100):
        await m.stage(key, None)
    assert timers() == 1
    for key in range(100):
        await m.unstage(key)
    assert timers() == 0


@pytest.mark.parametrize("leaves", [False, True])
async def test_reserved_key_is_spared_unless_its_reader_leaves(leaves):
    reports, loop = [], asyncio.get_running_loop()
    m = StagingMap(PARTS, ttl_ms=1000, on_expire=reports.append)
    await m.stage("k", {"a": 1, "b": 2})
    reader = await start(m.unstage("k"))
    loop.call_at(1 - 1e-10, m.stage_nowait, "k", {"c": 3})
    if leaves:
        loop.call_at(1 + 1e-10, reader.cancel)
    await asyncio.wait([reader])
    row = {"a": 1, "b": 2, "c": 3}
    assert reports == ([Expired("k", row, ())] if leaves else [])
    assert leaves or reader.result() == row
    assert await m.size() == 0


async def test_without_a_callback_a_warning_is_logged(caplog):
    async with Barrier(PARTS, name="join") as b:
        await b.insert("a", "k", 1)
    assert caplog.messages == ["Barrier 'join' dropped key 'k', missing ['b', 'c']"]


async def test_callback_that_raises_goes_to_the_loop_and_stops_nothing():
    seen = []
    asyncio.get_running_loop().set_exception_handler(lambda _, c: seen.append(c["exception"]))
    m = StagingMap(ttl_ms=1, on_expire=lambda expired: {}[expired.key])
    await m.stage("a", 1)
    await m.stage("b", 1)
    await asyncio.sleep(1)
    assert [error.args for error in seen] == [("a",), ("b",)]


def test_bad_settings():
    with pytest.raises(InvalidArgumentError, match="plain function"):
        StagingMap(on_expire=wait_until_idle)
    for ttl in (0, -1, float("nan")):
        with pytest.raises(InvalidArgumentError, match="ttl_ms"):
            Barrier(PARTS, ttl_ms=ttl)


def test_expiry_follows_the_object_to_another_loop_with_the_time_it_had_left():
    times = []
    m = StagingMap(ttl_ms=10_000, on_expire=lambda _: times.append(now()))
    m.stage_nowait("before any loop", 1)

    async def use(seconds):
        await m.size()
        await asyncio.sleep(seconds)

    run(use(4))
    run(use(100))
    assert times == [6]

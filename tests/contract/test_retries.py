"""Failed leases, dead letters and `join`, on every back end."""

import asyncio
import contextlib

import numpy as np
import pytest
from helpers import cancel, drain, ends, fail_a_lease, now, until

import aioflow
from aioflow import DeadLetter

pytestmark = pytest.mark.real_loops


@pytest.mark.parametrize("width", [None, 3, 300])
async def test_a_bad_row_ends_in_the_dead_letters_alone(both, width):
    declared = (None, None) if width is None else ("int64", (width,))
    q, other = await both("fifo_queue", "q", None, *declared, max_attempts=3)
    await q.enqueue_many([np.full(width or 1, n) for n in range(6)])
    await q.close()
    leases = []
    with contextlib.suppress(aioflow.OutOfRangeError):
        while True:
            with contextlib.suppress(KeyError):
                async with q.lease(4) as batch:
                    leases.append([row[0] for row in batch])
                    if 1 in leases[-1]:
                        raise KeyError("bad")
    assert leases == [[0, 1, 2, 3], [0], [1], [1], [2], [3], [4, 5]]
    [letter] = [each async for each in other.dead_letters]
    assert (letter.value.tolist(), *letter[1:]) == ([1] * (width or 1), 3, "KeyError: 'bad'")
    stats = await other.statistics()
    assert (stats.total_in, stats.total_out, stats.dead, stats.leased) == (6, 5, 1, 0)
    assert "dead=1" in str(stats) and "leased" not in str(stats)


async def test_with_one_attempt_a_whole_batch_dies(here):
    q = await here.fifo_queue("q", None, "int64", (), max_attempts=1)
    await q.enqueue_many([1, 2, 3])
    await fail_a_lease(q, 3)
    assert await q.dead_letters == DeadLetter(1, 1, "KeyError: 'bad'")
    async with q.dead_letters.lease(5) as letters:
        assert [letter.value for letter in letters] == [2, 3]


async def test_only_an_exception_is_an_attempt(here):
    q = await here.fifo_queue("q", max_attempts=1, retry_after_ms=1e9)
    await q.enqueue(1)
    await fail_a_lease(q, error=GeneratorExit())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline, q.lease():
            deadline.reschedule(-1)
            await asyncio.Event().wait()
    assert await drain(q) == [1] and await ends(q.dead_letters.dequeue())


async def test_others_pass_an_element_that_waits_for_its_retry(both):
    q, other = await both("fifo_queue", "q", 2, retry_after_ms=400)
    await q.enqueue_many(["bad", "good"])
    began = now()
    await fail_a_lease(q)
    for call in (q.enqueue("more", timeout_ms=0), q.join(timeout_ms=0)):
        with pytest.raises(aioflow.DeadlineExceededError):
            await call
    assert await drain(other) == ["good", "bad"] and now() - began > 0.39


async def test_dead_letters_end_with_their_queue_however_it_ends(both, here):
    q, other = await both("fifo_queue", "q", max_attempts=1)
    await q.enqueue_many([1, 2])
    reader = asyncio.create_task(other.dead_letters.dequeue_many(5))
    await fail_a_lease(q)
    await q.close(error=OSError("stop"))
    with pytest.raises(aioflow.BrokenError, match="stop"):
        await reader
    assert (await other.dead_letters).value == 1
    plain = await here.fifo_queue("plain")
    await plain.enqueue(1)
    reader = asyncio.create_task(plain.dead_letters.dequeue())
    await until(plain.dead_letters, waiting_readers=1)
    await here.reset()
    assert await ends(reader)


async def test_join_waits_for_rows_and_leases(both):
    q, other = await both("fifo_queue", "q")
    await q.join(timeout_ms=0)
    await q.enqueue_many([1, 2, 3])
    joiner, leaver = asyncio.create_task(other.join()), asyncio.create_task(other.join())
    async with q.lease():
        await q.dequeue_many(2)
        with pytest.raises(aioflow.DeadlineExceededError, match=r"join\(\).*leased=1"):
            await q.join(timeout_ms=20)
        await cancel(leaver)
        await q.enqueue_many([4, 5])
    assert await q == 4 and not joiner.done()
    assert await q == 5
    await joiner
    await q.enqueue(6)
    joiner = asyncio.create_task(other.join())
    await q.close(error=KeyError())
    with pytest.raises(aioflow.BrokenError):
        await joiner


@pytest.mark.parametrize(
    "setting",
    [
        {"max_attempts": 0},
        {"max_attempts": 1.5},
        {"retry_after_ms": -1},
        {"retry_after_ms": float("inf")},
        {"overflow": "drop"},
    ],
)
async def test_a_bad_setting_makes_nothing(here, setting):
    with pytest.raises(aioflow.InvalidArgumentError, match=next(iter(setting))):
        await here.fifo_queue("q", **setting)
    await here.fifo_queue("q", max_attempts=2)
    with pytest.raises(aioflow.InvalidArgumentError, match="max_attempts=2, not None"):
        await here.fifo_queue("q")


@pytest.mark.parametrize("letter", ["x", "é", "\U0001f600", "\ud800"])
async def test_a_reason_is_cut_at_2_kb(both, letter):
    q, other = await both("fifo_queue", "q", max_attempts=1)
    await q.enqueue(1)
    with pytest.raises(ValueError):
        async with q.lease():
            raise ValueError(letter * 100_000)
    reason = (await other.dead_letters.dequeue()).reason
    assert reason.startswith("ValueError: ") and reason.endswith("...")
    assert 1990 < len(reason.encode()) <= 2000
    await q.close(error=(error := ValueError(letter * 100_000)))
    with pytest.raises(aioflow.BrokenError) as raised:
        await q.dequeue()
    assert (raised.value.reason, raised.value.__cause__) == (reason, error)

"""Delays, back-off, expiry, keys, hold limits, priorities and overflow, on every back end."""

import asyncio
import contextlib
import math
import operator
import time
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from helpers import cancel, drain, fail_a_lease, now, turns, until, waiting

import aioflow
from aioflow import DeadlineExceededError, InvalidArgumentError, Pipeline

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]
NEVER = 10**9
BAD_TIMES = -1, math.nan, "soon", True
first = operator.itemgetter(0)


@pytest.fixture(params=["fifo_queue", "priority_queue"])
def kind(request):
    return request.param


async def counts(q, *names):
    return operator.attrgetter(*names)(await q.statistics())


# Delays


async def test_a_delayed_element_is_never_early_and_is_waited_for(both, kind):
    q, other = await both(kind, "q", 2)
    began = now()
    await q.enqueue(1, delay_ms=800)
    await q.enqueue(2)
    assert await counts(other, "size", "delayed", "total_in") == (1, 1, 2)
    for call in (q.enqueue(3, timeout_ms=0), q.join(timeout_ms=0)):
        with pytest.raises(DeadlineExceededError, match="delayed=1"):
            await call
    assert await drain(other) == [2, 1] and now() - began >= 0.8
    assert "delayed" not in str(await q.statistics())


@pytest.mark.parametrize("declared", [(), ("int64", ())])
async def test_delayed_elements_keep_their_places(here, declared):
    q = await here.fifo_queue("q", None, *declared)
    await q.enqueue_many([0, 1, 2])
    await q.enqueue_many([3, 4], delay_ms=200)
    await q.enqueue(5)
    await q.enqueue(6, delay_ms=1)
    await q.enqueue_many([7, 8])
    assert await q.dequeue() == 0
    await until(q, delayed=0)
    assert list(await q.dequeue_many(3)) == [1, 2, 3]
    assert await drain(q) == [4, 5, 6, 7, 8]


async def test_a_delayed_batch_streams_in(here):
    q = await here.fifo_queue("q", 2, "int64", ())
    with pytest.raises(DeadlineExceededError) as raised:
        await q.enqueue_many(np.arange(5), delay_ms=NEVER, timeout_ms=100)
    assert (raised.value.enqueued, await counts(q, "delayed")) == (2, 2)


async def test_pauses_follow_their_sequence_and_the_last_repeats(here, kind):
    q = await getattr(here, kind)("q", retry_after_ms=np.array([0, 300, 0, 150]))
    await q.enqueue(1)
    for pause in (0, 0.3, 0, 0.15, 0.15):
        began = now()
        await fail_a_lease(q)
        async with asyncio.timeout(10):
            if not pause:
                assert await counts(q, "size", "delayed") == (1, 0)
            await until(q, size=1)
        assert now() - began >= pause


async def test_equal_schedules_agree(both, here):
    await here.fifo_queue("q", retry_after_ms=5)
    await both("fifo_queue", "q", retry_after_ms=(5, 5.0))
    await here.fifo_queue("r", retry_after_ms=[1, 2])
    await both("fifo_queue", "r", retry_after_ms=(1, 2, 2))
    with pytest.raises(InvalidArgumentError, match="retry_after_ms"):
        await here.fifo_queue("r", retry_after_ms=[1, 3])


# Expiry


async def test_an_expired_element_frees_its_room_and_its_key(both, kind):
    q, other = await both(kind, "q", 1, ttl_ms=200, unique_by=int, remember_ms=math.inf)
    began = now()
    await q.enqueue(1, delay_ms=100)
    await other.enqueue(2)
    assert now() - began >= 0.3
    await q.join()
    await q.enqueue(1, delay_ms=NEVER)
    assert await counts(q, "dropped", "delayed", "total_out") == (2, 1, 0)


async def test_a_borrowed_element_expires_only_if_it_comes_back(here, kind):
    q = await getattr(here, kind)("q", ttl_ms=800)
    await q.enqueue_many([1, 2])
    async with q.lease():
        with contextlib.suppress(KeyError):
            async with q.lease():
                await asyncio.sleep(0.85)
                assert await counts(q, "leased", "dropped") == (2, 0)
                raise KeyError
    assert await counts(q, "size", "total_out", "dropped") == (0, 1, 1)


async def test_an_element_expires_while_it_waits_for_a_retry(here):
    q = await here.fifo_queue("q", ttl_ms=800, retry_after_ms=NEVER)
    await q.enqueue(1)
    await fail_a_lease(q)
    await q.join(timeout_ms=10_000)
    assert await counts(q, "delayed", "dropped") == (0, 1)


async def test_dead_letters_never_expire(here, kind):
    q = await getattr(here, kind)("q", ttl_ms=600, max_attempts=1)
    await q.enqueue(1)
    with contextlib.suppress(KeyError):
        async with q.lease():
            await asyncio.sleep(0.65)
            raise KeyError("bad")
    await asyncio.sleep(0.65)
    assert await q.dead_letters.dequeue() == (1, 1, "KeyError: 'bad'")


@pytest.mark.parametrize("read", ["dequeue", "batch", "lease"])
async def test_a_reader_whose_loop_was_blocked_gets_nothing_stale(both, url, read):
    q, other = await both("fifo_queue", "q", ttl_ms=600)

    async def get():
        if read == "lease":
            async with q.lease() as value:
                return value
        return await q.dequeue() if read == "dequeue" else (await q.dequeue_many(1))[0]

    reader = await waiting(q, get())
    if url:  # from a thread, so that this client hears nothing meanwhile

        def write():
            with aioflow.connect(url, container=other._flow_storage.settings.names.container) as b:
                b.open("q").enqueue("stale")

        written = asyncio.get_running_loop().run_in_executor(None, write)
        time.sleep(1.5)
        await written
    else:
        await other.enqueue("stale")
        time.sleep(0.65)
    await until(q, dropped=1, waiting_readers=1)
    await other.enqueue("fresh")
    assert await reader == "fresh"


# Keys


async def test_a_key_is_taken_while_its_element_is_queued_delayed_or_borrowed(both, kind):
    q, other = await both(kind, "q", 3, unique_by=first)
    await q.enqueue_many([(1, "first"), (2, "first"), (1, "second")])
    await q.enqueue((3, "first"), delay_ms=NEVER)
    async with q.lease() as borrowed:
        await other.enqueue_many([(n, "third") for n in (1, 2, 3, 3, 2)], timeout_ms=0)
    await other.enqueue((1, "fourth"))
    assert [borrowed, *sorted(await q.dequeue_many(2))] == [
        (1, "first"),
        (1, "fourth"),
        (2, "first"),
    ]
    assert await counts(q, "total_in", "dropped") == (10, 6)


async def test_a_key_is_free_as_soon_as_a_read_has_returned(both):
    q, other = await both("fifo_queue", "q", unique_by=str)
    for _ in range(30):
        await other.enqueue("a")
        assert await q.dequeue(timeout_ms=0) == "a"


async def test_a_key_that_a_cancelled_read_gives_back_is_taken_again(both):
    q, other = await both("fifo_queue", "q", unique_by=str)
    await q.enqueue("a")
    for count in range(8):
        reader = asyncio.create_task(q.dequeue())
        await turns(count)
        reader.cancel()
        await asyncio.wait([reader])
        await until(q, leased=0, waiting_readers=0)
        await other.enqueue("a")
        assert await q.size() == 1


async def test_a_key_is_remembered_from_its_acceptance(here):
    q = await here.fifo_queue("q", unique_by=str, remember_ms=400)
    began = now()
    await q.enqueue("a")
    assert await q.dequeue() == "a"
    while not await q.size():
        await q.enqueue("a")
        await asyncio.sleep(0.01)
    assert now() - began >= 0.4


async def test_keys_of_different_types_differ(here):
    keys = [1, "1", b"1", "", b"", -(2**63), 2**63 - 1, "\ud800", "a\0", "a"]
    q = await here.fifo_queue("q", unique_by=lambda n: [*keys, np.int8(1), np.str_("1")][n])
    await q.enqueue_many(range(len(keys) + 2))
    assert await drain(q) == list(range(len(keys)))


async def test_a_waiting_write_claims_nothing(both):
    q, other = await both("fifo_queue", "q", 1, unique_by=first, remember_ms=math.inf)
    await q.enqueue("a0")
    await cancel(await waiting(q, q.enqueue("b1")))
    writes = [await waiting(q, each.enqueue(v)) for each, v in ((other, "b2"), (q, "b3"))]
    await q.enqueue("a4", timeout_ms=0)  # a repeat passes those that wait
    assert await q.dequeue() == "a0"
    await asyncio.gather(*writes)  # though the queue is full again
    assert await drain(q) == ["b2"] and await counts(q, "dropped") == 2


async def test_a_stream_with_repeats_says_how_far_it_got(here):
    q = await here.fifo_queue("q", 3, "int64", (), unique_by=int)
    await q.enqueue(1)
    batch = [1, 2, 2, 3, 1, 4, 5, 4, 6]
    with pytest.raises(DeadlineExceededError) as raised:
        await q.enqueue_many(batch, timeout_ms=100)
    assert batch[raised.value.enqueued :] == [1, 4, 5, 4, 6]
    assert await drain(q) == [1, 2, 3] and await counts(q, "dropped") == 2


async def test_the_function_gets_a_checked_value(here):
    seen = []

    def key(element):
        seen.append(element["n"])
        return element["n"]

    q = await here.fifo_queue("q", None, {"n": "int16"}, {"n": ()}, unique_by=key)
    await q.enqueue({"n": 1})
    await q.enqueue_many({"n": [1, 2]})
    assert [type(each) for each in seen] == [np.int16] * 3 and await q.size() == 2


@pytest.mark.parametrize("key", [None, 1.0, True, (1,), 2**63, bytearray(1), ZeroDivisionError])
async def test_a_bad_key_changes_nothing(here, key):
    def unique_by(value):
        return value if value else 1 // 0 if key is ZeroDivisionError else key

    q = await here.fifo_queue("q", unique_by=unique_by)
    for write in (q.enqueue(0), q.enqueue_many([1, 0]), q.enqueue_many([1, 0], delay_ms=1)):
        with pytest.raises(key if key is ZeroDivisionError else InvalidArgumentError):
            await write
    await q.enqueue(1)
    assert await drain(q) == [1] and await counts(q, "total_in") == 1


async def test_a_stored_handle_without_the_function_only_reads(connect_to_store):
    writer, reader = await connect_to_store(), await connect_to_store()
    q = await writer.fifo_queue("q", unique_by=str, remember_ms=math.inf)
    await q.enqueue("a")
    by_name = await reader.open("q")
    for write in (by_name.enqueue("b"), by_name.enqueue_many(["b"]), Pipeline("b").run(by_name)):
        with pytest.raises(InvalidArgumentError, match="unique_by"):
            await write
    assert await by_name.dequeue() == "a"
    await (await reader.fifo_queue("q", unique_by=str, remember_ms=math.inf)).enqueue_many(
        ["a", "b"]
    )
    assert await drain(q) == ["b"]


@pytest.mark.parametrize("capacity", [None, 1, 7])
async def test_a_run_writes_each_key_once(both, kind, capacity):
    q, other = await both(kind, "q", capacity, unique_by=int, remember_ms=math.inf)
    values = [n * 7 % 50 // (1 + n % 3) for n in range(400)]

    async def write():
        await Pipeline(values).run(q)
        await q.close()

    writing, read = asyncio.create_task(write()), [each async for each in other]
    await writing
    assert sorted(read) == sorted(set(values))
    assert await counts(q, "total_in", "dropped") == (400, 400 - len(read))


# Overflow


@pytest.mark.parametrize("declared", [(), ("int64", ())])
@pytest.mark.parametrize(("overflow", "kept"), [("drop_oldest", [5, 6]), ("drop_newest", [1, 2])])
async def test_overflow_spares_what_is_delayed_or_leased(here, declared, overflow, kept):
    q = await here.fifo_queue("q", 4, *declared, overflow=overflow)
    await q.enqueue(-1, delay_ms=NEVER)
    await q.enqueue(0)
    async with q.lease():
        await q.enqueue_many([1, 2, 3, 4, 5])
        await q.enqueue(6)
    assert list(await q.dequeue_many(2)) == kept
    assert await counts(q, "size", "delayed", "dropped") == (0, 1, 4)


async def test_a_read_that_has_returned_takes_no_room(both):
    q, other = await both("fifo_queue", "q", 1, overflow="drop_newest")
    for n in range(30):
        await other.enqueue(n)
        assert await q.dequeue(timeout_ms=0) == n


async def test_overflow_forgets_keys(here):
    q = await here.fifo_queue("q", 1, overflow="drop_oldest", unique_by=int, remember_ms=math.inf)
    for n in (1, 2, 1):
        await q.enqueue(n)
    assert await drain(q) == [1]


# Priorities


async def test_priorities_come_out_in_order_with_ties_by_arrival(both):
    q, other = await both("priority_queue", "q")
    priorities = [math.inf, 2**53, 1e-300, -0.0, 0, -math.inf, True, np.float32(0.1), -(2**60)]
    elements = [(priorities[n % len(priorities)], n) for n in range(700)]
    await q.enqueue_many(elements[:400])
    await fail_a_lease(q, 50)
    await q.enqueue_many(elements[400:])
    assert [n for _, n in await drain(other)] == [n for _, n in sorted(elements, key=first)]


async def test_a_priority_queue_retries_and_buries(here):
    q = await here.priority_queue("q", None, ["int8", str], [(), ()], max_attempts=2)
    await q.enqueue_many(([2, 1], ["later", "bad"]))
    assert await fail_a_lease(q) == (1, "bad")
    await q.enqueue((0, "urgent"))
    async with q.lease(3) as (_, texts):
        assert list(texts) == ["urgent"]  # one that has failed goes alone
    assert await fail_a_lease(q) == (1, "bad")
    assert await drain(q) == [(2, "later")]
    assert [each async for each in q.dead_letters] == [((1, "bad"), 2, "KeyError: 'bad'")]


@pytest.mark.parametrize(
    "priority",
    [
        *(math.nan, 2**53 + 1, 10**400, np.int64(2**62 + 1), Decimal("0.1"), Fraction(1, 3)),
        *("a", None, 1j, (1, 2), np.timedelta64(1, "ns"), np.ones(1)),
    ],
    ids=lambda priority: type(priority).__name__,
)
async def test_a_priority_that_cannot_be_stored_changes_nothing(connect_to_store, priority):
    q = await (await connect_to_store()).priority_queue("q")
    for write in (q.enqueue((priority, 1)), q.enqueue_many([(1, 1), (priority, 1)])):
        with pytest.raises(InvalidArgumentError, match=r"float64|come back from storage"):
            await write
    assert await counts(q, "total_in") == 0


async def test_a_type_of_priority_that_cannot_be_stored_makes_nothing(connect_to_store):
    backend = await connect_to_store()
    with pytest.raises(InvalidArgumentError, match="float64"):
        await backend.priority_queue("q", None, [str, "int8"])
    assert await backend.list() == []


# Hold limits


async def test_a_stuck_block_is_cancelled_and_loses_an_attempt(both, kind):
    q, other = await both(kind, "q", max_attempts=2)
    await q.enqueue(1)
    for handle in (q, other):
        began = now()
        with pytest.raises(DeadlineExceededError, match="max_hold_ms"):
            async with handle.lease(max_hold_ms=400):
                await asyncio.Event().wait()
        assert now() - began >= 0.4 and not asyncio.current_task().cancelling()
    letter = await q.dead_letters.dequeue()
    assert letter.attempts == 2 and "max_hold_ms" in letter.reason


@pytest.mark.parametrize("ending", [None, OSError, asyncio.CancelledError])
async def test_a_block_that_outlasts_its_limit_acknowledges_nothing(both, ending):
    q, other = await both("fifo_queue", "q")
    await q.enqueue(1)
    with pytest.raises(OSError if ending is OSError else DeadlineExceededError) as raised:
        async with q.lease(max_hold_ms=500):
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Event().wait()
            async with other.lease() as again:  # it has gone back, though this block goes on
                assert again == 1
                await other.enqueue(2)
            if ending:
                raise ending
    assert type(raised.value) in (OSError, DeadlineExceededError)
    assert await drain(q) == [2] and await counts(q, "total_out") == 2


async def test_a_block_that_blocks_its_loop_for_too_long_fails(here):
    q = await here.fifo_queue("q", max_attempts=1)
    await q.enqueue(1)
    with pytest.raises(DeadlineExceededError, match="max_hold_ms"):
        async with q.lease(max_hold_ms=200):
            time.sleep(0.25)
    assert (await q.dead_letters.dequeue()).value == 1
    await asyncio.sleep(0.01)  # no cancellation is left over


async def test_a_block_within_its_limit_is_left_alone(here):
    q = await here.fifo_queue("q", max_attempts=1)
    await q.enqueue_many([1, 2])
    async with q.lease(max_hold_ms=800):
        pass

    async def hold():
        async with q.lease(max_hold_ms=NEVER):
            await asyncio.Event().wait()

    holder = asyncio.create_task(hold())
    await until(q, leased=1)
    await cancel(holder)
    await asyncio.sleep(0.85)
    assert await drain(q) == [2]


async def test_a_barrier_takes_its_keys_back_too(here):
    barrier = await here.barrier("b", [object])
    await barrier.insert(0, "k", 1)
    with pytest.raises(DeadlineExceededError, match="max_hold_ms"):
        async with barrier.lease(max_hold_ms=100):
            await asyncio.Event().wait()
    assert (await barrier.take()).key == "k"


def test_a_thread_that_holds_for_too_long_loses_its_element_to_another(url, aioflow_container):
    with aioflow.connect(url, container=aioflow_container) as backend:
        q = backend.priority_queue("q", unique_by=int)
        q.enqueue_many([2, 2], delay_ms=20)
        q.enqueue(1, delay_ms=NEVER)
        with pytest.raises(DeadlineExceededError, match="max_hold_ms"), q.lease(max_hold_ms=500):
            assert q.dequeue(timeout_ms=10_000) == 2
        assert (q.statistics().total_out, q.statistics().delayed) == (1, 1)
        backend.reset()


# Bad input


@pytest.mark.parametrize(
    "settings",
    [
        *({"ttl_ms": bad} for bad in (*BAD_TIMES, 0)),
        *({"remember_ms": bad, "unique_by": str} for bad in BAD_TIMES),
        *({"retry_after_ms": [1, bad]} for bad in (*BAD_TIMES, math.inf)),
        *({"retry_after_ms": bad} for bad in ([], "1", b"1", {1, 2})),
        {"remember_ms": 1},
        {"unique_by": "id"},
        {"unique_by": asyncio.sleep},
    ],
    ids=lambda settings: next(iter(settings)),
)
async def test_a_bad_setting_makes_nothing(here, settings):
    for kind in (here.fifo_queue, here.priority_queue):
        with pytest.raises(InvalidArgumentError, match=next(iter(settings))):
            await kind("q", **settings)
    assert await here.list() == []


async def test_a_bad_time_changes_nothing(here):
    q = await here.fifo_queue("q")
    await q.enqueue(0)
    for bad in (*BAD_TIMES, math.inf, "", False, np.ones(2)):
        for write in (q.enqueue(1, delay_ms=bad), q.enqueue_many([1], delay_ms=bad)):
            with pytest.raises(InvalidArgumentError, match="delay_ms"):
                await write
    for bad in (*BAD_TIMES, 0):
        with pytest.raises(InvalidArgumentError, match="max_hold_ms"):
            q.lease(max_hold_ms=bad)
    assert await drain(q) == [0]


@pytest.mark.parametrize(
    "setting", [{"ttl_ms": 5}, {"unique_by": str}, {"overflow": "drop_oldest"}]
)
async def test_users_of_a_name_must_agree(here, there, setting):
    await here.fifo_queue("with", **setting)
    await here.fifo_queue("without")
    for call in (there.fifo_queue("with"), there.fifo_queue("without", **setting)):
        with pytest.raises(InvalidArgumentError, match=next(iter(setting))):
            await call

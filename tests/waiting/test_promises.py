"""Fairness, yielding, closing, loops and threads: what holds for every primitive."""

import asyncio
import dataclasses
import functools
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import FrozenError, cancel, drain, ends, start, turns

import aioflow
from aioflow import Barrier, BroadcastGroup, FIFOQueue, StagingMap
from aioflow.testing import assert_no_leaks, wait_until_idle


@dataclasses.dataclass
class Kind:
    make: object
    write: object
    read: object


KINDS = {
    "queue": Kind(FIFOQueue, lambda q, v, **k: q.enqueue(v, **k), lambda q, **k: q.dequeue(**k)),
    "barrier": Kind(
        lambda **k: Barrier([object], **k),
        lambda b, v, **k: b.insert(0, id(v), v, **k),
        lambda b, **k: first_value(b, **k),
    ),
    "map": Kind(
        StagingMap, lambda m, v, **k: m.stage(id(v), v, **k), lambda m, **k: any_value(m, **k)
    ),
}
VALUES = [object() for _ in range(300)]
A, B, C = VALUES[:3]


async def first_value(barrier, **limit):
    return (await barrier.take(**limit)).values[0]


async def any_value(staging, **limit):
    return (await staging.unstage_no_key(**limit))[1]


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


async def test_newcomer_does_not_take_a_woken_writers_slot(kind):
    x = kind.make(capacity=1)
    await kind.write(x, A)
    waiting = await start(kind.write(x, B))
    assert await kind.read(x) is A
    with pytest.raises(aioflow.DeadlineExceededError):
        await kind.write(x, C, timeout_ms=0)
    await waiting
    assert await kind.read(x) is B


async def test_newcomer_does_not_take_a_woken_readers_item(kind):
    x = kind.make()
    waiting = await start(kind.read(x))
    await kind.write(x, A)
    with pytest.raises(aioflow.DeadlineExceededError):
        await kind.read(x, timeout_ms=0)
    assert await waiting is A


async def test_cancelled_woken_reader_passes_its_turn_on(kind):
    x = kind.make()
    first, second = await start(kind.read(x, timeout_ms=60_000)), await start(kind.read(x))
    await kind.write(x, A)
    first.cancel()
    await wait_until_idle()
    assert first.cancelled()
    assert second.result() is A


@pytest.mark.virtual_time
@pytest.mark.parametrize("item_first", [True, False])
async def test_item_and_deadline_in_one_turn(item_first):
    q, loop = FIFOQueue(), asyncio.get_running_loop()
    reader = await start(q.dequeue(timeout_ms=1000))
    loop.call_at(1 + (-1e-10 if item_first else 1e-10), q.enqueue_nowait, "item")
    await asyncio.wait([reader])
    assert (reader.result() if item_first else q.dequeue_nowait()) == "item"
    assert item_first or isinstance(reader.exception(), aioflow.DeadlineExceededError)


@pytest.mark.virtual_time
async def test_timeouts_leave_no_waiter_timer_or_payload(kind):
    full, empty = kind.make(capacity=1), kind.make()
    await kind.write(full, A)
    payloads = [np.zeros(1) for _ in range(1000)]
    refs = [weakref.ref(payload) for payload in payloads]
    calls = [kind.write(full, payload, timeout_ms=5) for payload in payloads]
    calls += [kind.read(empty, timeout_ms=5) for _ in payloads]
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(result) for result in results} == {aioflow.DeadlineExceededError}
    del payloads, calls, results
    served = await start(kind.read(empty, timeout_ms=60_000))
    await kind.write(empty, A)
    await served
    gc.collect()
    assert not any(ref() is not None for ref in refs)
    assert (await full.statistics()).waiting_writers == 0
    assert (await empty.statistics()).waiting_readers == 0
    assert all(timer.cancelled() for timer in asyncio.get_running_loop()._scheduled)


async def test_calls_that_never_wait_let_a_heartbeat_run(kind):
    x, beats, gaps = kind.make(), 0, []

    async def heartbeat():
        nonlocal beats
        while True:
            await asyncio.sleep(0)
            beats += 1

    beating = asyncio.create_task(heartbeat())
    for _ in range(5000):
        await kind.write(x, A)
        await kind.read(x)
        gaps.append(beats)
    await cancel(beating)
    assert gaps[:100] == [0] * 100
    assert all(gaps[i] < gaps[i + 300] for i in range(0, 4500, 50))


@pytest.mark.parametrize("capacity", [None, 7, 200])
async def test_gathered_writes_and_then_a_close_all_arrive_in_order(kind, capacity):
    x = kind.make(capacity=capacity)
    writes = asyncio.gather(*(kind.write(x, value) for value in VALUES), x.close())
    await wait_until_idle()
    assert [await kind.read(x) for _ in VALUES] == VALUES
    await writes
    assert await ends(kind.read(x))


@pytest.mark.parametrize("woken", [False, True])
async def test_cancelling_close_fails_waiting_writers_and_keeps_rows(kind, woken):
    x = kind.make(capacity=2)
    await kind.write(x, A)
    await kind.write(x, B)
    writers = [await start(kind.write(x, value)) for value in VALUES[2:5]]
    if woken:
        await kind.read(x)
    await x.close(cancel_pending_enqueues=True)
    for writer in writers:
        with pytest.raises(aioflow.EnqueueCancelledError):
            await writer
    assert len(await drain(x)) == 2 - woken


async def test_no_clean_end_while_a_reserved_row_could_come_back(kind):
    x = kind.make()
    first, second = await start(kind.read(x)), await start(kind.read(x))
    await kind.write(x, A)
    await x.close()
    first.cancel()
    assert await second is A


async def test_close_with_an_error_gives_what_is_ready_and_then_breaks(kind):
    x, cause = kind.make(capacity=1), KeyError("boom")
    await kind.write(x, A)
    writer = await start(kind.write(x, B))
    await x.close(error=cause)
    await x.close(error=ValueError("later"))
    assert await kind.read(x) is A
    for call in (writer, kind.read(x), kind.write(x, C), anext(aiter(x))):
        with pytest.raises(aioflow.BrokenError) as caught:
            await call
        assert caught.value.__cause__ is cause
        assert caught.value.reason == "KeyError: 'boom'"


async def test_owner_closes_on_exit_and_a_cancellation_counts_as_an_error(kind):
    async with kind.make() as clean:
        pass
    assert await ends(kind.read(clean))
    x = kind.make()

    async def own():
        async with x:
            await asyncio.Event().wait()

    await cancel(await start(own()))
    with pytest.raises(aioflow.BrokenError, match="CancelledError"):
        await kind.read(x)


async def test_iterator_survives_a_cancelled_step(kind):
    x = kind.make()
    iterator = aiter(x)
    await cancel(await start(anext(iterator)))
    await kind.write(x, A)
    await kind.write(x, B)
    assert await anext(iterator) and await x
    assert (await x.statistics()).total_out == 2


@pytest.mark.parametrize("bad", [-2, -0.5, float("nan"), "1", True, [1]])
async def test_bad_timeout_is_refused_even_if_the_call_need_not_wait(kind, bad):
    x = kind.make()
    await kind.write(x, A, timeout_ms=-1)
    for call in (kind.write(x, B, timeout_ms=bad), kind.read(x, timeout_ms=bad)):
        with pytest.raises(aioflow.InvalidArgumentError, match="timeout_ms"):
            await call
    assert await kind.read(x, timeout_ms=float("inf")) is A


async def test_zero_timeout_succeeds_past_the_yield_budget(kind):
    x = kind.make()
    for value in VALUES:
        await kind.write(x, value, timeout_ms=0)
    assert [await kind.read(x, timeout_ms=0) for _ in VALUES] == VALUES


async def test_timeout_message_and_repr_show_name_and_state(kind):
    x = kind.make(name="frames")
    with pytest.raises(TimeoutError, match=r"'frames'.*size=0"):
        await kind.read(x, timeout_ms=0)
    assert "'frames'" in repr(x) and "closed=False" in repr(x)
    assert x


def test_one_object_under_one_run_after_another(kind):
    x = kind.make()

    async def main():
        reader = await start(kind.read(x))
        await kind.write(x, A)
        assert await reader is A
        await start(kind.read(x))  # left for `run` to cancel

    asyncio.run(main())
    asyncio.run(main())
    assert x.statistics_nowait().total_out == 2


async def test_waking_from_another_thread_is_refused_and_changes_nothing(kind):
    x, loop = kind.make(), asyncio.get_running_loop()
    reader = await start(kind.read(x))
    for attempt in (lambda: asyncio.run(kind.write(x, A)), x.close_nowait):
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(attempt)
    stats = await x.statistics()
    assert (stats.total_in, stats.closed) == (0, False)
    await asyncio.to_thread(asyncio.run_coroutine_threadsafe, kind.write(x, B), loop)
    assert await reader is B


@pytest.mark.real_loops
async def test_a_look_from_another_loop_leaves_the_timers_with_their_own():
    x = FIFOQueue(ttl_ms=60_000)
    await x.enqueue(A)
    await x.dequeue()
    clocks = [timer._loop for timer in x._flow_storage.timers]
    await asyncio.to_thread(asyncio.run, x.statistics())
    assert [timer._loop for timer in x._flow_storage.timers] == clocks


def test_a_look_from_another_thread_takes_over_the_timers_of_a_loop_that_has_ended():
    async def until_it_is_there():
        async with asyncio.timeout(20):
            while not await x.size():
                await asyncio.sleep(0.005)

    x = FIFOQueue()
    asyncio.run(x.enqueue(A, delay_ms=100))
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(asyncio.run, until_it_is_there()).result()
    assert x.dequeue_nowait() is A


@pytest.mark.parametrize("in_another_thread", [True, False])
def test_a_look_leaves_the_timers_with_a_paused_loop_that_has_a_reader(in_another_thread):
    async def begin_to_read():
        await x.enqueue(A, delay_ms=200)
        return await start(asyncio.wait_for(x.dequeue(), 20))

    x = FIFOQueue()
    with asyncio.Runner() as runner, ThreadPoolExecutor(1) as other_thread:
        reader = runner.run(begin_to_read())
        if in_another_thread:
            other_thread.submit(asyncio.run, x.size()).result()
        else:
            asyncio.run(x.size())
        assert runner.get_loop().run_until_complete(reader) is A


@pytest.mark.real_loops
async def test_a_write_that_is_refused_for_a_timer_leaves_its_thread_free_to_look():
    def write_and_look():
        with pytest.raises(RuntimeError, match="nothing was changed"):
            x.enqueue_nowait(B)
        return x.statistics_nowait().total_in

    x = FIFOQueue(ttl_ms=60_000)
    await x.enqueue(A)
    assert await asyncio.to_thread(write_and_look) == 1


@pytest.mark.real_loops
@pytest.mark.parametrize("kind_of_timer", ["delay", "ttl"])
async def test_a_plain_thread_sets_no_timer_on_a_loop_that_runs_elsewhere(kind_of_timer):
    def write_three():
        for number in range(3):
            x.enqueue_nowait(number, **delay)

    x = FIFOQueue(ttl_ms=60_000) if kind_of_timer == "ttl" else FIFOQueue()
    delay = {"delay_ms": 30} if kind_of_timer == "delay" else {}
    asyncio.get_running_loop().set_debug(True)  # which refuses a timer from another thread
    for _ in range(3):
        await asyncio.to_thread(write_three)
        assert [await x.dequeue(timeout_ms=20_000) for _ in range(3)] == [0, 1, 2]


@pytest.mark.real_loops
async def test_a_key_from_a_plain_thread_expires_on_the_loop_that_last_used_the_map():
    expired = asyncio.Event()
    x = StagingMap(ttl_ms=30, on_expire=lambda *_: expired.set())
    await x.stage("first", A)
    await x.unstage("first")
    asyncio.get_running_loop().set_debug(True)
    await asyncio.to_thread(x.stage_nowait, "second", B)
    await asyncio.wait_for(expired.wait(), 20)
    assert await x.size() == 0


@pytest.mark.real_loops
@pytest.mark.parametrize("kind_of_object", ["map", "barrier"])
async def test_a_key_expires_though_the_thread_that_wrote_it_is_held_up(
    kind_of_object, monkeypatch
):
    expired, loop = threading.Event(), asyncio.get_running_loop()
    options = {"ttl_ms": 1, "on_expire": lambda _: expired.set()}
    if kind_of_object == "map":
        x = StagingMap(**options)
        await x.stage("first", A)
        await x.unstage("first")
        write = functools.partial(x.stage_nowait, "late", B)
    else:
        x = Barrier([object, object], **options)
        await x.insert(0, "first", A)
        await x.insert(1, "first", A)
        await x.take()
        write = functools.partial(x.insert_nowait, 0, "late", B)

    def wake_the_loop_and_stall(*args, **kwargs):
        monkeypatch.undo()
        loop.call_soon_threadsafe(*args, **kwargs)
        assert expired.wait(20)

    monkeypatch.setattr(loop, "call_soon_threadsafe", wake_the_loop_and_stall)
    await asyncio.to_thread(write)
    assert expired.is_set()
    stats = await x.statistics()
    assert (stats.size, stats.incomplete, stats.expired) == (0, 0, 1)


@pytest.mark.real_loops
async def test_a_key_from_a_plain_thread_is_reported_though_its_map_was_dropped():
    expired = asyncio.Event()
    x = StagingMap(ttl_ms=30, on_expire=lambda _: expired.set())
    await x.stage("first", A)
    await x.unstage("first")
    with ThreadPoolExecutor(1) as pool:  # the loop takes no turn meanwhile
        pool.submit(x.stage_nowait, "second", B).result()
    del x
    gc.collect()
    assert await asyncio.wait_for(expired.wait(), 20)


def test_a_plain_thread_writes_though_the_loop_closes_during_its_call(monkeypatch):
    x, loop = StagingMap(ttl_ms=60_000), asyncio.new_event_loop()
    owner = threading.Thread(target=loop.run_forever, daemon=True)
    owner.start()
    asyncio.run_coroutine_threadsafe(x.stage("first", A), loop).result()
    asyncio.run_coroutine_threadsafe(x.unstage("first"), loop).result()

    def close_first(*args, **kwargs):
        monkeypatch.undo()
        loop.call_soon_threadsafe(loop.stop)
        owner.join()
        loop.close()
        loop.call_soon_threadsafe(*args, **kwargs)

    monkeypatch.setattr(loop, "call_soon_threadsafe", close_first)
    x.stage_nowait("second", B)
    assert loop.is_closed()
    assert asyncio.run(x.unstage("second", timeout_ms=0)) is B


async def write_a_late_one(x):
    x.enqueue_nowait(B, delay_ms=60_000)


@pytest.mark.parametrize("visit", [FIFOQueue.size, FIFOQueue.statistics, write_a_late_one])
def test_a_read_brings_back_the_timers_that_another_loop_took(visit):
    x = FIFOQueue()
    with asyncio.Runner() as runner:
        runner.run(x.enqueue(A, delay_ms=200))
        asyncio.run(visit(x))
        assert runner.run(asyncio.wait_for(x.dequeue(), 20)) is A


def test_a_write_brings_back_the_timers_that_another_loop_took():
    x = FIFOQueue(1, ttl_ms=200)
    with asyncio.Runner() as runner:
        with pytest.raises(TimeoutError):
            runner.run(x.dequeue(timeout_ms=1))  # so that the queue knows this loop
        runner.run(x.enqueue(A))
        asyncio.run(x.size())
        runner.run(asyncio.wait_for(x.enqueue(B), 20))
    assert x.statistics_nowait().total_in == 2


async def test_shared_name_reaches_one_object_until_reset(kind, aioflow_container):
    names = {"shared_name": "x", "container": aioflow_container}
    x = kind.make(capacity=2, **names)
    assert kind.make(capacity=2, **names) is x
    assert kind.make(shared_name="y", container=aioflow_container) is not x
    with pytest.raises(aioflow.InvalidArgumentError, match="capacity=2, not 3"):
        kind.make(capacity=3, **names)
    with pytest.raises(aioflow.InvalidArgumentError, match=r"kind=.*BroadcastGroup"):
        BroadcastGroup(2, **names)
    with pytest.raises(TypeError, match=r"close\(\)"):
        async with x:
            pass
    reader = await start(kind.read(x))
    aioflow.reset(aioflow_container)
    assert await ends(reader)
    assert not await kind.make(capacity=3, **names).is_closed()


def test_objects_are_freed_without_the_cycle_collector(kind):
    ref = weakref.ref(kind.make())
    assert ref() is None


async def test_non_suspending_calls_finish_in_one_step(kind):
    x = kind.make()
    for call in [x.statistics() for _ in range(300)] + [x.is_closed(), x.close()]:
        with pytest.raises(StopIteration):
            call.send(None)
    await turns(1)


@pytest.mark.parametrize("name", [n for n in aioflow.__all__ if n.endswith("Error")])
def test_errors_survive_pickling(name):
    error = getattr(aioflow, name)("message")
    error.enqueued, error.reason = 3, "why"
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "message", vars(error))
    assert isinstance(copy, aioflow.FlowError)


class UnprintableError(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize("error", [FrozenError(1), UnprintableError()], ids=["frozen", "no text"])
async def test_what_leaves_an_owners_block_is_itself(kind, error):
    with pytest.raises(type(error)) as caught, assert_no_leaks():
        async with kind.make() as x:
            assert not x.closed
            raise error
    assert caught.value is error and x.closed


async def test_a_close_describes_the_object_once_however_many_readers_end(kind, monkeypatch):
    x, described = kind.make(), []
    readers = [asyncio.create_task(kind.read(x)) for _ in range(100)]
    await wait_until_idle()
    monkeypatch.setattr(aioflow.Statistics, "__str__", lambda _: described.append(1) or "")
    await x.close()
    await x.close(error=KeyError())  # too late for those that have ended
    assert all([await ends(reader) for reader in readers]) and len(described) <= 1

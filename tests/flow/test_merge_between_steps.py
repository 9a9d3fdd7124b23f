"""A merge keeps its place in the lines of idle queues. Nothing but its speed may show that."""

import asyncio
import gc
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import cancel, start, turns

import aioflow
from aioflow._memory.queue.storage import MemoryQueue
from aioflow._waiting.task_driver import BUDGET, this_thread
from aioflow.testing._diagnosis import describe_objects, describe_tasks


async def after_a_step(*idle):
    """Return a merge that has waited on these sources, and got an element from another."""
    busy = aioflow.FIFOQueue()
    merged = aioflow.merge(busy, *idle)
    step = await start(anext(merged))
    await busy.enqueue("first")
    assert await step == (busy, "first")
    return merged


async def waiting_readers(source):
    return (await source.statistics()).waiting_readers


async def test_a_step_joins_only_the_line_of_the_last_source(monkeypatch):
    reads, read_op = [], MemoryQueue.read_op
    monkeypatch.setattr(MemoryQueue, "read_op", lambda self: reads.append(1) or read_op(self))
    queues = [aioflow.FIFOQueue() for _ in range(50)]
    merged = aioflow.merge(*queues)
    for queue in queues * 2:
        step = await start(anext(merged))
        await queue.enqueue("x")
        assert await step == (queue, "x")
    assert len(reads) == 50 + 99


@pytest.mark.parametrize("backlog", ["in one queue", "in each"])
async def test_a_backlog_is_read_with_a_look_or_two_for_each_element(backlog, monkeypatch):
    looks, queues = [], [aioflow.FIFOQueue() for _ in range(1000)]
    for name in ("poll", "line_to_stand_in"):
        method = getattr(MemoryQueue, name)
        monkeypatch.setattr(MemoryQueue, name, lambda self, m=method: looks.append(1) or m(self))
    for queue in queues if backlog == "in each" else queues[-1:] * 1000:
        queue.enqueue_nowait("x")
    merged = aioflow.merge(*queues)
    for _ in range(1000):
        await anext(merged)
    assert len(looks) <= 3000


async def test_it_counts_as_a_reader_only_during_a_step():
    idle = aioflow.FIFOQueue()
    merged = await after_a_step(idle)
    assert await waiting_readers(idle) == 0
    step = await start(anext(merged))
    assert await waiting_readers(idle) == 1
    await cancel(step)
    assert await waiting_readers(idle) == 0


async def test_it_holds_nothing_between_steps():
    idle = aioflow.FIFOQueue()
    merged = await after_a_step(idle)
    other = await start(idle.dequeue())
    await idle.enqueue_many(["for the other", "for anyone", "for the merge"])
    assert await other == "for the other"
    assert idle.dequeue_nowait() == "for anyone"
    assert await anext(merged) == (idle, "for the merge")


async def test_a_waiting_step_is_served_before_a_later_reader():
    idle = aioflow.FIFOQueue()
    step = await start(anext(await after_a_step(idle)))
    other = await start(idle.dequeue())
    await idle.enqueue(1)
    await idle.enqueue(2)
    assert (await step, await other) == ((idle, 1), 2)


@pytest.mark.parametrize("joins", ["between steps", "during the last step"])
@pytest.mark.parametrize("call", ["dequeue", "lease"])
async def test_a_step_does_not_pass_a_reader_that_began_to_wait_before_it(joins, call):
    async def read():
        if call == "dequeue":
            return await idle.dequeue()
        async with idle.lease() as value:
            return value

    busy, idle = aioflow.FIFOQueue(), aioflow.FIFOQueue()
    merged = aioflow.merge(busy, idle)
    step = await start(anext(merged))
    if joins == "during the last step":
        other = await start(read())
    await busy.enqueue(0)
    assert await step == (busy, 0)
    if joins == "between steps":
        other = await start(read())
    step = await start(anext(merged))
    await idle.enqueue_many([1, 2])
    assert (await other, await step) == (1, (idle, 2))


async def test_it_lets_no_writer_in_over_the_capacity_between_steps():
    shuffled = aioflow.RandomShuffleQueue(4, min_after_dequeue=3)
    _merged = await after_a_step(shuffled)
    await shuffled.enqueue_many(range(3))
    with pytest.raises(aioflow.DeadlineExceededError):
        await shuffled.enqueue_many(range(4), timeout_ms=10)
    assert await shuffled.size() == 3


async def test_merges_that_are_dropped_leave_nothing_behind():
    idle = aioflow.FIFOQueue()
    merges = [weakref.ref(await after_a_step(idle)) for _ in range(20)]
    assert [each() for each in merges] == [None] * 20
    assert len(idle._flow_storage.readers.waiting) == 1
    await idle.enqueue("x")
    assert not idle._flow_storage.readers.waiting
    assert idle.dequeue_nowait() == "x"


async def test_an_idle_queue_does_not_keep_the_other_sources_alive():
    idle, other = aioflow.FIFOQueue(), aioflow.FIFOQueue()
    await after_a_step(idle, other)
    other = weakref.ref(other)
    gc.collect()
    assert other() is None


async def test_an_idle_topic_does_not_keep_a_handle_alive():
    topic = aioflow.Topic()
    subscription = topic.subscribe()
    await after_a_step(subscription)
    subscription = weakref.ref(subscription)
    assert subscription() is None


@pytest.mark.real_time
async def test_another_thread_may_take_a_queue_over_between_steps():
    idle = aioflow.FIFOQueue()
    merged = await after_a_step(idle)
    with ThreadPoolExecutor(1) as other_thread:
        with pytest.raises(aioflow.DeadlineExceededError):
            other_thread.submit(asyncio.run, idle.dequeue(timeout_ms=1)).result()
        step = await start(anext(merged))
        with pytest.raises(RuntimeError, match="another thread"):
            other_thread.submit(asyncio.run, idle.enqueue("refused")).result()
    await idle.enqueue("x")
    assert await step == (idle, "x")


def test_it_goes_on_with_another_loop():
    idle = aioflow.FIFOQueue()
    merged = asyncio.run(after_a_step(idle))

    async def later():
        step = await start(anext(merged))
        await idle.enqueue("x", delay_ms=1)
        return await step

    assert asyncio.run(later()) == (idle, "x")


@pytest.mark.parametrize("meanwhile", ["a write", "a look", "a look from a thread"])
def test_a_delay_ends_though_another_loop_has_had_the_timer(meanwhile):
    idle = aioflow.FIFOQueue()

    async def delay_and_step():
        await idle.enqueue("x", delay_ms=200)
        return await after_a_step(idle)

    async def step():
        async with asyncio.timeout(30):
            return await anext(merged)

    with asyncio.Runner() as runner:
        if meanwhile == "a write":
            merged = runner.run(after_a_step(idle))
            asyncio.run(idle.enqueue("x", delay_ms=20))
        elif meanwhile == "a look":
            merged = runner.run(delay_and_step())
            asyncio.run(idle.statistics())
        else:
            merged = runner.run(delay_and_step())
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(asyncio.run, idle.statistics()).result()
        assert runner.run(step()) == (idle, "x")


def test_a_source_has_one_turn_after_any_number_of_loops():
    queue, errors = aioflow.FIFOQueue(), []
    merged = aioflow.merge(queue)

    async def time_out():
        with pytest.raises(TimeoutError) as caught:
            async with asyncio.timeout(0):
                await anext(merged)
        errors.append(caught)  # whose frames keep that loop's reads alive

    for _ in range(3):
        asyncio.run(time_out())
    assert merged.sources == [queue]


async def test_two_tasks_share_one_merge():
    a, b = aioflow.FIFOQueue(), aioflow.FIFOQueue()
    merged = aioflow.merge(a, b)
    steps = [await start(anext(merged, "end")) for _ in range(4)]
    await b.enqueue(1)
    await turns(3)
    await a.enqueue(2)
    await turns(3)
    await a.close()
    await b.close()
    assert await asyncio.gather(*steps) == [(b, 1), (a, 2), "end", "end"]


async def test_two_merges_share_a_queue():
    shared = aioflow.FIFOQueue()
    merges = [await after_a_step(shared), await after_a_step(shared)]
    for number in (0, 2, 4):
        steps = [await start(anext(each)) for each in merges]
        assert await waiting_readers(shared) == 2
        await shared.enqueue_many([number, number + 1])
        assert await asyncio.gather(*steps) == [(shared, number), (shared, number + 1)]


async def test_a_handle_that_is_closed_between_steps_is_not_read():
    topic = aioflow.Topic()
    closed, kept = topic.subscribe(name="shared"), topic.subscribe(name="shared")
    merged = await after_a_step(closed)
    await closed.close()
    step = await start(anext(merged))
    await topic.publish("x")
    assert await kept.dequeue() == "x"
    await cancel(step)


@pytest.mark.parametrize("others", [0, 1])
async def test_two_handles_of_one_subscription_wait_quietly(others):
    topic = aioflow.Topic()
    handles = [topic.subscribe(name="shared") for _ in range(2)]
    merged = aioflow.merge(*handles, *(aioflow.FIFOQueue() for _ in range(others)))
    for number in range(4):
        step = await start(anext(merged))
        await topic.publish(number)
        assert await step == (handles[number % 2], number)


@pytest.mark.real_time
async def test_a_timer_that_a_step_runs_may_wake_its_reads():
    dated, plain = aioflow.FIFOQueue(ttl_ms=20), aioflow.FIFOQueue()
    step = await start(anext(aioflow.merge(dated, plain)))
    await plain.enqueue("kept")
    await dated.enqueue("stale")
    await dated.close()
    time.sleep(0.03)
    assert await step == (plain, "kept")


@pytest.mark.real_time
async def test_a_step_waits_on_if_the_element_that_woke_it_expires():
    dated = aioflow.FIFOQueue(ttl_ms=200)
    step = await start(anext(await after_a_step(dated)))
    await dated.enqueue("stale")
    time.sleep(0.21)
    await turns(3)
    await dated.enqueue("fresh")
    assert await step == (dated, "fresh")


async def test_a_report_names_the_task_that_waits():
    idle = aioflow.FIFOQueue(name="idle")
    merged = await after_a_step(idle)
    assert "waits" not in describe_objects([idle._flow_storage])

    async def read():
        await anext(merged)

    step = await start(asyncio.create_task(read(), name="reader"))
    assert "dequeue() waits in task 'reader'" in describe_objects([idle._flow_storage])
    assert "dequeue() on FIFOQueue 'idle'" in describe_tasks([step])
    await cancel(step)


@pytest.mark.parametrize("plain_place", [0, 1])
async def test_a_tie_with_another_kind_of_source_goes_by_turn(plain_place):
    sources = [aioflow.FIFOQueue(thread_safe=place != plain_place) for place in range(2)]
    merged = aioflow.merge(*sources)
    step = await start(anext(merged))
    await sources[1].enqueue("second")
    await sources[0].enqueue("first")
    assert await step == (sources[0], "first")
    assert await anext(merged) == (sources[1], "second")


class BySelect:
    """What a merge must do, by the plainest means."""

    def __init__(self, *sources):
        self.sources = list(sources)

    async def __anext__(self):
        try:
            source, value = await aioflow.select(*self.sources)
        except aioflow.OutOfRangeError:
            raise StopAsyncIteration from None
        after = self.sources.index(source) + 1
        self.sources = self.sources[after:] + self.sources[:after]
        return source, value


async def story(make_merge, seed):
    rng, seen, step = random.Random(seed), [], None
    topic = aioflow.Topic()
    all_stand = rng.random() < 0.7
    queues = [aioflow.FIFOQueue(thread_safe=not all_stand), aioflow.FIFOQueue()]
    queues.append(aioflow.FIFOQueue(unique_by=int, ttl_ms=3_600_000))
    sources = [*queues, *(topic.subscribe(name=None if all_stand else "shared") for _ in range(2))]
    writes = [*(each.enqueue for each in queues), topic.publish, topic.publish]
    merged, others = make_merge(*sources), []
    for number in range(120):
        this_thread.driver.budget = BUDGET  # or the two would yield at different moments
        place, choice = rng.randrange(len(sources)), rng.random()
        if choice < 0.3 and not await sources[place].is_closed():
            await writes[place](number)
        elif choice < 0.6 and step is None:
            step = asyncio.ensure_future(anext(merged, None))
        elif choice < 0.65 and step is not None:
            step.cancel()
        elif choice < 0.66 and place < len(queues):
            await queues[place].close()
        elif choice < 0.7:
            others.append(asyncio.ensure_future(anext(aiter(sources[place]), None)))
        else:
            await turns(4)
            if step is not None and step.done():
                found = None if step.cancelled() else step.result()
                seen.append(found and (sources.index(found[0]), found[1]))
                step = None
            seen.append([await each.statistics() for each in sources])
    for task in filter(None, [step, *others]):
        task.cancel()
    await turns(4)
    return seen, [task.cancelled() or task.result() for task in others]


@pytest.mark.parametrize("seed", range(10))
async def test_it_gives_what_a_loop_on_select_gives(seed):
    for each in range(10 * seed, 10 * seed + 10):
        assert await story(aioflow.merge, each) == await story(BySelect, each)

"""Subscribing and unsubscribing take the same work however many subscriptions there are."""

import asyncio
import gc
import sys

import pytest
from helpers import cancel, start

from aioflow import BrokenError, Topic

pytestmark = pytest.mark.virtual_time


def lines_run(step):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    gc.collect()  # or the finalisers of other tests' objects would be counted
    other = sys.gettrace()
    sys.settrace(trace)
    try:
        step()
    finally:
        sys.settrace(other)
    return count


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("state", ["open", "closed", "full", "closed and full"])
@pytest.mark.mostly_slow(quick_one_in=3)
async def test_the_work_is_linear(state, thread_safe):
    async def work(count):
        topic, subscriptions, publishers = Topic(thread_safe=thread_safe), [], []
        if "full" in state:
            topic.subscribe(1)
            await topic.publish(1)
            publishers.append(await start(topic.publish(2)))
        if "closed" in state:
            await topic.close()
        joining = lines_run(lambda: subscriptions.extend(topic.subscribe() for _ in range(count)))
        assert {each.closed for each in subscriptions} == {state == "closed"}
        leaving = lines_run(lambda: [each.close_nowait() for each in subscriptions])
        await cancel(*publishers)
        return joining, leaving

    for few, many in zip(await work(100), await work(400), strict=True):
        assert many < 4.2 * few


async def test_a_later_error_reaches_those_who_subscribed_after_the_close():
    topic = Topic()
    await topic.close()
    subscription = topic.subscribe()
    await topic.close(error=KeyError())
    with pytest.raises(BrokenError):
        await subscription.dequeue()


async def test_another_thread_cannot_subscribe_while_a_reader_waits():
    topic = Topic()
    reader = await start(topic.subscribe().dequeue())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="another thread"):
            await asyncio.to_thread(topic.subscribe)
    await cancel(reader)

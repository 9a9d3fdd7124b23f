"""`retry_on`, `retry_after_ms` and `serial_by`."""

import asyncio
import collections
import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import eventually, everything, now
from plans import Fault

from aioflow import FIFOQueue, InvalidArgumentError, Pipeline

pytestmark = pytest.mark.virtual_time


class Server:
    """Its calls take 10 ms. An item's tries fail with the errors that are listed for it."""

    def __init__(self, errors=()):
        self.errors = {item: list(each) for item, each in dict(errors).items()}
        self.starts = []

    async def call(self, item):
        self.starts.append((item, round(now() * 1000)))
        await asyncio.sleep(0.01)
        if self.errors.get(item):
            raise self.errors[item].pop(0)
        return item

    def times(self, item):
        return [time for each, time in self.starts if each == item]


def asked_for(error):
    return error.args[0] if error.args else None


@pytest.mark.parametrize(
    "retry_on", [OSError, (Fault, OSError), lambda error: isinstance(error, OSError)]
)
async def test_other_errors_go_to_on_error_at_once(retry_on):
    server, failed = (
        Server({0: [ConnectionError()], 1: [KeyError()], 2: [OSError(), KeyError()]}),
        [],
    )
    options = {"retries": 5, "retry_on": retry_on, "on_error": lambda item, _: failed.append(item)}
    async with Pipeline(range(3)).map(server.call, **options).open() as run:
        assert [item async for item in run] == [0]
    assert [item for item, _ in server.starts] == [0, 0, 1, 2, 2]
    assert (failed, run.report().steps[0].retried) == ([1, 2], 2)


@pytest.mark.parametrize(("retry_on", "tries"), [(TimeoutError, 2), (Fault, 1), ((), 1)])
async def test_a_timeout_is_retried_only_if_retry_on_accepts_it(retry_on, tries):
    server = Server()
    with pytest.raises(TimeoutError):
        await Pipeline([0]).map(server.call, timeout_ms=5, retries=1, retry_on=retry_on).run()
    assert len(server.starts) == tries


@pytest.mark.parametrize("pause", [250, 250.0, np.int64(250)])
async def test_a_fixed_pause_holds_only_its_own_item(pause):
    server = Server({0: [Fault(), Fault()]})
    await Pipeline(range(4)).map(server.call, workers=2, retries=2, retry_after_ms=pause).run()
    assert server.starts == [(0, 0), (1, 0), (2, 10), (3, 20), (0, 260), (0, 520)]


async def test_no_try_starts_before_the_servers_time():
    server = Server({0: [Fault(1000)], 1: [Fault(500)]})
    pipeline = Pipeline(range(5)).map(server.call, workers=3, retries=1, retry_after_ms=asked_for)
    assert await everything(pipeline) == list(range(5))
    assert sorted(time for _, time in server.starts) == [0, 0, 0, 1010, 1010, 1010, 1020]


async def test_a_later_word_extends_the_wait():
    server = Server({0: [Fault(500)], 1: [Fault(1000)]})
    await Pipeline(range(2)).map(server.call, workers=2, retries=1, retry_after_ms=asked_for).run()
    assert server.times(0) == [0, 1010]


async def test_the_servers_word_holds_after_an_items_last_try_but_does_not_delay_the_end():
    server = Server({0: [Fault(1000)], 1: [Fault(9000)]})
    await Pipeline(range(2)).map(server.call, retry_after_ms=asked_for, on_error="skip").run()
    assert server.starts == [(0, 0), (1, 1010)]
    assert now() == pytest.approx(1.02)


async def test_none_means_the_default_back_off_and_a_past_time_no_pause():
    server = Server({0: [Fault()], 1: [Fault(-5000)]})
    await Pipeline(range(3)).map(server.call, workers=2, retries=1, retry_after_ms=asked_for).run()
    assert 60 <= server.times(0)[1] <= 110
    assert (server.times(1), server.times(2)) == ([0, 10], [20])


async def test_the_end_of_a_wait_is_no_burst_over_the_rate():
    server = Server({0: [Fault(1000)]})
    options = {"workers": 5, "retries": 1, "retry_after_ms": asked_for, "rate_per_s": 20}
    await Pipeline(range(6)).map(server.call, **options).run()
    assert [time for _, time in server.starts] == [0, *range(1010, 1310, 50)]


async def test_an_error_after_a_flat_maps_first_result_holds_the_step_but_is_not_retried():
    async def pages(item):
        yield item, now()
        raise Fault(1000)

    options = {"retries": 3, "retry_after_ms": asked_for, "on_error": "skip"}
    assert await everything(Pipeline("ab").flat_map(pages, **options)) == [("a", 0), ("b", 1)]


@pytest.mark.real_time
@pytest.mark.parametrize("executor", [None, "process"])
async def test_the_servers_word_holds_in_threads_and_processes(journal, executor):
    def call(item):
        journal.note("starts", time.monotonic())
        if item == 0 and not journal.read("refused"):
            journal.wait_for("starts", 2)
            journal.note("refused", time.monotonic())
            raise Fault(300)
        journal.wait_for("heard")

    def hear(error):
        journal.note("heard", None)
        return asked_for(error)

    await (
        Pipeline(range(9))
        .map(call, workers=2, retries=1, retry_after_ms=hear, executor=executor)
        .run()
    )
    [refused], starts = journal.read("refused"), journal.read("starts")
    assert len(starts) == 10
    assert min(starts[2:]) >= refused + 0.299


def raises(_):
    raise KeyError("header")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"retry_on": raises}, KeyError, "header"),
        ({"retry_after_ms": raises}, KeyError, "header"),
        ({"retry_after_ms": lambda _: "120"}, InvalidArgumentError, "retry_after_ms gave"),
        ({"retry_after_ms": lambda _: math.inf}, InvalidArgumentError, "must be finite"),
        ({"retry_after_ms": lambda _: math.nan}, InvalidArgumentError, "must be a number"),
    ],
)
async def test_a_fault_in_the_policy_ends_the_run(options, error, text):
    queue = FIFOQueue()
    await queue.enqueue(0)
    pipeline = Pipeline(queue).map(
        Server({0: [Fault()]}).call, retries=1, on_error="skip", **options
    )
    with pytest.raises(error, match=text) as caught:
        await pipeline.run()
    assert isinstance(caught.value.__context__, Fault)
    assert queue.dequeue_nowait() == 0


# serial_by


def first(item):
    return item[0]


async def test_other_keys_go_past_and_waiting_holds_no_worker():
    server, items = Server(), ["a1", "a2", "a3", "b1", "c1"]
    assert await everything(Pipeline(items).map(server.call, workers=2, serial_by=first)) == items
    assert dict(server.starts) == {"a1": 0, "b1": 0, "a2": 10, "c1": 10, "a3": 20}


@pytest.mark.parametrize("retries", [0, 1])
async def test_only_the_key_waits_for_the_server(retries):
    server = Server({"a1": [Fault(1000)]})
    options = {"serial_by": first, "retries": retries, "retry_after_ms": asked_for}
    await Pipeline(["a1", "a2", "b1", "b2"]).map(server.call, on_error="skip", **options).run()
    later = [("a1", 1010), ("a2", 1020)] if retries else [("a2", 1010)]
    assert server.starts == [("a1", 0), ("b1", 10), ("b2", 20), *later]


async def test_keys_go_past_only_within_the_window():
    server = Server({"a1": [Fault()]})
    options = {"serial_by": first, "retries": 1, "retry_after_ms": 1000, "window": 3, "workers": 9}
    await Pipeline(["a1", "b1", "c1", "d1"]).map(server.call, **options).run()
    assert server.times("d1") == [1020]


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("limit", [{"serial_by": first}, {"max_workers": 3}], ids=["key", "tuned"])
async def test_the_oldest_item_can_start_though_later_ones_wait_for_it(workers, limit):
    server, in_work, most = Server({"a2": [Fault(), Fault()]}), set(), []

    async def many(item):
        in_work.add(item)
        most.append(len(in_work))
        try:
            await server.call(item)
            for number in range(50):
                yield item, number
        finally:
            in_work.remove(item)

    items = ["a1", "a2", "b1", "c1", "d1", "a3", "e1"]
    pipeline = Pipeline(items).flat_map(many, workers=workers, retries=2, retry_on=Fault, **limit)
    assert await everything(pipeline) == list(itertools.product(items, range(50)))
    assert max(most) <= limit.get("max_workers", workers)


@pytest.mark.real_time
@pytest.mark.parametrize("kind", ["map", "branch", "executor", "generator"])
@pytest.mark.parametrize("retries", [0, 1])
async def test_a_thread_that_was_given_up_still_holds_its_key(kind, retries):
    released, has_timed_out, events = threading.Event(), threading.Event(), []

    def call(item):
        events.append(item)
        if events == ["a1"]:
            released.wait(30)
            events.append("ended")

    def generator(item):
        timed_out = not events
        events.append(item)
        try:
            if timed_out:
                has_timed_out.wait(30)
            yield
        finally:
            if timed_out:
                released.wait(30)
                events.append("ended")

    async def others_have_gone_past():
        return "b1" in events

    options = {"serial_by": first, "timeout_ms": 300, "retry_after_ms": 0, "on_error": "skip"}
    with ThreadPoolExecutor(3) as pool:
        options |= {"retries": retries, "executor": pool if kind == "executor" else None}
        items = Pipeline(["a1", "a2", "b1"])
        steps = {
            "branch": items.branch({"x": call}, **options),
            "generator": items.flat_map(generator, ordered=False, **options),
        }
        task = asyncio.create_task(steps.get(kind, items.map(call, **options)).run())
        await eventually(others_have_gone_past)
        has_timed_out.set()
        await asyncio.sleep(0.05)  # in which a key that was wrongly freed would start
        released.set()
        await task
    assert events == ["a1", "b1", "ended", *["a1"] * retries, "a2"]


async def test_a_key_is_held_until_a_cancelled_call_has_cleaned_up():
    running, most = collections.Counter(), []

    async def slow_to_stop(item):
        running[first(item)] += 1
        most.append(running[first(item)])
        try:
            await asyncio.sleep(1)
        finally:
            await asyncio.sleep(1)
            running[first(item)] -= 1

    async def fails(item):
        raise Fault

    options = {"serial_by": first, "workers": 3, "retries": 1, "on_error": "skip"}
    await Pipeline(["a1", "a2"]).branch({"x": slow_to_stop, "y": fails}, **options).run()
    assert most == [1] * 4


async def test_an_item_without_a_key_fails_at_once():
    failed, server = [], Server()
    options = {"retries": 3, "on_error": lambda item, error: failed.append((item, type(error)))}
    pipeline = Pipeline(["a", "", [[]], "b"]).map(server.call, serial_by=first, **options)
    assert await everything(pipeline) == ["a", "b"]
    assert failed == [("", IndexError), ([[]], InvalidArgumentError)]
    assert len(server.starts) == 2


async def test_a_failure_starts_no_later_item_of_its_key():
    queue, server = FIFOQueue(), Server({"a1": [Fault()]})
    await queue.enqueue_many(["a1", "a2"])
    with pytest.raises(Fault):
        await Pipeline(queue).map(server.call, workers=2, serial_by=first).run()
    assert server.starts == [("a1", 0)]
    assert await queue.dequeue_many(2) == ["a1", "a2"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"retry_on": "OSError"}, "retry_on must be an exception class"),
        ({"retry_on": [OSError]}, "retry_on must be an exception class"),
        ({"retry_on": int}, "retry_on must be an exception class"),
        ({"retry_on": asyncio.sleep}, "retry_on must be a plain function"),
        ({"retry_after_ms": -1}, "retry_after_ms must be a number"),
        ({"retry_after_ms": math.inf}, "retry_after_ms must be finite"),
        ({"retry_after_ms": asyncio.sleep}, "retry_after_ms must be a plain function"),
        ({"serial_by": "user"}, "serial_by must be a plain function"),
        ({"serial_by": first, "on_error": "release"}, "serial_by cannot keep its order"),
        ({"max_workers": 4}, "max_workers needs retry_on"),
        ({"max_workers": 4, "workers": 5, "retry_on": Fault}, "max_workers must be at least"),
        ({"max_workers": 2.5, "retry_on": Fault}, "max_workers must be an integer"),
    ],
)
def test_bad_settings_are_refused_when_the_step_is_added(options, complaint):
    with pytest.raises(InvalidArgumentError, match=f"step 'len': {complaint}"):
        Pipeline(FIFOQueue(max_attempts=2)).map(len, **options)

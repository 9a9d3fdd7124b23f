"""A user's wrapper that forwards attributes is treated as the queue in it. A mock is not."""

import asyncio
from unittest import mock

import pytest
from helpers import cancel, drain, until

import aioflow
from aioflow import BrokenError, FIFOQueue, InvalidArgumentError, Pipeline, pipe

pytestmark = pytest.mark.real_loops


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class AsyncWrapper(Wrapper):
    def __aiter__(self):
        return aiter(self.inner)


class PlainWrapper(Wrapper):
    _runner = "a name that users may have"

    def __iter__(self):
        return iter(self.inner)


async def stall(item):
    await asyncio.Event().wait()


async def fail_on_one(number):
    if number == 1:
        raise KeyError(number)
    return number


async def test_a_failed_run_gives_back_what_it_holds(both):
    (q, _), sink = await both("fifo_queue", "q"), FIFOQueue()
    await q.enqueue_many(range(5))
    with pytest.raises(KeyError):
        await Pipeline(AsyncWrapper(q)).map(fail_on_one).run(sink)
    assert await drain(sink) + await drain(q) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("start", "held"), [(lambda q: Pipeline(q).map(stall).run(), 5), (lambda q: pipe(q, stall), 2)]
)
async def test_so_does_a_cancelled_one(both, start, held):
    q, _ = await both("fifo_queue", "q")
    await q.enqueue_many(range(5))
    run = asyncio.create_task(start(AsyncWrapper(q)))
    await until(q, leased=held)
    await cancel(run)
    await until(q, leased=0, size=5)


async def test_failed_items_can_be_released(both):
    (q, _), sink = await both("fifo_queue", "q", max_attempts=2), FIFOQueue()
    await q.enqueue_many(range(3))
    await q.close()
    await Pipeline(AsyncWrapper(q)).map(fail_on_one, on_error="release").run(sink)
    assert await drain(sink) == [0, 2]
    assert [letter.value async for letter in q.dead_letters] == [1]


async def test_a_run_notices_that_its_sink_is_broken(both):
    (sink, other), source = await both("fifo_queue", "sink"), FIFOQueue()
    run = asyncio.create_task(Pipeline(source).run(Wrapper(sink)))
    await until(source, waiting_readers=1)
    await other.close(error=KeyError("gone"))
    with pytest.raises(BrokenError, match="gone"):
        await run


async def test_a_wrapper_s_own_enqueue_gets_each_value(both):
    class Negating(Wrapper):
        async def enqueue(self, value):
            await self.inner.enqueue(-value)

    sink, _ = await both("fifo_queue", "sink")
    await Pipeline([1, 2]).run(Negating(sink))
    assert await drain(sink) == [-1, -2]


async def test_a_sink_may_send_its_values_elsewhere(both):
    (first, _), (second, _) = await both("fifo_queue", "a"), await both("fifo_queue", "b")
    sink = Wrapper(first)

    async def values():
        yield 1
        await until(first, size=1)
        sink.inner = second
        yield 2

    await Pipeline(values()).run(sink)
    with mock.patch.object(first, "enqueue", second.enqueue):
        await Pipeline([3]).run(first)
    assert [await drain(q) for q in (first, second)] == [[1], [2, 3]]


async def test_a_wrapper_that_forwards_no_special_method_is_simply_iterated():
    class Negating(Wrapper):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return super().__getattr__(name)

        async def __aiter__(self):
            async for value in self.inner:
                yield -value

    q, sink = FIFOQueue(), FIFOQueue()
    await q.enqueue_many([1, 2])
    await q.close()
    await Pipeline(Negating(q)).run(sink)
    assert await drain(sink) == [-1, -2]


async def test_pipe_closes_its_sink():
    sink = FIFOQueue()
    await pipe([0], fail_on_one, Wrapper(sink))
    assert await sink.is_closed()


def test_a_plain_loop_borrows_from_a_blocking_queue(url, aioflow_container):
    with aioflow.connect(url, container=aioflow_container) as backend:
        q = backend.fifo_queue("q")
        q.enqueue_many(range(5))
        q.close()
        for number in Pipeline(PlainWrapper(q)).map(abs):
            if number == 1:
                break
        assert list(q) == [1, 2, 3, 4]
        backend.reset()


async def test_a_blocking_queue_is_no_sink():
    with pytest.raises(InvalidArgumentError, match="sink must be the async queue"):
        await Pipeline([1]).run(Wrapper(FIFOQueue(thread_safe=True).blocking))


def test_a_plain_loop_refuses_a_queue_that_is_not_thread_safe():
    with pytest.raises(InvalidArgumentError, match="from another thread"):
        next(iter(Pipeline(AsyncWrapper(FIFOQueue()))))


@pytest.mark.parametrize("spec", [None, FIFOQueue])
async def test_a_mock_may_be_a_sink(spec):
    sink = mock.AsyncMock(spec=spec)
    await Pipeline([1, 2]).run(sink)
    assert sink.enqueue.await_args_list == [mock.call(1), mock.call(2)]


@pytest.mark.parametrize("look_up", [dict.get, dict.__getitem__])
def test_a_dict_whose_keys_are_attributes_is_simply_iterated(look_up):
    class Record(dict):
        __getattr__ = look_up

    assert list(Pipeline([0]).flat_map(lambda _: Record(a=1))) == ["a"]

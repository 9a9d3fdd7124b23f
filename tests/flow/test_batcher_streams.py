"""`stream`, and the `@batch` decorator."""

import asyncio
import dataclasses
import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import now, start

import aioflow
from aioflow import DONE, Batcher
from aioflow.testing import assert_no_leaks, explore_cancellation, run, wait_until_idle

pytestmark = pytest.mark.virtual_time


class Counting:
    """Counts up to each row's value, and records when it is closed."""

    def __init__(self):
        self.closed, self.threads = [], set()

    def plain(self, limits):
        try:
            for step in itertools.count():
                self.threads.add(threading.get_ident())
                yield [step if step < limit else DONE for limit in limits]
        finally:
            self.threads.add(threading.get_ident())
            self.closed.append(step)

    async def slow(self, limits):
        steps = self.plain(limits)
        try:
            for step in steps:
                yield await asyncio.sleep(1, step)
        finally:
            steps.close()


async def read(batcher, value, **options):
    got = []
    try:
        async with batcher.stream(value, **options) as chunks:
            async for chunk in chunks:
                got.append(chunk)
    except Exception as error:
        got.append(type(error))
    return got


@pytest.mark.parametrize("kind", ["plain", "slow"])
async def test_done_ends_a_stream_at_once_and_the_last_closes_the_generator(kind):
    model = Counting()
    with assert_no_leaks():
        async with Batcher(getattr(model, kind), max_batch_size=4) as batcher:
            short, long = (asyncio.create_task(read(batcher, limit)) for limit in (1, 4))
            assert (await short, now()) == ([0], 2 * (kind == "slow"))
            assert await long == [0, 1, 2, 3]
    assert (model.closed, len(model.threads), batcher.statistics_nowait().total_out) == ([4], 1, 2)


async def test_a_slow_reader_holds_nobody_up():
    async def eager(limits):
        for step in Counting().plain(limits):
            yield step

    async with Batcher(eager, max_batch_size=2) as batcher:
        quick = asyncio.create_task(read(batcher, 3000))
        async with batcher.stream(3000) as chunks:
            assert await quick == list(range(3000))
            assert [await anext(chunks) for _ in range(1024)] == list(range(1024))
            with pytest.raises(aioflow.OverloadedError):
                await anext(chunks)


@pytest.mark.parametrize(
    ("second", "endings"),
    [
        (lambda: [1], [aioflow.InvalidArgumentError] * 2),
        (lambda: 1 / 0, [ZeroDivisionError] * 2),
        (lambda: [KeyError(), 1], [KeyError, 1]),
    ],
)
async def test_errors_come_after_the_chunks_already_made(second, endings):
    def fn(batch):
        yield [0, 0]
        yield second()

    async with Batcher(fn, max_batch_size=2) as batcher:
        assert await asyncio.gather(read(batcher, 0), read(batcher, 0)) == [[0, e] for e in endings]


async def test_timeouts_aborts_and_the_wrong_call():
    model = Counting()
    with pytest.raises(KeyError):
        async with Batcher(model.slow, max_batch_size=1) as batcher:
            assert await read(batcher, 2, timeout_ms=1500) == [0, 1]
            assert await read(batcher, 2, timeout_ms=500) == [aioflow.DeadlineExceededError]
            await wait_until_idle()
            assert model.closed == [2, 0]  # in the middle of its step
            with pytest.raises(aioflow.InvalidArgumentError, match="use stream"):
                await batcher.submit(1)
            running, queued = [await start(read(batcher, 9)) for _ in range(2)]
            await asyncio.sleep(1.5)
            raise KeyError
    assert (await running, await queued) == ([0, aioflow.BrokenError], [aioflow.BrokenError])
    with pytest.raises(aioflow.InvalidArgumentError, match="use submit"):
        Batcher(list, max_batch_size=1).stream(1)


def test_a_reader_cancelled_anywhere_harms_nobody():
    async def scenario(interrupt):
        model = Counting()
        async with Batcher(model.slow, max_batch_size=2, linger_ms=1) as batcher:
            other = asyncio.create_task(read(batcher, 2))
            await interrupt(read(batcher, 4))
            assert await other == [0, 1]
        assert len(model.closed) == 1 and len(asyncio.all_tasks()) == 1

    assert explore_cancellation(scenario) > 8


def test_streams_for_threads():
    with Batcher(Counting().plain, max_batch_size=2) as batcher, batcher.stream(3) as chunks:
        assert list(chunks) == [0, 1, 2]


def test_decorated_function_under_one_loop_after_another_and_in_threads():
    @aioflow.batch(max_batch_size=4, linger_ms=1e6)
    async def sizes(rows):
        """Its own words."""
        return [len(rows)] * len(rows)

    async def main(threads):
        got = await asyncio.gather(
            *map(sizes, range(4 - threads)),
            *(asyncio.to_thread(sizes.blocking, 0) for _ in range(threads)),
        )
        with pytest.raises(RuntimeError, match="await"):
            sizes.blocking(0)
        await wait_until_idle()
        return got, len(asyncio.all_tasks())

    assert run(main(0)) == asyncio.run(main(2)) == ([4] * 4, 1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sizes.blocking, range(4))) == [4] * 4
    assert asyncio.run(main(0)) == ([4] * 4, 1)
    stats = sizes.statistics_nowait()
    assert (stats.batches, stats.mean_batch_size, sizes.__doc__) == (4, 4, "Its own words.")


async def test_decorated_methods_have_a_batcher_for_each_instance_and_do_not_keep_it():
    @dataclasses.dataclass
    class Model:
        factor: int

        @aioflow.batch(max_batch_size=8)
        def scale(self, rows):
            return [(self.factor * row, len(rows)) for row in rows]

        @aioflow.batch(max_batch_size=8)
        async def spell(self, words):
            for letters in zip(*words, strict=True):
                yield list(letters)

    first, equal = Model(2), Model(2)
    calls = first.scale(1), first.scale(2), equal.scale(3), Model(3).scale(1)
    assert await asyncio.gather(*calls) == [(2, 2), (4, 2), (6, 1), (3, 1)]
    assert await read(first.spell, "ab") == ["a", "b"]
    assert first.scale.statistics_nowait().total_out == 2
    first, calls = weakref.ref(first), None
    await wait_until_idle()
    gc.collect()
    assert first() is None

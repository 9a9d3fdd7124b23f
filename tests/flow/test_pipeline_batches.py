"""`batch` by weight and key, `unbatch`, and a generator as `shuffle`'s seed."""

import asyncio
import collections

import numpy as np
import pandas as pd
import pytest
from helpers import drain, everything, now
from plans import Fault

from aioflow import FIFOQueue, InvalidArgumentError, Pipeline, ResourceExhaustedError

pytestmark = pytest.mark.virtual_time


def first(item):
    return item[0]


async def test_a_batch_ends_at_its_size_or_before_it_would_be_too_heavy():
    batches = Pipeline([1, 1, 1, 1, 5, 5, 6, 10, 0, 2]).batch(3, weight=float, max_batch_weight=10)
    assert await everything(batches) == [[1, 1, 1], [1, 5], [5], [6], [10], [0, 2]]


async def test_only_equal_keys_share_a_batch_and_the_oldest_key_ends_first():
    batches = Pipeline(["c1", "a1", "b1", "a2", "a3", "b2"]).batch(2, key=first)
    assert await everything(batches) == [["a1", "a2"], ["b1", "b2"], ["c1"], ["a3"]]


async def test_weight_and_key_see_the_checked_value():
    rows = Pipeline([[1], [1, 2, 3], [4, 5], [6]])
    options = {"weight": lambda row: row.size, "max_batch_weight": 4, "key": lambda row: row.dtype}
    batches = await everything(rows.batch(9, dtypes="int8", shapes=(None,), **options))
    assert [each.tolist() for each in batches] == [[[1, 0, 0], [1, 2, 3]], [[4, 5], [6, 0]]]


@pytest.mark.parametrize(
    "limits", [{"n": 4}, {"n": 10**6, "weight": lambda _: 5, "max_batch_weight": 20}], ids=len
)
async def test_at_most_16_batches_worth_are_kept(limits):
    queue = FIFOQueue()
    await queue.enqueue_many(list(range(63)))
    async with Pipeline(queue).batch(key=int, **limits).open() as run:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(run), 60)
        await queue.enqueue_many([63, 64])
        assert [await anext(run), await anext(run)] == [[0], [1]]


async def test_each_key_lingers_by_itself_even_while_others_keep_coming():
    async def items():
        yield "rare"
        await asyncio.sleep(0.5)
        yield "later"
        while True:
            yield "common"

    seen = {}
    async with Pipeline(items()).batch(3, key=str, linger_ms=1000).open() as run:
        async for batch in run:
            seen.setdefault(batch[0], now())
            await asyncio.sleep(0.01)
            if "later" in seen:
                break
    assert 1 <= seen["rare"] < 1.1
    assert 1.5 <= seen["later"] < 1.6


BAD_ITEMS = [
    ({"weight": abs, "max_batch_weight": 5}, 9, ResourceExhaustedError),
    ({"weight": abs, "max_batch_weight": 5}, None, TypeError),
    ({"weight": int, "max_batch_weight": 5}, -1, InvalidArgumentError),
    ({"key": lambda item: item and type(item)()}, [1], InvalidArgumentError),
    ({"dtypes": "int8", "shapes": ()}, 999, InvalidArgumentError),
]


@pytest.mark.parametrize(("options", "bad", "error"), BAD_ITEMS)
async def test_on_error_is_as_for_map(options, bad, error):
    def batches(source, on_error):
        return Pipeline(source).batch(9, on_error=on_error, **options).map(list, executor="inline")

    async def handle(item, failure):
        handled.append((await asyncio.sleep(1, item), type(failure)))

    items, handled = [1, bad, 2], []
    for on_error in ("skip", error, handle):
        async with batches(items, on_error).open() as run:
            assert [batch async for batch in run] == [[1, 2]]
        assert (run.report().steps[0].done, run.report().steps[0].failed) == (2, 1)
    assert handled == [(bad, error)]
    queue = FIFOQueue(max_attempts=2)
    await queue.enqueue_many(items)
    with pytest.raises(error) as caught:
        await batches(queue, Fault).run()
    assert "In pipeline step 'batch'" in caught.value.__notes__[0]
    assert await everything(batches(queue, "release").unbatch(), until_empty=True) == [1, 2]
    assert [(letter.value, letter.attempts) for letter in await drain(queue.dead_letters)] == [
        (bad, 2)
    ]


async def test_an_element_that_has_failed_before_is_batched_alone():
    queue = FIFOQueue(max_attempts=2)
    await queue.enqueue_many(["a1", "a2", "a3"])
    with pytest.raises(Fault):
        async with queue.lease():
            raise Fault
    batches = Pipeline(queue).batch(9, key=first)
    assert await everything(batches, until_empty=True) == [["a1"], ["a2", "a3"]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"weight": len}, "weight and max_batch_weight need each other"),
        ({"max_batch_weight": 3}, "weight and max_batch_weight need each other"),
        ({"weight": len, "max_batch_weight": 0}, "max_batch_weight must be more than 0"),
        ({"key": "name"}, "key must be a plain function"),
        ({"key": len, "drop_remainder": True}, "key makes short batches"),
        ({"weight": len, "max_batch_weight": 3, "drop_remainder": True}, "weight makes short"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"on_error": "release"}, 'on_error="release" needs a source with max_attempts'),
    ],
)
def test_bad_settings_are_refused(options, complaint):
    with pytest.raises(InvalidArgumentError, match=f"step 'batch': {complaint}"):
        Pipeline([]).batch(2, **options)


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("batch", "rows"),
    [
        (["a", "b"], ["a", "b"]),
        ([], []),
        (np.array([1, 2]), [1, 2]),
        (([1, 2], np.array([3, 4])), [(1, 3), (2, 4)]),
        (Pair([1], ["a"]), [Pair(1, "a")]),
        ({"x": [1, 2], "y": {"z": [3, 4]}}, [{"x": 1, "y": {"z": 3}}, {"x": 2, "y": {"z": 4}}]),
        (pd.DataFrame({"x": [1, 2], "y": ["a", "b"]}), [{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]),
    ],
)
async def test_unbatch_gives_the_rows(batch, rows):
    assert await everything(Pipeline([batch, batch]).unbatch()) == rows * 2


async def test_a_row_does_not_keep_its_batch_alive():
    rows = await everything(Pipeline([np.ones((2, 3))]).unbatch())
    assert [(row.shape, row.base) for row in rows] == [((3,), None)] * 2


@pytest.mark.parametrize("bad", ["text", 3, None, {"x": [1, 2], "y": [3]}, (1, 2)], ids=repr)
async def test_what_has_no_rows_ends_the_run_and_stays_in_its_queue(bad):
    queue = FIFOQueue()
    await queue.enqueue(bad)
    with pytest.raises(InvalidArgumentError, match=r"step 'unbatch': .* it must return a list"):
        await Pipeline(queue).unbatch().run()
    assert queue.dequeue_nowait() == bad


@pytest.mark.parametrize("taken", range(1, 7))
async def test_a_batchs_elements_go_back_unless_all_its_rows_were_taken(taken):
    queue = FIFOQueue()
    await queue.enqueue_many(list(range(6)))
    async with Pipeline(queue).batch(3).unbatch().open() as run:
        assert [await anext(run) for _ in range(taken)] == list(range(taken))
    assert await drain(queue) == list(range(taken // 3 * 3, 6))


@pytest.mark.parametrize("undo", [Pipeline.unbatch, lambda batches: batches.flat_map(list)])
async def test_a_row_carries_one_loan_however_large_its_batch(undo):
    queue = FIFOQueue()
    await queue.enqueue_many(list(range(100)))
    opening = undo(undo(Pipeline(queue).batch(50)).batch(50)).open()
    async with opening:
        assert len((await opening.consumer.next()).loans) == 1


def test_a_generator_as_seed_differs_between_epochs_and_repeats_with_the_program():
    def epochs(stops_early):
        pipeline = Pipeline(range(50)).shuffle(20, seed=np.random.default_rng(7))
        first_epoch = [next(iter(pipeline))] if stops_early else list(pipeline)
        return [first_epoch, list(pipeline), list(pipeline)]

    whole = epochs(stops_early=False)
    assert len({tuple(epoch) for epoch in whole}) == 3
    assert all(sorted(epoch) == list(range(50)) for epoch in whole)
    assert epochs(stops_early=False) == whole
    assert epochs(stops_early=True)[1:] == whole[1:]


def test_another_kind_of_seed_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"step 'shuffle': seed, .*Generator"):
        Pipeline([]).shuffle(2, seed=np.random.RandomState(0))

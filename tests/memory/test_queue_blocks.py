"""Typed batches move as blocks, and must give what single elements give."""

import random

import numpy as np
import pytest

import aioflow

RECORD = np.dtype([("id", ">i2"), ("when", "M8[s]")])
COLUMNS = {
    "scalars": np.arange(40) % 7,
    "with infinity": np.where(np.arange(40) % 3, np.arange(40.0), -np.inf),
    "flags": np.arange(40) % 3 == 0,
    "times": (np.arange(40) % 9).astype("M8[ms]"),
    "short text": np.array(["", "b", "aé"] * 14)[:40],
    "trailing zeros": np.arange(40, dtype="uint8").repeat(3).reshape(40, 3) * np.uint8([1, 0, 0]),
    "strided": np.arange(480, dtype="float32").reshape(40, 3, 4).transpose(0, 2, 1)[::-1],
    "records": np.array([(n, n) for n in range(40)], RECORD),
    "large": np.arange(40 * 600.0).reshape(40, 600),
    "empty rows": np.zeros((40, 0)),
}
KINDS = {
    "priority": aioflow.PriorityQueue,
    "padding": aioflow.PaddingFIFOQueue,
    "shuffle": lambda *layout: aioflow.RandomShuffleQueue(*layout, seed=3),
}


def shuffled(rows, seed):
    """The order that a seed has given since the first release."""
    rows, draw = list(rows), random.Random(seed).randrange
    while rows:
        place = draw(len(rows))
        rows[place], rows[-1] = rows[-1], rows[place]
        yield rows.pop()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("singly", [False, True])
async def test_rows_come_out_whole_and_in_their_order(kind, name, singly):
    column = COLUMNS[name]
    ranks = column if column.ndim == 1 and name != "records" else np.arange(40) % 5
    order = {
        "priority": np.argsort(ranks, kind="stable"),
        "padding": np.arange(40),
        "shuffle": list(shuffled(range(40), 3)),
    }[kind]
    q = KINDS[kind](None, [ranks.dtype, column.dtype, str], [(), column.shape[1:], ()])
    batch = ranks.copy(), column.copy(order="K"), np.array([str(n) for n in range(40)], object)
    if singly:
        for element in zip(*batch, strict=True):
            await q.enqueue(element)
    else:
        await q.enqueue_many(batch)
    batch[0][:], batch[1][:] = ranks[0], column[0]
    first, rest = await q.dequeue(), await q.dequeue_many(39)
    assert [first[2], *rest[2]] == [str(n) for n in order]
    assert np.array_equal(first[1], column[order[0]])
    assert np.array_equal(rest[1], column[order[1:]]) and rest[1].dtype == column.dtype
    assert rest[1].flags.writeable and rest[1].flags.aligned


@pytest.mark.parametrize("size", [1, 7, 64, 1030])
async def test_a_seed_keeps_its_order_whatever_the_size_of_the_reads(size):
    q = aioflow.RandomShuffleQueue(None, "int64", (), seed=11)
    await q.enqueue_many(np.arange(1030))
    await q.close()
    got = np.concatenate([batch async for batch in q.batches(size)])
    assert got.tolist() == list(shuffled(range(1030), 11))


async def test_a_batch_of_priorities_with_a_nan_is_refused_whole():
    q = aioflow.PriorityQueue(None, "float32", ())
    with pytest.raises(aioflow.InvalidArgumentError, match="cannot be ranked"):
        await q.enqueue_many([1, np.nan])
    assert await q.size() == 0


@pytest.mark.parametrize("seed", range(20))
async def test_a_chunk_that_was_handed_to_a_reader_is_never_used_again(seed):
    rng, q = random.Random(seed), aioflow.FIFOQueue(None, "int64", (64,))
    written, batches = 0, []
    for _ in range(200):
        size = await q.size()
        count = rng.choice([10, 10, 10, 10, 10, 1, 25])
        if size >= count and rng.random() < 0.6:
            batches.append(await q.dequeue_many(count))
        else:
            count = rng.randrange(1, 30)
            await q.enqueue_many(np.arange(written, written + count).repeat(64).reshape(-1, 64))
            written += count
    read = np.concatenate(batches)
    assert (read == np.arange(len(read))[:, None]).all()
    assert all(batch.flags.owndata for batch in batches)

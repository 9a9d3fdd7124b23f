"""The rule itself: what is accepted comes back equal, but for a float's rounding."""

import collections
import math
import random
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

from aioflow import Barrier, Batcher, FIFOQueue, InvalidArgumentError

pytestmark = pytest.mark.virtual_time

INTEGERS = ["?", "i1", "u1", ">i2", "i4", "i8", "u8"]
FLOATS = ["f2", "f4", "f8", "c8", "c16"]
NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "ns": 1}
TIMES = [f"{kind}8[{unit}]" for kind in "Mm" for unit in NANOSECONDS]
PLAIN = [*INTEGERS, *FLOATS, *TIMES, "U2", "S2"]
EDGES = [0, 1, -1, 2, 127, 255, 300, 70_000, 376_200, 2**31, 2**53 + 1, 2**63 - 1, 2**64 - 1]
PYTHON = [*EDGES, 10**40, 0.5, 1e39, math.nan, math.inf, 1j, True, "a", "abc", b"a", None]


def scalar(rng, dtype):
    kind = np.dtype(dtype).kind
    if kind in "US":
        return np.array(rng.choice(["", "a", "ab"]), dtype)[()]
    if kind in "fc":
        return np.dtype(dtype).type(rng.choice([0, 0.1, 3, -65_000, math.nan, math.inf]))
    if kind in "mM" and rng.random() < 0.1:
        return np.array("NaT", dtype)[()]
    return np.array(rng.choice([*EDGES[:-1]])).astype(dtype)[()]


def record(rng, dtypes):
    return np.array(tuple(scalar(rng, dtype) for dtype in dtypes), ",".join(dtypes))[()]


def meaning(value):
    """Return what a leaf stands for, in exact arithmetic and without numpy's conversions."""
    if isinstance(value, np.void):
        return "record", [meaning(field) for field in (value[n] for n in value.dtype.names)]
    if isinstance(value, np.datetime64 | np.timedelta64):
        unit = NANOSECONDS[np.datetime_data(value.dtype)[0]]
        return value.dtype.kind, None if np.isnat(value) else int(value.view("i8")) * unit
    value = value.item() if isinstance(value, np.generic) else value
    return "number" if isinstance(value, int | float | complex) else "other", value


def same(given, got, dtype):
    (kind, before), (other_kind, after) = given, got
    if kind != other_kind:
        return False
    if kind == "record":
        return all(map(same, before, after, (dtype[name] for name in dtype.names)))
    if kind != "number" or dtype.kind not in "fc" or before == after:
        return before == after
    if before != before:
        return after != after
    rounding = Fraction(float(np.finfo(dtype).eps)) * abs(Fraction(before.real))
    return (
        math.isfinite(after.real) and abs(Fraction(after.real) - Fraction(before.real)) <= rounding
    )


def relatives(rng, dtype):
    """Mostly dtypes that stand a chance of being accepted."""
    family = next(each for each in (INTEGERS, TIMES[:4], TIMES[4:], PLAIN) if dtype in each)
    family = INTEGERS + FLOATS if dtype in FLOATS else family
    return rng.choice(family if rng.random() < 0.85 else PLAIN)


def draw(rng):
    if rng.random() < 0.3:
        fields = [rng.choice(PLAIN) for _ in range(2)]
        return ",".join(fields), [
            record(rng, [relatives(rng, field) for field in fields]) for _ in range(2)
        ]
    dtype = rng.choice(PLAIN)
    return dtype, [
        rng.choice(PYTHON) if rng.random() < 0.2 else scalar(rng, relatives(rng, dtype))
        for _ in range(2)
    ]


def as_objects(leaves):
    return np.fromiter(leaves, object)


def as_rows(leaves):
    return [np.array([leaf]) if isinstance(leaf, np.generic) else [leaf] for leaf in leaves]


@pytest.mark.parametrize("form", [list, collections.deque, as_objects, as_rows])
async def test_what_is_accepted_comes_back_equal(form):
    rng, accepted = random.Random(0), collections.Counter()
    for _ in range(4000):
        dtype, leaves = draw(rng)
        q = FIFOQueue(None, dtype, (1,) if form is as_rows else ())
        try:
            await q.enqueue_many(form(leaves))
        except InvalidArgumentError:
            assert await q.size() == 0
            continue
        batch = await q.dequeue_many(2)
        accepted[batch.dtype.kind] += 1
        for given, got in zip(leaves, batch.ravel(), strict=True):
            assert same(meaning(given), meaning(got), batch.dtype), (dtype, leaves, batch)
    assert accepted.keys() >= set("iufc" if form is as_objects else "biufcMmV")


@pytest.mark.parametrize(
    ("dtype", "batch", "cause"),
    [
        ("f8,u1", np.array([(np.nan, 300)], "f8,i8"), "300, which overflows uint8, in the field"),
        ("f8,u1", np.ma.array(np.zeros(1, "f8,u1"), mask=[(0, 1)]), "mask"),
        ("M8[ns]", [np.datetime64("3000-01-01"), np.datetime64(1, "ns")], "changed"),
        ("m8[s]", [np.timedelta64(1, "Y")], "changed"),
        ("m8[s]", [np.timedelta64(1, "s"), 5], "integer"),
        ("f8", [np.timedelta64(1, "s"), 0.5], "timedelta"),
        ("f8", pd.Series([1, None], dtype="Int64"), "missing"),
    ],
)
async def test_refusal_names_its_cause(dtype, batch, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        await FIFOQueue(None, dtype, ()).enqueue_many(batch)


async def test_fields_round_as_plain_values_do_and_nan_is_no_gap():
    q, floats = FIFOQueue(None, "f4,u1", ()), FIFOQueue(None, "f8", ())
    await q.enqueue(np.array((0.1, 7), "f8,i8"))
    assert (await q).tolist() == (np.float32(0.1), 7)
    await floats.enqueue_many(pd.Series([math.nan]))
    assert np.isnan(await floats)


@pytest.mark.parametrize("dtype", ["datetime64", np.timedelta64, np.dtype([("at", "M8", 2)])])
def test_time_without_a_unit_is_refused_at_construction(dtype):
    for make in (
        lambda: FIFOQueue(None, dtype, ()),
        lambda: Barrier([dtype]),
        lambda: Batcher(list, max_batch_size=1, dtypes=dtype, shapes=()),
    ):
        with pytest.raises(InvalidArgumentError, match="needs a unit"):
            make()


async def test_data_frame_is_never_read_as_its_column_names():
    frame, b = pd.DataFrame({"a": [1, 2], "b": [3, 4]}), Barrier([object])
    for call in (
        FIFOQueue().enqueue_many(frame),
        FIFOQueue(None, object).enqueue_many(frame),
        b.insert_many(0, [1, 2], frame),
        b.insert_many(0, frame, [1, 2]),
    ):
        with pytest.raises(InvalidArgumentError, match="iterates over its columns"):
            await call
    q = FIFOQueue(None, {"a": "i1", "b": "i1"}, {"a": (), "b": ()})
    await q.enqueue_many(frame)
    assert await q == {"a": 1, "b": 3}


async def test_one_element_given_as_a_batch_is_told_so():
    q = FIFOQueue(None, "f8", (3,))
    with pytest.raises(InvalidArgumentError, match=r"shape \(3,\), .*\(n, 3\).*use enqueue\(\)"):
        await q.enqueue_many(np.zeros(3))
    with pytest.raises(InvalidArgumentError, match=r"shape \(2, 4\), .*\(n, 3\); nothing"):
        await q.enqueue_many(np.zeros((2, 4)))

"""Values arrive unchanged or are refused, on every path that takes them."""

import asyncio
import collections
import decimal

import numpy as np
import pytest
from helpers import tracing_memory

from aioflow import (
    Barrier,
    BroadcastGroup,
    FIFOQueue,
    InvalidArgumentError,
    PriorityQueue,
    StagingMap,
)

pytestmark = pytest.mark.virtual_time


class Foreign:
    """Stands for pandas and torch values, which numpy reads through `__array__`."""

    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2], dtype)


def queue_path(dtype, shape):
    q = FIFOQueue(None, {"x": dtype}, {"x": shape})
    return q, lambda v: q.enqueue({"x": v}), lambda v: q.enqueue_many({"x": [v]}), lambda r: r["x"]


def priority_path(dtype, shape):
    q = PriorityQueue(None, {"p": int, "x": dtype}, {"p": (), "x": shape})
    return (
        q,
        lambda v: q.enqueue({"p": 0, "x": v}),
        lambda v: q.enqueue_many({"p": [0], "x": [v]}),
        lambda r: r["x"],
    )


def barrier_path(dtype, shape):
    b = Barrier({"x": dtype}, {"x": shape})
    return (
        b,
        lambda v: b.insert("x", 0, v),
        lambda v: b.insert_many("x", [1], [v]),
        lambda r: r.values["x"],
    )


def map_path(dtype, shape):
    m = StagingMap({"x": dtype}, {"x": shape})
    return m, lambda v: m.stage(0, {"x": v}), lambda v: m.stage(1, {"x": v}), lambda r: r[1]["x"]


@pytest.fixture(params=[queue_path, priority_path, barrier_path, map_path])
def path(request):
    return request.param


GRID = np.arange(6, dtype="float32").reshape(2, 3)
ACCEPTED = [
    ("float32", np.asfortranarray(GRID), GRID),
    ("float32", GRID.astype(">f4"), GRID),
    ("float32", np.repeat(GRID, 2, 1)[:, ::2], GRID),
    ("float32", np.broadcast_to(np.float32(1), (2,)), [1, 1]),
    ("float32", np.ma.array([1.0, 2.0]), [1, 2]),
    ("float32", [0.1, np.inf], np.float32([0.1, np.inf])),
    ("float64", 2**70, float(2**70)),
    ("int8", np.int64([-128, 127]), [-128, 127]),
    ("int64", Foreign(), [1, 2]),
    ("int64", range(2), [0, 1]),
    ("int64", np.array([1, 2], object), [1, 2]),
    ("uint64", [2**64 - 1, 0], [2**64 - 1, 0]),
    ("int32", [], np.zeros(0)),
    ("bool", [True, False], [True, False]),
    ("complex64", 1.5, 1.5),
    ("datetime64[ms]", np.datetime64("2020-01-02"), np.datetime64("2020-01-02", "ms")),
    ("U3", "abc", "abc"),
    (str, "naïve \0\udc80 text\0", "naïve \0\udc80 text\0"),
    (str, np.array(["a", "bc"]), ["a", "bc"]),
    (str, np.str_("a"), "a"),
    (bytes, b"\xff\0\0", b"\xff\0\0"),
    (bytes, bytearray(b"ab"), b"ab"),
]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(("dtype", "value", "clean"), ACCEPTED)
async def test_ordinary_forms_arrive_as_the_clean_form(path, dtype, value, clean, declared):
    text = dtype in (str, bytes)
    clean = np.array(clean, object if text else dtype)
    x, write, write_many, value_of = path(dtype, clean.shape if declared else None)
    await write(value)
    await write_many(value)
    for _ in range(2):
        got = value_of(await x)
        assert type(got) is type(clean[()])
        assert np.array(got, clean.dtype).tolist() == clean.tolist()
        assert text or got.dtype == clean.dtype


REFUSED = [
    ("int32", (), 1.0, "float"),
    ("int32", (), 2**31, "overflows"),
    ("uint8", (1,), np.int8([-1]), "overflows"),
    ("int64", (), 2**70, "overflows"),
    ("bool", (), 2, "overflows"),
    ("float32", (), 1e39, "overflows"),
    ("float16", (), 70_000, "overflows"),
    ("float64", (), 10**400, "overflows"),
    ("float32", (), "1.5", "text"),
    ("float32", (), None, "None"),
    ("float32", (2,), [1, None], "None"),
    ("float64", (), decimal.Decimal("0.1"), "Decimal"),
    ("float64", (), 1j, "complex"),
    ("float64", (2,), np.ma.array([1.0, 2.0], mask=[0, 1]), "mask"),
    ("float64", (2,), 1.0, "shape|single value"),
    ("float64", (2,), [1.0], "shape"),
    ("float64", (2, 2), [[1, 2], [3]], "array"),
    ("datetime64[D]", (), np.datetime64("2020-01-02T03"), "changed"),
    ("U2", (), "abc", "cut short"),
    (str, (), 1, "expected str"),
    (str, (), b"a", "expected str"),
    (bytes, (), "a", "expected bytes"),
]


@pytest.mark.parametrize(("dtype", "shape", "value", "cause"), REFUSED)
async def test_what_would_change_a_value_is_refused_by_name(path, dtype, shape, value, cause):
    x, write, write_many, _ = path(dtype, shape)
    for call in (write, write_many):
        with pytest.raises(InvalidArgumentError, match=f"component 'x'.*({cause})"):
            await call(value)
    assert (await x.statistics()).total_in == 0


@pytest.mark.parametrize("shape", [(2,), None])
async def test_caller_may_reuse_its_buffer_and_the_reader_owns_its_value(path, shape):
    x, write, write_many, value_of = path("int64", shape)
    buffer = np.zeros(2, "int64")
    for fill, call in enumerate((write, write_many)):
        buffer[:] = fill
        await call(buffer)
    buffer[:] = 9
    for fill in range(2):
        row = value_of(await x)
        assert row.tolist() == [fill, fill]
        assert row.flags.writeable and row.flags.owndata


async def test_one_buffer_for_three_enqueues_and_a_batch():
    q, buffer = FIFOQueue(None, "int64", (1,)), np.zeros((1, 1), "int64")
    for fill in range(3):
        buffer[:] = fill
        await q.enqueue(buffer[0])
        await q.enqueue_many(buffer)
    batch = await q.dequeue_many(6)
    assert batch.ravel().tolist() == [0, 0, 1, 1, 2, 2]
    assert batch.flags.owndata


@pytest.mark.parametrize("value", [[1, 2], np.zeros(3), np.array(5), None, {"a": 1}, "text"])
async def test_object_component_is_passed_by_reference(path, value):
    x, write, write_many, value_of = path(object, None)
    await write(value)
    await write_many(value)
    assert value_of(await x) is value
    assert value_of(await x) is value


async def test_structure_is_checked():
    q = FIFOQueue(None, ("int8", "int8"), ((), ()))
    for call, cause in [
        (q.enqueue_many([(1, 2), (3, 4)]), r"tuple\(zip\(\*rows\)\)"),
        (q.enqueue_many(([1, 2], [3])), r"\[2, 1\] rows"),
        (q.enqueue((1, 2, 3)), "tuple of 2"),
        (FIFOQueue(None, {"a": "int8"}).enqueue({"a": 1, "b": 2}), r"names \['a'\]"),
        (FIFOQueue().enqueue_many("text"), "iterable"),
        (FIFOQueue(None, "int8").dequeue_many(1), "shapes="),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            await call
    await q.enqueue(collections.namedtuple("Pair", "a b")(1, 2))
    assert await q == (1, 2)


async def test_one_long_text_among_many_is_not_padded():
    texts = ["a" * 10_000, *"b" * 1000]
    numbers, group = FIFOQueue(None, "float32", ()), BroadcastGroup(2)
    with tracing_memory() as memory:
        with pytest.raises(InvalidArgumentError, match="text"):
            await numbers.enqueue_many(texts)
        _, got = await asyncio.gather(group.send(texts, 0), group.recv(0, dtype=str, shape=(1001,)))
        peak = memory()[1]
    assert got == texts and peak < 1_000_000

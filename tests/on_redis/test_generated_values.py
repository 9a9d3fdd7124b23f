"""Generated values: each comes back the same, or is refused and not stored."""

import asyncio
import contextlib
import operator
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as npst
from released import released
from value_samples import (
    TYPES,
    Box,
    Colour,
    Line,
    Marked,
    Order,
    Point,
    Right,
    Root,
    Slotted,
    Status,
    StringDType,
    described,
    having,
    parsed,
    zone_from_file,
)

import aioflow

TEXT = st.text("a猫\0\udc80", max_size=3)
BYTES = st.lists(st.sampled_from([0, 97, 255]), max_size=3).map(bytes)
SHAPES = npst.array_shapes(min_dims=0, min_side=0, max_side=2)
DTYPES = npst.scalar_dtypes() | npst.byte_string_dtypes() | npst.unicode_string_dtypes()
ARRAYS = npst.arrays(DTYPES, SHAPES)
ZONES = st.sampled_from([None, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-1), "mine")])


def without_last_nul(text):
    return text.rstrip("\0" if isinstance(text, str) else b"\0")


def scalars(text, data):
    return text.map(np.str_) | data.map(np.bytes_)


def arrays_of_strings():
    options = st.sampled_from([{}, {"coerce": False}, {"na_object": None}, {"na_object": np.nan}])
    if StringDType is None:
        return st.nothing()
    return st.builds(np.full, SHAPES, st.text(max_size=2), options.map(lambda o: StringDType(**o)))


def objects(items):
    return np.fromiter(items, object, len(items))


KEYS = st.one_of(
    st.none(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    TEXT,
    BYTES,
    scalars(TEXT.map(without_last_nul), BYTES.map(without_last_nul)),
)
FORMAT_1 = st.one_of(
    KEYS,
    st.booleans(),
    st.floats(),
    st.complex_numbers(),
    BYTES.map(without_last_nul).map(bytearray),
    st.integers(0, 9).map(np.longlong),
    st.frozensets(KEYS, max_size=2),
    st.sets(KEYS, max_size=2),
    ARRAYS,
    ARRAYS.map(np.transpose),
    ARRAYS.map(lambda array: array.view(np.memmap)),
    npst.arrays(npst.scalar_dtypes(), ()).map(operator.itemgetter(())),
    arrays_of_strings(),
)
FORMAT_2 = st.one_of(
    st.datetimes(timezones=ZONES),
    st.times(timezones=ZONES),
    st.dates(),
    st.timedeltas(),
    st.uuids(),
    st.decimals(),
    st.sampled_from([Colour.RED, Right(0), Right(3), Status.OK]),
    st.sampled_from(["Z", "+05:30"]).map(lambda zone: parsed(datetime, f"2026-01-01T00:00{zone}")),
)
FORMAT_3 = st.one_of(
    scalars(TEXT, BYTES),
    BYTES.map(bytearray),
    st.builds(
        parsed,
        st.sampled_from([pydantic.AnyUrl, pydantic.HttpUrl]),
        st.text("a猫/?#% ", max_size=4).map("http://host/{}".format),
    ),
)
UNFIT = st.sampled_from(
    [
        object(),
        Status(404),
        Line("a"),
        datetime(2026, 1, 1, tzinfo=zone_from_file("Asia/Tokyo", "UTC")),
        np.zeros(1, "i1,i1"),
        np.ma.array([1]),
    ]
)


def containers(inner):
    lists = st.lists(inner, max_size=3)
    return lists | lists.map(tuple) | lists.map(objects) | st.dictionaries(KEYS, inner, max_size=3)


def classes(inner):
    return st.one_of(
        containers(inner),
        st.builds(Point, inner, inner),
        inner.map(lambda item: Box[object](item)),
        st.builds(lambda item, mark: having(Marked(item), mark=mark), inner, inner),
        st.builds(lambda item, mark: having(Slotted(item), mark=mark), inner, inner),
        st.builds(lambda item, mark: having(Root(item), _mark=mark), inner, inner),
        st.builds(lambda item, more: having(Order(Item=item, more=more), _mark=more), inner, inner),
    )


def nested(leaves, extend):
    return st.recursive(leaves, extend, max_leaves=6)


@pytest.fixture
def with_queue(shared_server, aioflow_container):
    """Runs a check with a handle of each release on a new queue. Hypothesis calls it many times."""

    async def run(check, releases):
        async with contextlib.AsyncExitStack() as stack:
            queues = []
            for release in releases:
                settings = {} if release is released("0.1") else {"types": TYPES}
                client = release.connect(shared_server.url, container=aioflow_container, **settings)
                backend = await stack.enter_async_context(client)
                if release is aioflow:
                    stack.push_async_callback(backend.reset)
                queues.append(await backend.fifo_queue("q"))
            await check(*queues)

    return lambda check, *releases: asyncio.run(run(check, releases))


@given(value=nested(FORMAT_1 | FORMAT_2 | FORMAT_3, classes))
def test_a_value_comes_back_the_same(with_queue, value):
    async def check(q):
        await q.enqueue_many([value, value])
        for got in (await q.dequeue(), *await q.dequeue_many(1)):
            assert described(got) == described(value)

    with_queue(check, aioflow)


@given(data=st.data(), depth=st.integers(0, 3))
def test_what_holds_an_unfit_value_is_refused_and_not_stored(with_queue, data, depth):
    value = data.draw(UNFIT)
    for _ in range(depth):
        value = data.draw(classes(st.just(value)).filter(lambda outer: not is_empty(outer)))

    async def check(q):
        with pytest.raises(aioflow.InvalidArgumentError, match="would not come back"):
            await q.enqueue_many(["fit", value])
        assert await q.size() == 0

    with_queue(check, aioflow)


def is_empty(value):
    return hasattr(value, "__len__") and len(value) == 0


@pytest.mark.parametrize("version", ["0.1", "0.2"])
@given(data=st.data())
@pytest.mark.slow
def test_a_released_client_shares_what_it_could_write(with_queue, version, data):
    old_values = nested(FORMAT_1, containers), nested(FORMAT_1 | FORMAT_2, classes)
    value = data.draw(old_values[version == "0.2"])

    async def check(q, old):
        await q.enqueue(value)
        assert described(await old.dequeue(), types=False) == described(value, types=False)
        with contextlib.suppress(released(version).InvalidArgumentError):
            await old.enqueue(value)
            assert described(await q.dequeue(), types=False) == described(value, types=False)

    with_queue(check, aioflow, released(version))

"""A mapping is never read as an array of its keys, on any back end."""

from collections import ChainMap, UserDict

import pytest

from aioflow import InvalidArgumentError

pytestmark = pytest.mark.real_time
CURE = r"list\(mapping.values\(\)\)"


@pytest.mark.parametrize("kind", [dict, UserDict, ChainMap])
@pytest.mark.parametrize(("dtype", "keys"), [("int64", [0, 1]), (str, "ab"), ("U1", "ab")])
async def test_writes_refuse_a_mapping_and_name_the_cure(here, kind, dtype, keys):
    mapping = kind(dict.fromkeys(keys, keys[0]))
    scalars = await here.fifo_queue("scalars", None, dtype, ())
    pairs = await here.fifo_queue("pairs", None, dtype, (2,))
    columns = await here.fifo_queue("columns", None, [dtype], [()])
    barrier = await here.barrier("barrier", [dtype], [()])
    staged = await here.staging_map("map", dtypes=dtype)
    for write in (
        lambda: scalars.enqueue_many(mapping),
        lambda: pairs.enqueue(mapping),
        lambda: pairs.enqueue_many([mapping]),
        lambda: columns.enqueue_many((mapping,)),
        lambda: barrier.insert_many(0, ["x", "y"], mapping),
        lambda: staged.stage("x", mapping),
    ):
        with pytest.raises(InvalidArgumentError, match=CURE):
            await write()
    for x in (scalars, pairs, columns, barrier, staged):
        assert (await x.statistics()).total_in == 0


async def test_a_mapping_is_still_an_object_or_a_batch_of_named_columns(here):
    named = await here.fifo_queue("named", None, {"a": "int64"}, {"a": ()})
    await named.enqueue_many(UserDict(a=[5, 6]))
    assert (await named.dequeue_many(2))["a"].tolist() == [5, 6]
    objects = await here.fifo_queue("objects", None, object)
    await objects.enqueue_many([{"a": 1}])
    assert await objects.dequeue() == {"a": 1}


async def test_all_reduce_does_not_add_up_keys(here):
    group = await here.broadcast_group(1, "g")
    async with group.member(0) as me:
        for value in (UserDict({0: 5, 1: 6}), [UserDict({0: 5})]):
            with pytest.raises(InvalidArgumentError, match="lists and dicts"):
                await me.all_reduce(value, 0)

"""Members, `all_reduce` and `all_gather`, on every back end."""

import asyncio
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import cancel, until, waiting

import aioflow
from aioflow import InvalidArgumentError, MemberLostError
from aioflow._stored import shared_memory
from aioflow.testing import explore_cancellation

pytestmark = [pytest.mark.real_loops, pytest.mark.mostly_slow(quick_one_in=2)]


@pytest.fixture
async def groups(both):
    near, far = await both("broadcast_group", 3, "g")
    return near, far, near


@pytest.fixture
async def members(groups):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(g.member(rank)) for rank, g in enumerate(groups)]


def together(members, call):
    return asyncio.gather(*map(call, members), return_exceptions=True)


@pytest.mark.parametrize(
    ("op", "expected"), [("sum", 9), ("mean", 3.0), ("min", 2), ("max", 4), ("prod", 24)]
)
async def test_operations_keep_structure_and_dtype(members, op, expected):
    def call(me):
        n = me.rank + 2
        parts = [("w", (np.full(2, n, "float16"), [n])), ("n", np.int8(n))]
        return me.all_reduce(dict(parts[:: -1 if me.rank else 1]), "step", op=op)

    results = await together(members, call)
    for result in results:
        halves, listed = result["w"]
        assert [*halves, *listed, result["n"]] == [expected] * 4 and halves.dtype == "float16"
        assert result["n"].dtype == ("float64" if op == "mean" else "int8")
        halves += 1  # it is this member's own


@pytest.mark.parametrize(("size", "near"), [(5, True), (400_000, True), (400_000, False)])
async def test_same_bits_in_any_order_by_any_way(members, groups, size, near, monkeypatch):
    if not near:
        monkeypatch.setattr(shared_memory.Mappings, "hold", lambda *_: open("/"))  # noqa: SIM115
    values = np.random.default_rng(0).normal(size=(3, size)).astype("float32")
    for step, order in enumerate((members, members[::-1])):
        results = await together(order, lambda me, key=step: me.all_reduce(values[me.rank], key))
        assert {each.tobytes() for each in results} == {
            (values[0] + values[1] + values[2]).tobytes()
        }
    await until(groups[0], size=0, incomplete=0, total_in=2, total_out=6)


async def test_gather_and_broadcast(members):
    values = ["text", np.arange(100_000), {"a": None}]
    for first, second, third in await together(members, lambda m: m.all_gather(values[m.rank], 0)):
        assert (first, third) == (values[0], values[2]) and (second == values[1]).all()
    assert await together(members, lambda me: me.recv(1) if me.rank else me.send(7, 1)) == [7] * 3


@pytest.mark.parametrize(
    "odd",
    [
        lambda me: me.all_reduce(1.0, 0, op="max"),
        lambda me: me.all_reduce([1.0, 2.0], 0),
        lambda me: me.all_gather(1.0, 0),
        lambda me: me.recv(0),
    ],
)
async def test_a_mismatch_fails_the_round_for_all(members, odd):
    errors = await together(members, lambda me: odd(me) if me.rank == 1 else me.all_reduce(1.0, 0))
    assert [type(error) for error in errors] == [InvalidArgumentError] * 3


async def test_one_who_gives_up_has_contributed_nothing(members, groups):
    with pytest.raises(aioflow.DeadlineExceededError, match=r"1 of 3 have arrived\]"):
        await members[0].all_reduce(100, 0, timeout_ms=1)
    await cancel(await waiting(groups[1], members[1].all_reduce(100, 0)))
    await until(groups[0], waiting_readers=0)
    assert await together(members, lambda me: me.all_reduce(1, 0)) == [3] * 3


async def test_bad_input(members, groups):
    for group, rank, cause in (
        (groups[0], 0, "in use"),
        (groups[0], 1, "in use"),
        (groups[0], 3, "0 to 2"),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            await group.member(rank).__aenter__()
    for call in (members[0].all_reduce("x", 0), members[0].all_reduce(1, 0, op="median")):
        with pytest.raises(InvalidArgumentError):
            await call
    read = await waiting(groups[0], members[0].all_gather(1, 0))
    await groups[1].close()
    with pytest.raises(aioflow.OutOfRangeError):
        await read


@pytest.mark.parametrize("failure", [KeyError("boom"), None])
async def test_a_lost_member_fails_rounds_until_it_is_back(groups, failure):
    async with groups[0].member(0) as first, groups[2].member(2) as third:
        with contextlib.suppress(KeyError):
            async with groups[1].member(1) as second:
                call = await waiting(groups[0], first.all_reduce(1, 0))
                if failure:
                    raise failure
        for each in (call, third.all_gather(1, 1), third.recv(2), second.all_gather(1, 3)):
            with pytest.raises(MemberLostError) as caught:
                await each
            assert caught.value.rank == 1
        async with groups[1].member(1) as second:
            assert await together([first, second, third], lambda me: me.all_reduce(1, 0)) == [3] * 3


async def test_one_block_for_each_epoch(groups):
    async def work(rank):
        totals = []
        for epoch in range(6):
            async with groups[rank].member(rank) as me:
                totals.append(await me.all_reduce(epoch, epoch))
            await asyncio.sleep(0.002 * ((rank + epoch) % 3))
        return totals

    assert await together(range(3), work) == [[0, 3, 6, 9, 12, 15]] * 3


def test_threads(url, aioflow_container):
    def work(rank):
        with group.member(rank) as me:
            return [me.all_reduce(rank + step, step) for step in range(20)]

    with (
        aioflow.connect(url, container=aioflow_container) as backend,
        ThreadPoolExecutor(3) as pool,
    ):
        group = backend.broadcast_group(3, "g")
        assert list(pool.map(work, range(3))) == [[3 + 3 * step for step in range(20)]] * 3
        backend.reset()


@pytest.mark.parametrize("delay", [0, 2])
def test_wherever_a_call_is_cancelled_all_get_the_same_result(delay):
    async def scenario(interrupt):
        group = aioflow.BroadcastGroup(2)

        async def other():
            async with group.member(1) as me:
                await asyncio.sleep(1)
                return await me.all_reduce(1, 0)

        async with group.member(0) as me:
            peer = asyncio.create_task(other())
            await asyncio.sleep(delay)
            task = await interrupt(me.all_reduce(10, 0))
            mine = await me.all_reduce(20, 0) if task.cancelled() else task.result()
            assert mine == await peer and mine in (11, 21)
        assert (await group.statistics()).size == 0

    assert explore_cancellation(scenario) >= 3


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize(("method", "expected"), [("all_reduce", 11), ("all_gather", [1, 10])])
async def test_a_retry_that_cannot_wait_gets_the_kept_result(method, expected, thread_safe):
    group = aioflow.BroadcastGroup(2, thread_safe=thread_safe)
    async with group.member(0) as first, group.member(1) as second:

        async def commit_and_cancel_the_other():
            await getattr(first, method)(1, "step")
            other.cancel()

        committer = await waiting(group, commit_and_cancel_the_other())
        other = asyncio.create_task(getattr(second, method)(10, "step"))
        await asyncio.wait([committer, other])
        assert other.cancelled()
        assert await getattr(second, method)(10, "step", timeout_ms=0) == expected
        assert (await group.statistics()).size == 0


@pytest.mark.parametrize(
    ("dtype", "op", "values", "expected"),
    [
        ("float16", "sum", [40000, 40000, -32000], 48000),
        (">f2", "sum", [2048, 1, 1], 2050),
        ("float16", "sum", [40000, 40000, 1], np.inf),
        ("float16", "prod", [512, 512, 2**-10], 256),
        ("float16", "prod", [2**-14, 2**-14, 2**15], 2**-13),
        ("float32", "sum", [2.0**127, 2.0**127, -(2.0**127)], 2.0**127),
        ("float32", "sum", [2.0**127, 2.0**127, -np.inf], -np.inf),
        ("float32", "mean", [2.0**127] * 3, 2.0**127),
        ("float32", "prod", [2.0**100, 2.0**100, 0], 0),
        ("float64", "sum", [2.0**1023, 2.0**1023, -(2.0**1023)], 2.0**1023),
        ("float64", "mean", [2.0**1023] * 3, 2.0**1023),
        ("float64", "prod", [2.0**1000, -(2.0**1000), 3 * 2.0**-1000], -3 * 2.0**1000),
        ("float64", "prod", [2.0**-1000, 2.0**-1000, 2.0**1000], 2.0**-1000),
        ("float64", "prod", [2.0**1000, 2.0**1000, 1], np.inf),
        ("complex64", "sum", [2.0**127 * 1j, 2.0**127 * 1j, 1 - 2.0**127 * 1j], 1 + 2.0**127 * 1j),
        ("complex128", "prod", [2.0**1000 * 1j, 2.0**1000 * 1j, 2.0**-1000], -(2.0**1000)),
        ("int8", "sum", [100, 100, -80], 120),
    ],
)
async def test_only_a_result_that_does_not_fit_overflows(members, dtype, op, values, expected):
    for step, order in enumerate(itertools.permutations(values)):
        parts = [(np.array(value, dtype), np.array([value, 3], dtype)) for value in order]
        calls = [me.all_reduce(parts[me.rank], step, op=op) for me in members]
        for scalar, array in await asyncio.gather(*calls):
            assert scalar == expected
            assert array.tolist() == [expected, {"sum": 9, "mean": 3, "prod": 27}[op]]
            assert scalar.dtype == array.dtype == np.dtype(dtype).newbyteorder("=")

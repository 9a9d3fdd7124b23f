"""A large `all_reduce` in a stored group, where each member reduces one slice."""

import asyncio
import contextlib
import os

import numpy as np
import pytest
from helpers import cancel, eventually, needs_memfd, until
from released import released

import aioflow
from aioflow._objects import reducing
from aioflow._stored import shared_memory
from aioflow._stored.objects import collectives
from aioflow._stored.objects.gathered import Gathered

pytestmark = pytest.mark.real_time
LARGE = 300_000


@pytest.fixture(params=["memory", "store"])
def way(request, monkeypatch):
    """Any value is worth slicing, and a large one travels this way."""
    monkeypatch.setattr(collectives, "LEAST_BYTES_SPARED_IN_MEMORY", 1)
    monkeypatch.setattr(collectives, "LEAST_BYTES_SPARED_IN_THE_STORE", 1)
    monkeypatch.setattr(collectives, "OVERTIME_SECONDS", 600)
    if request.param == "store":
        monkeypatch.setattr(shared_memory, "host", lambda: None)


@pytest.fixture
def reduced(monkeypatch):
    """How many elements each call of the arithmetic has had from each member."""
    counts, reduce = [], reducing.reduce

    def counting(op, by_rank, **options):
        counts.append(sum(array.size for array in by_rank[0]))
        return reduce(op, by_rank, **options)

    monkeypatch.setattr(reducing, "reduce", counting)
    return counts


@contextlib.asynccontextmanager
async def seated(groups):
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(g.member(rank)) for rank, g in enumerate(groups)]


@pytest.fixture
async def groups(way, connect_to_store):
    return [await (await connect_to_store()).broadcast_group(3, "g") for _ in range(3)]


def all_reduce(members, values, key=0, **options):
    return asyncio.gather(*(me.all_reduce(values[me.rank], key, **options) for me in members))


def normal_values(seed=0, members=3, size=LARGE):
    return np.random.default_rng(seed).normal(size=(members, size)).astype("float32")


def odd_value(rng, scale):
    def numbers(shape, dtype):
        return (rng.normal(size=shape) * 9).astype(dtype)

    return {
        "flags": numbers(7 * scale, "bool"),
        "none": numbers((0, 3), "int16"),
        "one": numbers((), "float64"),
        "wide": numbers(scale, "clongdouble"),
        "swapped": numbers(3 * scale, ">f4"),
        "strided": numbers((scale, 6), "int32").T[::2],
        "halves": numbers((scale, 5), "float16"),
        "zero": numbers(0, "uint8"),
    }


@pytest.mark.parametrize("scale", [0, 1, 20_001])
async def test_any_value_gives_what_it_does_in_one_process(groups, scale):
    rng = np.random.default_rng(scale)
    values = [odd_value(rng, scale) for _ in groups]
    async with seated(groups) as members, seated([aioflow.BroadcastGroup(3)] * 3) as local:
        for op in ("sum", "mean", "min", "max", "prod"):
            [expected, *_] = await all_reduce(local, values, op, op=op)
            for result in await all_reduce(members, values, op, op=op):
                for name, array in expected.items():
                    np.testing.assert_array_equal(result[name], array, strict=True)
                assert result["halves"].flags.writeable and result["halves"].flags.owndata


async def test_each_reduces_a_third_and_the_totals_count_one_round(groups, reduced):
    async with seated(groups) as members:
        for step in range(4):  # later rounds reuse the memory of earlier ones
            values = normal_values(step)
            results = await all_reduce(members, values, step)
            expected = values[0] + values[1] + values[2]
            assert {each.tobytes() for each in results} == {expected.tobytes()}
    assert len(reduced) == 12 and sum(reduced) == 4 * LARGE
    await until(groups[0], size=0, incomplete=0, total_in=4, total_out=12)


async def test_rounds_at_once_keep_their_own_values(groups):
    async with seated(groups) as members:
        values = [normal_values(step) for step in range(6)]
        rounds = await asyncio.gather(*(all_reduce(members, v, n) for n, v in enumerate(values)))
    for (a, b, c), results in zip(values, rounds, strict=True):
        assert {each.tobytes() for each in results} == {(a + b + c).tobytes()}


@pytest.fixture
def held_up(monkeypatch):
    """Rank 2 stops before it shares its slice: it sets the first event, and awaits the second.

    Each waits for the others' slices for ever, unless the dict has a timeout for its rank.
    """
    stopped, may_go_on, timeouts = asyncio.Event(), asyncio.Event(), {}
    share = collectives.Seat._share_slice

    async def share_later(seat, values, result, _):
        if seat.rank == 2:
            stopped.set()
            await may_go_on.wait()
        return await share(seat, values, result, timeouts.get(seat.rank))

    monkeypatch.setattr(collectives.Seat, "_share_slice", share_later)
    return stopped, may_go_on, timeouts


@pytest.mark.parametrize("trouble", ["stalls", "leaves", "closes"])
async def test_a_committed_round_needs_nothing_more_of_a_member(groups, held_up, trouble):
    values, (stopped, may_go_on, timeouts) = normal_values(), held_up
    if trouble == "stalls":
        timeouts.update({0: 0.01, 1: 0.01})

    async def work(rank):
        async with groups[rank].member(rank) as me:
            return (await me.all_reduce(values[rank], 0)).tobytes()

    first, second, third = (asyncio.create_task(work(rank)) for rank in range(3))
    await stopped.wait()
    if trouble == "leaves":
        await cancel(third)
    elif trouble == "closes":
        await groups[2].close()
    expected = (values[0] + values[1] + values[2]).tobytes()
    assert await first == await second == expected
    may_go_on.set()
    assert trouble == "leaves" or await third == expected
    await until(groups[0], size=0, incomplete=0, total_in=1, total_out=3)


async def test_a_late_member_does_not_wait_for_those_that_have_gone_on(groups, held_up):
    values, (_, may_go_on, timeouts) = normal_values(), held_up
    timeouts.update({0: 0, 1: 0})
    async with seated(groups) as members:
        late = asyncio.create_task(members[2].all_reduce(values[2], 0))
        early, _ = await all_reduce(members[:2], values)
        await until(groups[0], size=1)
        may_go_on.set()
        assert (await late == early).all()


async def test_members_wait_only_so_long_for_a_slice(groups, monkeypatch):
    share, may_go_on = collectives.Seat._share_slice, asyncio.Event()

    async def share_later(seat, *args):
        if seat.rank == 2:
            await may_go_on.wait()
        return await share(seat, *args)

    monkeypatch.setattr(collectives.Seat, "_share_slice", share_later)
    monkeypatch.setattr(collectives, "OVERTIME_SECONDS", 0)
    async with seated(groups) as members:
        late = asyncio.create_task(members[2].all_reduce(np.ones(9), 0))
        assert np.array(await all_reduce(members[:2], np.ones((2, 9)))).tolist() == [[3] * 9] * 2
        may_go_on.set()
        assert (await late).tolist() == [3] * 9


async def test_a_cancelled_members_value_may_change_and_its_result_is_kept(groups, held_up):
    values, (stopped, may_go_on, _) = normal_values(), held_up
    expected = values[0] + values[1] + values[2]
    async with seated(groups) as members:
        others = all_reduce(members[:2], values)
        third = asyncio.create_task(members[2].all_reduce(values[2], 0))
        await stopped.wait()
        await cancel(third)
        values[2] = 0
        may_go_on.set()
        for result in [*await others, await members[2].all_reduce(values[2], 0)]:
            assert (result == expected).all()


@pytest.mark.parametrize("old_ranks", [{0}, {2}, {0, 1}])
async def test_a_group_with_a_released_member_reduces_whole_values(
    way, connect, shared_server, aioflow_container, old_ranks, reduced
):
    values = normal_values()
    async with released("0.2").connect(shared_server.url, container=aioflow_container) as old:
        backends = [old if rank in old_ranks else await connect() for rank in range(3)]
        async with seated([await each.broadcast_group(3, "g") for each in backends]) as members:
            for step, order in enumerate((members, members[::-1])):
                for result in await all_reduce(order, values, step):
                    assert (result == values[0] + values[1] + values[2]).all()
    assert set(reduced) == {LARGE}


@pytest.mark.parametrize("old_rank", [0, 2])
async def test_a_group_with_a_released_member_rounds_as_that_does(
    connect, shared_server, aioflow_container, old_rank
):
    rng, step = np.random.default_rng(0), 0
    async with released("0.2").connect(shared_server.url, container=aioflow_container) as old:
        backends = [old if rank == old_rank else await connect() for rank in range(3)]
        async with seated([await each.broadcast_group(3, "g") for each in backends]) as members:
            for dtype in ("float16", "float32", "complex64", "int8"):
                largest = np.iinfo(dtype).max if dtype == "int8" else np.finfo(dtype).max
                values = rng.uniform(-1, 1, (3, 100)) * np.repeat([1, largest], 50)
                for op in ("sum", "mean", "prod"):
                    results = await all_reduce(members, values.astype(dtype), step, op=op)
                    assert len({(each.dtype, each.tobytes()) for each in results}) == 1, (dtype, op)
                    step += 1


@pytest.mark.parametrize("size", [3, 12])
async def test_the_bytes_through_the_server_grow_as_the_group_does(server, size, monkeypatch):
    monkeypatch.setattr(shared_memory, "host", lambda: None)
    monkeypatch.setattr(collectives, "OVERTIME_SECONDS", 600)
    values = normal_values(members=size)
    async with aioflow.connect(server.url) as backend:
        group = await backend.broadcast_group(size, "g")
        async with seated([group] * size) as members:
            server.admin.config_resetstat()
            await all_reduce(members, values)
    counts = server.admin.info("stats")
    moved = counts["total_net_input_bytes"] + counts["total_net_output_bytes"]
    assert moved < (3 * size + 2) * values[0].nbytes


def segments_mapped_or_open():
    with open("/proc/self/maps") as maps:
        names = maps.read().splitlines()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            names.append(os.readlink(f"/proc/self/fd/{fd}"))
    return {name.split("memfd:aioflow-")[1] for name in names if "memfd:aioflow-" in name}


@needs_memfd
async def test_kept_memory_is_bounded_and_goes_once_unused(connect):
    async def all_are_gone():
        return segments_mapped_or_open() <= before

    before = segments_mapped_or_open()
    group = await (await connect(lease_ms=1000)).broadcast_group(2, "g")
    async with seated([group, group]) as members:
        for step in range(30):
            await all_reduce(members, np.ones((2, LARGE + step), "int8"), step)
        assert 0 < len(segments_mapped_or_open() - before) <= 4
        await eventually(all_are_gone)


@needs_memfd
@pytest.mark.parametrize("way", ["memory"], indirect=True)
@pytest.mark.parametrize(
    ("failing_rounds", "offered_in"),
    [({0}, [0, 2, 3, 4, 5, 6]), ({0, 3}, [0, 2, 3, 5, 6]), (range(7), [0, 2, 5])],
)
async def test_memory_is_offered_again_after_a_round_that_could_not_map_it(
    groups, monkeypatch, failing_rounds, offered_in
):
    """That is so when a call is cancelled just before the others map its segment."""
    offers, real_map = set(), Gathered.map

    def map_or_fail(gathered, addresses):
        offers.add(step)
        if step in failing_rounds:
            raise FileNotFoundError
        real_map(gathered, addresses)

    monkeypatch.setattr(Gathered, "map", map_or_fail)
    values = normal_values()
    async with seated(groups) as members:
        for step in range(7):
            calls = [me.all_gather(values[me.rank], step) for me in members]
            assert all(np.array_equal(each, values) for each in await asyncio.gather(*calls))
    assert sorted(offers) == offered_in


def offers_skipped(offers):
    return len(list(iter(offers.should_offer_next, True)))


def test_concurrent_rounds_that_are_refused_together_make_one_pause():
    offers = collectives._MemoryOffers()
    for _ in range(20):
        offers.refused()
    assert offers_skipped(offers) == 1


def test_the_pause_between_offers_of_memory_has_a_limit():
    offers, pauses = collectives._MemoryOffers(), []
    for _ in range(8):
        offers.refused()
        pauses.append(offers_skipped(offers))
    assert pauses == [1, 2, 4, 8, 16, 32, 32, 32]

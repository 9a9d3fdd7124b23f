"""Cases in which the rules in Python and those in Lua once disagreed, each on both back ends."""

import asyncio
import contextlib

import pytest
from helpers import cancel, ends, until, waiting

from aioflow import (
    BrokenError,
    ClosedError,
    InvalidArgumentError,
    MemberLostError,
    OutOfRangeError,
)

pytestmark = pytest.mark.real_loops


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda q: q.size(), id="size"),
        pytest.param(lambda q: q.enqueue_many([]), id="empty write"),
        pytest.param(lambda q: q.dequeue_many(0), id="empty read"),
        pytest.param(lambda q: q.dead_letters.statistics(), id="dead letters"),
    ],
)
async def test_every_call_on_a_deleted_queue_raises(here, call):
    q = await here.fifo_queue("q")
    await here.delete("q")
    with pytest.raises(BrokenError, match="deleted"):
        await call(q)


async def test_a_lease_and_a_member_end_quietly_after_a_delete(here):
    q, group = await here.fifo_queue("q"), await here.broadcast_group(2, "g")
    await q.enqueue(1)
    async with q.lease(), group.member(0):
        await here.delete("q")
        await here.delete("g")


async def test_a_reset_ends_dead_letters_that_nobody_had_asked_for(here):
    q = await here.fifo_queue("q")
    await q.enqueue(1)
    await here.reset()
    assert await ends(q.dead_letters.dequeue(timeout_ms=0))


async def test_dead_letters_are_their_own_dead_letters(here):
    letters = (await here.fifo_queue("q")).dead_letters
    assert letters.dead_letters is letters


async def test_a_reset_does_not_hide_an_error_from_join(here):
    q = await here.fifo_queue("q")
    await q.close(error=OSError("disk full"))
    await here.reset()
    with pytest.raises(BrokenError, match="disk full"):
        await q.join()


async def test_a_hopeless_take_ends_even_with_no_time_to_wait(here):
    barrier = await here.barrier("b", ["int32"], [()])
    await barrier.insert(0, "k", 1)
    await barrier.close()
    assert await ends(barrier.take_many(2, timeout_ms=0))


@pytest.mark.parametrize(
    ("cancelling", "error"), [(False, InvalidArgumentError), (True, ClosedError)]
)
async def test_a_closed_barrier_refuses_a_new_key_that_is_given_twice(here, cancelling, error):
    barrier = await here.barrier("b", ["int32", "int32"], [(), ()])
    await barrier.close(cancelling)
    with pytest.raises(error):
        await barrier.insert_many(0, ["k", "k"], [1, 2])


async def test_of_two_waiting_stages_of_one_key_the_second_is_refused(both):
    staging, other = await both("staging_map", "m", capacity=1)
    await staging.stage("filler", 0)
    first = await waiting(staging, staging.stage("k", 1))
    second = await waiting(staging, staging.stage("k", 2))
    assert await other.unstage("k") == 1
    await first
    await until(staging, waiting_writers=0)
    with pytest.raises(InvalidArgumentError, match="already staged"):
        await second


async def test_a_peek_does_not_pass_an_older_read_of_any_key(both):
    staging, other = await both("staging_map", "m")
    reads = staging.peek("k"), staging.unstage_no_key(), staging.peek("k")
    early, taker, late = [await waiting(staging, read) for read in reads]
    await other.stage("k", 1)
    assert (await early, await taker) == (1, ("k", 1))
    await other.stage("k", 2)
    assert await late == 2


async def test_a_reset_ends_a_collective_as_a_close_does(here):
    group = await here.broadcast_group(2, "g")
    async with group.member(0) as me:
        round_ = await waiting(group, me.all_reduce(1, "r"))
        await here.reset()
        for call in round_, me.all_gather(1, "s"):
            with pytest.raises(OutOfRangeError):
                await call


async def lost(call):
    with pytest.raises(MemberLostError) as caught:
        await call
    return caught.value.rank, caught.value.reason


@pytest.mark.parametrize("error", [None, OSError("a long reason " * 10)], ids=["left", "failed"])
async def test_of_several_lost_members_the_first_to_go_is_named(here, error):
    group = await here.broadcast_group(12, "g")
    async with group.member(0) as me:
        with contextlib.suppress(OSError):
            async with contextlib.AsyncExitStack() as others:
                for rank in range(1, 12):
                    await others.enter_async_context(group.member(rank))
                if error:
                    raise error
        rank, _ = await lost(me.all_gather(1, "r"))
    assert rank == 11


async def test_the_reason_for_a_cancelled_member_is_its_error(here):
    group = await here.broadcast_group(2, "g")
    async with group.member(0) as me:
        with contextlib.suppress(asyncio.CancelledError):
            async with group.member(1):
                raise asyncio.CancelledError
        assert await lost(me.all_gather(1, "r")) == (1, "CancelledError")


async def test_a_member_that_is_used_after_its_block_has_left(here):
    group = await here.broadcast_group(2, "g")
    async with group.member(0) as me:
        pass
    assert await lost(me.all_gather(1, "r")) == (0, "it has left")


async def test_a_member_that_came_back_waits_on_while_others_complete_a_round(here):
    group = await here.broadcast_group(2, "g")
    async with contextlib.AsyncExitStack() as second_block:
        async with group.member(1):
            async with group.member(0):
                pass
            me = await second_block.enter_async_context(group.member(0))
        received = await waiting(group, me.recv("r"))
        await asyncio.gather(group.send(1, "other"), group.recv("other"))
        sent = asyncio.create_task(group.send(2, "r"))
        try:
            assert await received == await sent == 2
        finally:
            if not sent.done():
                await cancel(sent)

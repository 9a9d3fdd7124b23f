"""A rank whose holder has gone silent: is that holder dead, or alive?"""

import asyncio
import contextlib

import pytest
from helpers import eventually
from servers import LEASE_MS

import aioflow
from aioflow._stored.objects.members import _Holder

pytestmark = pytest.mark.real_time


class Silenced:
    """Holds up a handle's ticks, which to the store is as if its process were dead."""

    def __init__(self, group):
        self._ticker = group._flow_storage.session.ticker
        self._submit, self._wants_to_tick = self._ticker.submit, asyncio.Event()
        self._ticker.submit = self._wants_to_tick.set

    async def is_woken(self):
        await self._wants_to_tick.wait()

    def let_one_tick_through(self):
        if self._wants_to_tick.is_set():
            self._wants_to_tick.clear()
            self._submit()

    def end(self):
        self._ticker.submit = self._submit
        self.let_one_tick_through()


@contextlib.asynccontextmanager
async def silent_holder(backend):
    group = await backend.broadcast_group(2, "g")
    membership = group.member(0)
    await membership.__aenter__()
    silenced = Silenced(group)
    try:
        yield silenced
    finally:
        silenced.end()
        with contextlib.suppress(aioflow.BackendError):  # it may have been taken for dead
            await membership.__aexit__(None, None, None)


async def take_rank(group):
    async with group.member(0) as me:
        return me.rank


async def test_a_dead_holders_last_tick_is_no_sign_of_life(connect_to_store):
    group = await (await connect_to_store()).broadcast_group(2, "g")
    async with silent_holder(await connect_to_store(lease_ms=LEASE_MS)) as holder:
        joining = asyncio.create_task(take_rank(group))
        await holder.is_woken()
        holder.let_one_tick_through()
        await asyncio.wait([joining])
    assert joining.result() == 0


async def test_the_time_that_outages_give_a_dead_holder_is_no_sign_of_life(server, backend):
    async def has_looked_again():
        return server.scripts_run() > before + 1

    async with aioflow.connect(server.url, lease_ms=2000) as other:
        group = await other.broadcast_group(2, "g")
        async with silent_holder(backend) as holder:
            joining = asyncio.create_task(take_rank(group))
            await holder.is_woken()
            for _ in range(2):
                server.admin.client_pause(700)  # over a quarter of the lease, so it is an outage
                await group.statistics()
                before = server.scripts_run()
                await eventually(has_looked_again)
            await asyncio.wait([joining])
    assert joining.result() == 0


async def test_a_live_holder_is_found_out_while_outages_go_on(server):
    async with (
        aioflow.connect(server.url, lease_ms=2000) as holder,
        aioflow.connect(server.url, lease_ms=2000) as other,
    ):
        group = await other.broadcast_group(2, "g")
        async with (await holder.broadcast_group(2, "g")).member(0):
            joining = asyncio.create_task(take_rank(group))
            async with asyncio.timeout(30):
                while not joining.done():
                    server.admin.client_pause(700)
                    await group.statistics()
    with pytest.raises(aioflow.InvalidArgumentError, match="rank 0 is in use"):
        joining.result()


async def test_a_blocked_holder_that_is_kept_alive_keeps_its_rank(connect_to_store):
    group = await (await connect_to_store(lease_ms=2000)).broadcast_group(2, "g")
    async with silent_holder(await connect_to_store(lease_ms=2000, max_stall_ms=60_000)):
        joining = asyncio.create_task(take_rank(group))
        await asyncio.wait([joining], timeout=30)
    with pytest.raises(aioflow.InvalidArgumentError, match="rank 0 is in use"):
        joining.result()


async def test_the_count_of_renewals_goes_with_its_client(server):
    def counts():
        [meta] = server.keys("*:meta")
        return [field for field in server.admin.hkeys(meta) if field.startswith(b"renewals:")]

    async def has_been_renewed():
        return counts() != []

    connection = aioflow.connect(server.url, lease_ms=2000, max_stall_ms=60_000)
    async with connection as backend, silent_holder(backend):
        await eventually(has_been_renewed)
    assert counts() == []


def test_a_new_holder_is_alive_whatever_the_last_one_had_counted():
    assert _Holder(b"new", 2, 0).has_lived_since(_Holder(b"dead", 1000, 5))

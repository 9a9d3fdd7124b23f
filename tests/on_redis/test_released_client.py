"""The released client, running beside today's on the same objects."""

from uuid import UUID

import pytest
from helpers import drain, waiting
from released import released
from replay import SCENARIOS
from stored_replay import OPENERS, replay_on

import aioflow

pytestmark = pytest.mark.real_time
SAMPLE = [each for each in SCENARIOS if each["kind"] in (*OPENERS, "broadcast")][::8]


@pytest.mark.parametrize("scenario", SAMPLE, ids=lambda scenario: scenario["id"])
async def test_recorded_scenario_with_one_client_of_each(
    scenario, connect, shared_server, aioflow_container
):
    async with released("0.1").connect(shared_server.url, container=aioflow_container) as old:
        await replay_on([old, await connect()], scenario)


async def join_with_a_wait(q):
    with pytest.raises(aioflow.DeadlineExceededError):
        await q.join(timeout_ms=1)


@pytest.mark.parametrize("upgrade", [lambda q: q.writer().__aenter__(), join_with_a_wait])
async def test_it_works_until_something_new_is_used_and_then_fails_and_harms_nothing(
    server, backend, upgrade
):
    async with released("0.1").connect(server.url, lease_ms=300) as old_backend:
        old, q = await old_backend.fifo_queue("q"), await backend.fifo_queue("q")
        await old.enqueue_many([0, 1, 2])
        async with q.lease():
            assert await q.dead_letters.size() == 0
        lease = old.lease()
        await lease.__aenter__()
        await upgrade(q)
        for call in (old.enqueue(9), old.dequeue(), old.close(error=KeyError())):
            with pytest.raises(released("0.1").BackendError):
                await call
        await lease.__aexit__(KeyError, KeyError(), None)
        with pytest.raises(released("0.1").BackendError, match="format version 2"):
            await old_backend.fifo_queue("q")
    assert sorted(await drain(q)) == [1, 2]


async def test_it_cannot_open_an_object_with_a_new_setting(server, backend):
    await backend.fifo_queue("q", max_attempts=2)
    await backend.staging_map("m", remember_ms=5)
    async with released("0.1").connect(server.url) as old:
        for call in (old.fifo_queue("q"), old.staging_map("m")):
            with pytest.raises(released("0.1").BackendError, match="upgrade it"):
                await call


async def test_it_never_gets_to_read_a_value_of_a_new_type(server, backend):
    async with released("0.1").connect(server.url, lease_ms=300) as old_backend:
        old, q = await old_backend.fifo_queue("q"), await backend.fifo_queue("q")
        read = await waiting(q, old.dequeue())
        await q.enqueue(UUID(int=1))
        with pytest.raises(released("0.1").BackendError, match="nil value"):
            await read
    assert await q.dequeue() == UUID(int=1)

"""A small grant comes with the wake-up, ahead of the tick that would fetch it."""

import asyncio
import threading

import pytest
from helpers import until

import aioflow

pytestmark = pytest.mark.real_time


async def waiting(queue, call):
    """Start a read, and stop its client's ticks once it waits. Return the task and the session."""
    task, session = asyncio.ensure_future(call), queue._flow_storage.session
    await until(queue, waiting_readers=1)
    await session.ticker.wait_until_listening()
    await queue.statistics()
    session.poke = lambda: session.pacing.stop()
    session.pacing.stop()
    return task, session


async def test_a_waiting_read_needs_no_tick_and_is_served_once(server, backend):
    async with aioflow.connect(server.url) as patient:
        mine, theirs = await patient.fifo_queue("q"), await backend.fifo_queue("q")
        read, session = await waiting(mine, mine.dequeue())
        await theirs.enqueue_many(["first", "second"])
        assert await asyncio.wait_for(read, 2) == "first"
        del session.poke
        assert await mine.dequeue() == "second"
        await until(theirs, size=0, leased=0, total_out=2)


async def test_a_lease_is_not_begun_before_the_server_knows(server, backend):
    """Or an element that kills its worker at once would never use up its attempts."""
    async with aioflow.connect(server.url) as patient:
        mine, theirs = await patient.fifo_queue("q"), await backend.fifo_queue("q")
        lease, woken = mine.lease(), asyncio.Event()
        entering, session = await waiting(mine, lease.__aenter__())
        session.poke = woken.set
        await theirs.enqueue("job")
        await woken.wait()
        assert not entering.done()
        del session.poke
        session.poke()
        assert await entering == "job"
        await lease.__aexit__(None, None, None)


async def test_a_wake_up_that_waited_out_a_stall_gives_nothing(server):
    taken = []

    async def meanwhile():
        async with aioflow.connect(server.url) as other:
            queue = await other.fifo_queue("q")
            await queue.enqueue("only once")
            taken.append(await queue.dequeue(timeout_ms=5000))

    async with aioflow.connect(server.url, lease_ms=400) as stalling:
        queue = await stalling.fifo_queue("q")
        read = asyncio.create_task(queue.dequeue())
        await until(queue, waiting_readers=1)
        await queue._flow_storage.session.ticker.wait_until_listening()
        thread = threading.Thread(target=lambda: asyncio.run(meanwhile()))
        thread.start()
        thread.join()
        with pytest.raises(aioflow.BackendError, match="lease expired"):
            await read
    assert taken == ["only once"]

import asyncio

import pytest
from helpers import drain, until
from servers import Cluster

import aioflow

pytestmark = pytest.mark.real_time


async def migrate(cluster, slot):
    """Move a slot to the next node one key at a time, with its clients running in between."""
    [place] = [
        place
        for place, node in enumerate(cluster.nodes)
        if node.admin.execute_command("CLUSTER", "COUNTKEYSINSLOT", slot)
    ]
    source, target = cluster.nodes[place], cluster.nodes[(place + 1) % 3]
    ids = {node: node.admin.execute_command("CLUSTER", "MYID") for node in (source, target)}
    target.admin.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", ids[source])
    source.admin.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", ids[target])
    while keys := source.admin.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1):
        source.admin.migrate("127.0.0.1", target.port, keys, 0, 5000)
        await asyncio.sleep(0.002)
    for node in (target, *cluster.nodes):
        node.admin.execute_command("CLUSTER", "SETSLOT", slot, "NODE", ids[target])


async def test_objects_spread_over_the_nodes_and_survive_slot_migrations():
    with Cluster() as cluster:
        async with aioflow.connect(cluster.url) as here, aioflow.connect(cluster.url) as there:
            for name in range(12):
                await here.staging_map(str(name))
            assert all(node.keys() for node in cluster.nodes)
            q, other = await here.fifo_queue("q", 5), await there.fifo_queue("q", 5)
            slot = cluster.nodes[0].admin.execute_command("CLUSTER", "KEYSLOT", "/q")
            rows, got = [(n, bytes(n % 3 * 1000)) for n in range(300)], []

            async def produce():
                for row in rows:
                    await q.enqueue(row)

            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(produce())
                for _ in range(3):
                    reads = tasks.create_task(other.dequeue_many(100))
                    await migrate(cluster, slot)
                    got += await reads
            assert got == rows
            await here.reset()
        assert cluster.keys() == []


async def test_a_queue_with_every_option_keeps_to_one_slot():
    with Cluster() as cluster:
        async with aioflow.connect(cluster.url) as backend:
            options = {"ttl_ms": 1e9, "unique_by": int, "remember_ms": 1e9, "max_attempts": 2}
            q = await backend.priority_queue("q", retry_after_ms=[1, 2], **options)
            await q.enqueue_many([3, 1, 2, 1], delay_ms=50)
            await migrate(
                cluster, cluster.nodes[0].admin.execute_command("CLUSTER", "KEYSLOT", "/q")
            )
            for _ in range(2):
                await until(q, delayed=0)
                with pytest.raises(aioflow.DeadlineExceededError, match="max_hold_ms"):
                    async with q.lease(max_hold_ms=100):
                        await asyncio.Event().wait()
            assert await drain(q) == [2, 3] and (await q.dead_letters).value == 1
            await backend.reset()
        assert cluster.keys() == []

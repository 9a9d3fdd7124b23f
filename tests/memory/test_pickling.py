"""Idle objects that could be pickled with their contents in 0.2 still can."""

import pickle

import aioflow


def copied(x):
    return pickle.loads(pickle.dumps(x))


async def test_a_queue():
    q = aioflow.FIFOQueue(3)
    await q.enqueue_many([1, 2])
    other = copied(q)
    await other.enqueue(3)
    assert [await other.dequeue() for _ in range(3)] == [1, 2, 3]
    assert await q.size() == 2


async def test_the_other_kinds():
    barrier, staged = aioflow.Barrier([object]), aioflow.StagingMap(ordered=True)
    await barrier.insert(0, "k", 1)
    await staged.stage("k", 1)
    assert await copied(barrier).take() == await barrier.take()
    assert await copied(staged).unstage("k") == 1
    for x in (aioflow.Topic(), aioflow.BroadcastGroup(2)):
        assert await copied(x).statistics() == await x.statistics()

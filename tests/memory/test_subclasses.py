"""A method that a subclass overrides is still reached through the methods that are built on it."""

import pytest

from aioflow import Barrier, FIFOQueue, StagingMap, Topic


@pytest.mark.parametrize(
    ("base", "arguments"), [(FIFOQueue, ()), (Barrier, ([int],)), (StagingMap, ()), (Topic, ())]
)
async def test_closing_and_counting_go_through_the_nowait_methods(base, arguments):
    calls = []

    class Noting(base):
        def close_nowait(self, cancel_pending_enqueues=False, *, error=None):
            calls.append(("close", cancel_pending_enqueues))
            super().close_nowait(cancel_pending_enqueues, error=error)

        def statistics_nowait(self):
            calls.append("count")
            return super().statistics_nowait()

    async with Noting(*arguments) as x:
        assert not (await x.statistics()).closed
        await x.close()
        assert await x.is_closed()
    assert calls == ["count", ("close", False), "count", ("close", True)]


async def test_a_subclass_may_have_a_storage_and_batches_of_its_own():
    class Recording(FIFOQueue):
        def __init__(self):
            super().__init__()
            self._storage, self._batches = {}, []

    q = Recording()
    await q.enqueue_many(range(3))
    await q.close()
    assert [batch async for batch in q.batches(2)] == [[0, 1], [2]]
    assert (q._storage, q._batches) == ({}, [])


def test_a_thread_iterates_through_dequeue():
    class Doubling(FIFOQueue):
        async def dequeue(self, **options):
            return 2 * await super().dequeue(**options)

    q = Doubling(thread_safe=True)
    q.blocking.enqueue_many([1, 2])
    q.blocking.close()
    assert list(q.blocking) == [2, 4]

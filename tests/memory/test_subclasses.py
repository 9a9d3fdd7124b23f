"""A method that a subclass overrides is still reached through the methods that are built on it."""

import asyncio

import pytest

from aioflow import Barrier, BroadcastGroup, FIFOQueue, StagingMap, Topic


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


async def test_close_passes_its_flag_by_position_and_a_block_by_name():
    calls = []

    class Noting(FIFOQueue):
        def close_nowait(self, *args, **options):
            calls.append((args, options))

    async with Noting() as q:
        await q.close()
    by_name = {"cancel_pending_enqueues": True, "error": None}
    assert calls == [((False,), {"error": None}), ((), by_name)]


async def test_members_send_and_receive_through_their_group():
    class Wrapping(BroadcastGroup):
        async def send(self, value, key, **options):
            return await super().send({"wrapped": value}, key, **options)

        async def recv(self, key, **options):
            return (await super().recv(key, **options))["wrapped"]

    group = Wrapping(2)
    async with group.member(0) as member:
        assert await asyncio.gather(member.recv(0), group.send(7, 0)) == [7, {"wrapped": 7}]
        assert await asyncio.gather(group.recv(1), member.send(8, 1)) == [8, {"wrapped": 8}]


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


def test_a_thread_iterates_through_aiter():
    class Doubling(FIFOQueue):
        async def __aiter__(self):
            async for element in super().__aiter__():
                yield 2 * element

    q = Doubling(thread_safe=True)
    q.blocking.enqueue_many([1, 2])
    q.blocking.close()
    assert list(q.blocking) == [2, 4]

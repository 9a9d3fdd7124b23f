"""A small suite to copy: `pytest examples/test_suite`. It covers hours, in milliseconds."""

import asyncio

import pytest

import aioflow
from aioflow.testing import DeadlockError, assert_no_leaks, run, wait_until_idle


async def test_an_unpaid_order_expires_after_an_hour():
    expired = []
    orders = aioflow.Barrier(
        {"cart": object, "payment": object}, ttl_ms=3_600_000, on_expire=expired.append
    )
    await orders.insert("cart", "order-1", ["tea"])
    await asyncio.sleep(3599)
    assert not expired
    await asyncio.sleep(2)
    assert [(report.key, report.missing) for report in expired] == [("order-1", ("payment",))]


async def test_a_cancelled_worker_loses_no_order():
    with assert_no_leaks():
        orders = aioflow.FIFOQueue()
        worker = asyncio.create_task(orders.dequeue())
        await wait_until_idle()  # the worker is now waiting
        orders.enqueue_nowait("order-1")
        worker.cancel()
        assert await orders.dequeue() == "order-1"


async def test_shared_objects_stay_inside_the_test(aioflow_container):
    def orders():
        return aioflow.FIFOQueue(shared_name="orders", container=aioflow_container)

    await orders().enqueue("order-1")
    assert await orders().dequeue() == "order-1"


def test_a_hang_fails_at_once_and_says_why():
    async def wait_for_nothing():
        await aioflow.FIFOQueue(name="orders").dequeue()

    with pytest.raises(DeadlockError, match=r"dequeue\(\) on FIFOQueue 'orders'"):
        run(wait_for_nothing())

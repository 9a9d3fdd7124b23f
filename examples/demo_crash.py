"""A worker is killed with kill -9 and started again, and no order is lost or billed twice.

    orders -> worker process -> bills

Both queues are in a SQLite file, so there is no server. It needs the `sqlite` extra.
"""

import asyncio
import contextlib
import operator
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import aioflow

ORDERS = 2000
LEASE_MS = 2000
"""How long after a worker's death its orders go back."""


@contextlib.asynccontextmanager
async def queues(path):
    """An order that is priced again, after a crash, makes a bill that `bills` drops."""
    async with aioflow.connect(path, lease_ms=LEASE_MS) as backend:
        once_each = {"unique_by": operator.itemgetter("order"), "remember_ms": 3_600_000}
        yield await backend.fifo_queue("orders"), await backend.fifo_queue("bills", **once_each)


async def price(order):
    await asyncio.sleep(0.02)  # stands for a call to a slow service
    return {"order": order, "price": 5}


async def work(path):
    async with queues(path) as (orders, bills):
        await aioflow.Pipeline(orders).map(price, workers=16).run(bills, until_empty=True)


@contextlib.asynccontextmanager
async def worker_process(path):
    """It has a session of its own, so that Ctrl-C reaches only its parent."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, __file__, "worker", path, start_new_session=True
    )
    print(f"Started    a worker, as process {process.pid}", flush=True)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def show(path):
    async with queues(path) as (orders, bills):
        await orders.enqueue_many(range(ORDERS))
        print(f"Queued     {ORDERS:,} orders in a SQLite file")

        async with worker_process(path) as worker:
            while await bills.size() < ORDERS // 3:
                if worker.returncode is not None:
                    sys.exit("The worker has failed")
                await asyncio.sleep(0.02)
            worker.send_signal(signal.SIGKILL)
            await worker.wait()
        held = (await orders.statistics()).leased
        print(
            f"Killed     it with kill -9, after {await bills.size():,} bills, with {held} in hand"
        )

        async with worker_process(path) as worker:
            if await worker.wait():
                sys.exit("The worker has failed")
        await bills.close()
        times_billed = Counter(
            [bill["order"] async for batch in bills.batches(500) for bill in batch]
        )

    lost = len(set(range(ORDERS)) - set(times_billed))
    repeated = times_billed.total() - len(times_billed)
    print(f"Billed     {times_billed.total():,} orders")
    print(f"Lost       {lost}\nRepeated   {repeated}")
    if lost or repeated:
        sys.exit(1)


def main():
    if sys.argv[1:2] == ["worker"]:
        asyncio.run(work(Path(sys.argv[2])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(show(Path(folder, "shop.db")))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)

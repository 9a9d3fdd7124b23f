"""Join three lookups per order, one of which sometimes never answers."""

import asyncio
import random

import aioflow

SOURCES = ("price", "stock", "fraud")


async def look_up(source, order):
    if source == "fraud" and order % 7 == 0:
        await asyncio.Event().wait()  # never answers
    await asyncio.sleep(random.uniform(0, 0.01))
    return f"{source} of {order}"


async def join_orders(orders, ttl_ms=200):
    """Return the orders that were completed, and the reports of those that ran out of time."""
    expired, lookups = [], set()
    join = aioflow.Barrier(
        dict.fromkeys(("order", *SOURCES), object),
        capacity=16,
        ttl_ms=ttl_ms,
        on_expire=expired.append,
    )

    async def ask(source, order):
        await join.insert(source, order, await look_up(source, order))

    async def admit():
        for order in orders:
            await join.insert("order", order, order)  # waits while 16 orders are open
            for source in SOURCES:
                lookups.add(task := asyncio.create_task(ask(source, order)))
                task.add_done_callback(lookups.discard)
        await join.close()  # open orders may still complete, or expire

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(admit())
        complete = [row.values async for row in join]
    for silent in lookups:
        silent.cancel()
    return complete, expired


if __name__ == "__main__":
    complete, expired = asyncio.run(join_orders(range(100)))
    print(f"{len(complete)} orders complete, {len(expired)} expired")
    for report in expired[:3]:
        print(f"  order {report.key} had {list(report.parts)} and lacked {list(report.missing)}")

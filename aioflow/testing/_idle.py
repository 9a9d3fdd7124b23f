"""Waiting until every other task waits."""

import asyncio

_watchers: set[asyncio.Task[object] | None] = set()


async def wait_until_idle() -> None:
    """Return once every other task is waiting. A virtual clock does not move meanwhile.

    It is exact on asyncio's loops. uvloop does not show its callbacks, so there it returns once
    no task has been able to run for 8 turns. It never returns beside a task that never waits.
    """
    loop, me = asyncio.get_running_loop(), asyncio.current_task()
    ready = getattr(loop, "_ready", None)  # asyncio has no public view of what is about to run
    _watchers.add(me)
    try:
        quiet = 0
        while quiet < (8 if ready is None else 2):  # 2: a timer that is due shows a turn later
            await asyncio.sleep(0)
            if ready is None:
                idle = all(map(_is_waiting, asyncio.all_tasks() - _watchers))
            else:
                idle = len(ready) < sum(1 for t in list(_watchers) if t and t.get_loop() is loop)
            quiet = quiet + 1 if idle else 0
    finally:
        _watchers.discard(me)


def _is_waiting(task: object) -> bool:
    future = getattr(task, "_fut_waiter", None)
    return future is not None and not future.done()

"""Programs that the tests run as processes of their own: programs.py NAME URL [ARG...]."""

import asyncio
import contextlib
import os
import signal
import sys
import threading

import aioflow


def say(*words):
    print(*words, flush=True)


def fork(url):
    """Children try the parent's handles, run its loop and leave its block. The parent goes on."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    run = loop.run_until_complete
    backend = run(
        stack.enter_async_context(aioflow.connect(url, lease_ms=600, max_stall_ms=30_000))
    )
    q, replies = run(backend.fifo_queue("q")), run(backend.staging_map("replies"))
    waiting = loop.create_task(replies.unstage("k"))
    run(replies.size())

    async def afresh(number):
        async with aioflow.connect(url) as own:
            await (await own.fifo_queue("q")).enqueue(f"child {number}")

    for number in range(2):
        if not (pid := os.fork()):
            for call in (q.enqueue("lost"), q.dequeue(), backend.fifo_queue("q"), waiting):
                try:
                    run(call)
                except aioflow.BackendError as error:
                    say("fork" in str(error))
            run(asyncio.sleep(0.3))  # long enough for a heartbeat
            run(stack.aclose())
            asyncio.run(afresh(number))
            os._exit(0)
        os.waitpid(pid, 0)
        run(q.enqueue(f"parent {number}"))
    run(replies.stage("k", "answered"))
    say(run(waiting))
    run(stack.aclose())
    loop.close()


def exit_while_waiting(url, how):
    async def wait():
        async with aioflow.connect(url, lease_ms=1000) as backend:
            q, other = await backend.fifo_queue("q", 1), await backend.fifo_queue("other")
            await q.enqueue(1)
            async with q.lease():
                await asyncio.gather(q.enqueue(2), other.dequeue())

    async def main():
        task = asyncio.create_task(wait())
        if how == "return":
            await asyncio.to_thread(sys.stdin.readline)
        else:
            await task

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())


def stall(url, max_stall_ms):
    """Holds a lease, a read and a waiting call, and blocks its loop until it reads a line."""

    async def main():
        async with aioflow.connect(url, lease_ms=600, max_stall_ms=float(max_stall_ms)) as backend:
            q, replies = await backend.fifo_queue("q"), await backend.staging_map("replies")
            waiting = asyncio.create_task(replies.unstage("k"))
            await replies.size()
            async with q.lease() as leased:
                read = await q.dequeue()
                say("stalling")
                sys.stdin.readline()
            say(leased, read, await waiting)

    asyncio.run(main())


def hold_and_wait(url):
    async def main():
        async with aioflow.connect(url, lease_ms=1000) as backend:
            q = await backend.fifo_queue("q", max_attempts=1)
            async with q.lease(), q.lease():
                pass

    asyncio.run(main())


def die_of_one(url, shape):
    """Works through "jobs", in which element 3 kills the process once others are in work too."""

    async def handle(item):
        numbers = item if isinstance(item, list) else [item[1] if shape == "merge" else item]
        await asyncio.sleep(0.02)
        if 3 in numbers:
            os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        async with aioflow.connect(url, lease_ms=500) as backend:
            jobs = await backend.open("jobs")
            if shape == "pipe":
                return await aioflow.pipe(jobs, handle, workers=8)
            source = {
                "batches": jobs.batches(4),
                "merge": aioflow.merge(jobs, await backend.open("other jobs")),
            }.get(shape, jobs)
            pipeline = aioflow.Pipeline(source)
            if shape == "shuffle and batch":
                pipeline = pipeline.shuffle(6, seed=0).batch(4)
            await pipeline.map(handle, workers=8).run()

    asyncio.run(main())


def plain(url):
    """A program with no loop, which forks, is interrupted, and ends without leaving its block."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    q = aioflow.connect(url).__enter__().fifo_queue("q")
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    try:
        q.dequeue()
    except KeyboardInterrupt:
        say("interrupted", q.statistics().waiting_readers)
    q.enqueue("parent")
    for number in range(2):
        if not os.fork():
            q.enqueue(f"child {number}")
            sys.exit()
        os.wait()
    q.enqueue("last")
    say(q.dequeue())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

"""Programs that the tests run as processes of their own: sqlite_programs.py NAME URL [ARG...]."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys

import aioflow

LEASE_MS = 1000
TASKS = 4


@contextlib.asynccontextmanager
async def running(program, *args):
    command = sys.executable, "-W", "ignore::DeprecationWarning", __file__, program.__name__, *args
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        *map(str, command), start_new_session=True, **pipes
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.communicate(b"")


async def output_of(program, *args):
    async with running(program, *args) as process:
        output, errors = await process.communicate(b"")
    assert (process.returncode, errors.decode()) == (0, "")
    return output.decode().splitlines()


def say(line):
    os.write(1, f"{line}\n".encode())


def item(name, number):
    """Every fifth goes into a blob, and every 101st is uploaded in chunks."""
    size = 1_500_000 if number % 101 == 100 else 5000 if number % 5 == 0 else 3
    return f"{name}-{number}", bytes([number % 256]) * size


def is_whole(element):
    name, _, number = element[0].rpartition("-")
    return element == item(name, int(number))


def note(ledger, line):
    with open(ledger, "a") as file:
        file.write(line + "\n")


async def opened(backend):
    """Another process may be stopped with the lock."""
    while True:
        with contextlib.suppress(aioflow.BackendError):
            return await backend.fifo_queue("q", 200)


def produce(url, ledger, name):
    """The ledger gets `try` before each write, and `wrote` or `failed` after it."""

    async def write(q, numbers):
        for number in numbers:
            note(ledger, f"try {name}-{number}")
            try:
                await q.enqueue(item(name, number))
                note(ledger, f"wrote {name}-{number}")
            except aioflow.OutcomeUnknownError:
                pass
            except aioflow.BackendError:
                note(ledger, f"failed {name}-{number}")

    async def main():
        async with aioflow.connect(url, lease_ms=LEASE_MS) as backend:
            q, numbers = await opened(backend), itertools.count()
            await asyncio.gather(*(write(q, numbers) for _ in range(TASKS)))

    asyncio.run(main())


def consume(url, ledger, name):
    """The ledger gets `got` inside each lease, and `acknowledged` after it."""

    async def read(q):
        while True:
            with contextlib.suppress(aioflow.BackendError):
                async with q.lease() as element:
                    note(ledger, f"{'got' if is_whole(element) else 'damaged'} {element[0]}")
                    await asyncio.sleep(0.002)
                note(ledger, f"acknowledged {element[0]}")

    async def main():
        async with aioflow.connect(url, lease_ms=LEASE_MS) as backend:
            q = await opened(backend)
            await asyncio.gather(*(read(q) for _ in range(TASKS)))

    asyncio.run(main())


def produce_through_forks(url, ledger, name):
    """Each child writes with the blocking handle that it inherits, while its parent goes on."""
    with aioflow.connect(url, lease_ms=LEASE_MS) as backend:
        q = None
        while q is None:
            with contextlib.suppress(aioflow.BackendError):
                q = backend.fifo_queue("q", 200)
        for round_ in itertools.count():
            is_child = not os.fork()
            for number in range(5):
                element = item(f"{name}.{round_}.{is_child}", number)
                note(ledger, f"try {element[0]}")
                with contextlib.suppress(aioflow.BackendError):
                    q.enqueue(element)
                    note(ledger, f"wrote {element[0]}")
            if is_child:
                os._exit(0)
            os.wait()


def outlive_the_parent(url):
    """The child writes after its parent has left the file, and is killed."""
    ready, parent_has_left = os.pipe(), os.pipe()
    with aioflow.connect(url) as backend:
        q = backend.fifo_queue("q")
        q.enqueue("parent")
        if not os.fork():
            q.enqueue(0)
            os.write(ready[1], b".")
            os.read(parent_has_left[0], 1)
            for number in range(1, 11):
                q.enqueue(number)
            os.kill(os.getpid(), signal.SIGKILL)
        os.read(ready[0], 1)
    os.write(parent_has_left[1], b".")
    os.wait()


def flat_map_in_a_child(url):
    """The child's first use of the queue, which connects again, is in the pipeline."""
    with aioflow.connect(url) as backend:
        q = backend.fifo_queue("q")
        q.enqueue_many(["tea", "cake"])
        q.close()

        def read():
            say(" ".join(aioflow.Pipeline([q]).flat_map(lambda each: each)))

        child = multiprocessing.get_context("fork").Process(target=read)
        child.start()
        child.join()


def stop_with_the_lock(url):
    """It stops itself inside a transaction, and makes more calls as soon as it is continued."""
    from aioflow._stored.sqlite.database import Database

    commit = Database.commit

    def stop_once(database):
        Database.commit = commit
        say("stopping")
        signal.raise_signal(signal.SIGSTOP)
        commit(database)

    async def main():
        async with aioflow.connect(url, lease_ms=LEASE_MS) as backend:
            q = await backend.fifo_queue("q")
            Database.commit = stop_once
            for _ in range(20):
                await q.size()
            say("done")

    asyncio.run(main())


def fill_and_drain(url, size):
    """No file may grow past 3 MB, until all has been drained once."""
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)

    def value(number):
        return b"%08d" % number * (int(size) // 8)

    async def fill(q):
        try:
            for number in itertools.count(0, count := max(1, 20_000 // int(size))):
                await q.enqueue_many([value(number + n) for n in range(count)])
        except aioflow.BackendError as error:
            say(f"{type(error).__name__}: {str(error).partition(' is ')[2].split('.')[0]}")
        return number

    async def main():
        async with aioflow.connect(url) as backend:
            q, empty = await backend.fifo_queue("q"), await backend.fifo_queue("empty")
            waiting = asyncio.create_task(empty.dequeue())
            resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, most))
            for _ in range(2):
                written, read = await fill(q), []
                while await q.size():
                    read += await q.dequeue_up_to(min(await q.size(), 50))
                say(written > 0 and read == list(map(value, range(written))))
            resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
            await empty.enqueue(bytes(5 << 20))
            say(len(await waiting))

    asyncio.run(main())


def read_in_children(url):
    with aioflow.connect(url) as backend:
        q = backend.fifo_queue("q")
        q.enqueue_many(range(11))

        for _ in range(11):
            child = multiprocessing.get_context("fork").Process(target=q.dequeue)
            child.start()
            child.join()
        statistics = q.statistics()
        say(f"{statistics.leased} {statistics.total_out}")


def connect_as_nobody(url, folder):
    """Root may write anywhere."""
    with aioflow.connect(f"sqlite:///{folder}/imports.db"):
        pass
    if os.geteuid() == 0:
        os.setuid(65534)
    try:
        with aioflow.connect(url):
            pass
    except aioflow.BackendError as error:
        say(error)


def without(url, *modules):
    sys.modules.update(dict.fromkeys(modules))
    try:
        with aioflow.connect(url) as backend:
            say(backend.fifo_queue("q").size())
    except aioflow.BackendError as error:
        say(error)


def create_and_write(url, number):
    say("ready")
    sys.stdin.readline()
    with aioflow.connect(url) as backend:
        backend.fifo_queue("q").enqueue(int(number))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

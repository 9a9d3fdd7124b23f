"""A plain `with connect(...)`, on every back end."""

import asyncio
import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import programs
import pytest

import aioflow


@pytest.fixture
def blocking(url, aioflow_container):
    with aioflow.connect(url, container=aioflow_container, lease_ms=500) as backend:
        yield backend
        backend.reset()


def test_threads_share_every_kind(blocking):
    q = blocking.fifo_queue("q", 2, max_attempts=1)
    b, m = blocking.barrier("b", [int], [()]), blocking.staging_map("m")
    g = blocking.broadcast_group(2, "g")

    def produce(first):
        with q.writer(of=2) as same:
            same.enqueue_many(range(first, 10, 2))

    def relay():
        with b.writer(), contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                with contextlib.suppress(ZeroDivisionError), q.lease() as number:
                    b.insert(0, number, 9 // number)

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(produce, 0), pool.submit(produce, 1), pool.submit(relay)]
        for batch in b.batches(4):
            m.stage(batch.keys[0], batch.keys)
        jobs.append(pool.submit(g.send, None, 0))
        assert [g.recv(0), *(job.result() for job in jobs)] == [None] * 5
    m.close()
    assert sorted(key for _, keys in m for key in keys) == list(range(1, 10))
    assert [letter.value for letter in q.dead_letters] == [0]


def test_it_survives_idling_and_an_async_client_opens_its_objects(blocking, url, aioflow_container):
    async def read():
        async with aioflow.connect(url, container=aioflow_container) as backend:
            return await (await backend.fifo_queue("q")).dequeue(timeout_ms=0)

    q = blocking.fifo_queue("q")
    q.enqueue_many([1, 2])
    with q.lease():
        time.sleep(0.7 if url else 0)
        assert asyncio.run(read()) == 2
    with pytest.raises(aioflow.DeadlineExceededError):
        q.dequeue(timeout_ms=5)


def test_misuse_names_the_cure(url, aioflow_container):
    with aioflow.connect(url, container=aioflow_container) as backend:
        if url is None:
            aioflow.FIFOQueue(shared_name="plain", container=aioflow_container)
            with pytest.raises(aioflow.InvalidArgumentError, match="thread_safe=True"):
                backend.fifo_queue("plain")
        q = backend.fifo_queue("q")
        backend.reset()
    for call in [lambda: backend.fifo_queue("q"), *([q.size] if url else [])]:
        with pytest.raises(aioflow.BackendError, match="inside one"):
            call()


def test_forks_ctrl_c_and_an_exit_inside_the_block(server):
    command = (
        sys.executable,
        "-W",
        "ignore::DeprecationWarning",
        programs.__file__,
        "plain",
        server.url,
    )
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout.split(), result.stderr) == (["interrupted", "0", "parent"], "")
    with aioflow.connect(server.url) as backend:
        q = backend.fifo_queue("q")
        assert q.dequeue_up_to(9, linger_ms=0) == ["child 0", "child 1", "last"]

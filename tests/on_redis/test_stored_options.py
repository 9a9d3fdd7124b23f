"""The queue options on both stores: kills, blocked clients, large backlogs and stored copies.

AIOFLOW_KILL_ROUNDS sets the number of kills, and `-s` shows the counts.
"""

import asyncio
import contextlib
import itertools
import json
import operator
import os
import random
import shutil
import sys
import threading
import time
from subprocess import PIPE

import pytest
import stages
from helpers import ROOT, drain, eventually, now, until, waiting
from sqlite_files import SqliteFile

import aioflow
from aioflow._stored import queue_times
from aioflow._stored.objects import base

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]
KILLS = int(os.environ.get("AIOFLOW_KILL_ROUNDS", 12))
MANY, PATIENT = 2500, 600_000


@pytest.fixture
async def spawn(store, connect_to_store, aioflow_container):
    processes = []

    async def start(program, *arguments, url=store.url):
        command = sys.executable, stages.__file__, program.__name__, url, aioflow_container
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), PIPE)
        process = await asyncio.create_subprocess_exec(*command, *map(str, arguments), **pipes)
        processes.append(process)
        assert await process.stdout.readline(), await process.stderr.read()
        return process

    yield start
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def requeue(q):
    return await q._flow_storage.change({"op": "requeue", "rows": 10})


@pytest.mark.slow
async def test_each_element_is_handed_over_exactly_once_through_kills(connect_to_store, spawn):
    backend, rng, numbers = await connect_to_store(), random.Random(0), itertools.count()
    queues = [await backend.fifo_queue(f"q{n}", **stages.UNIQUE) for n in range(4)]
    processes = [await spawn(stages.stage, n) for n in range(3)]

    async def read_all():
        return [each async for each in queues[3]]

    reader = asyncio.create_task(read_all())  # or what is still queued would keep its repeats out
    for _ in range(KILLS):
        await queues[0].enqueue_many(itertools.islice(numbers, 60))
        await asyncio.sleep(rng.uniform(0, 0.15))
        victim = rng.randrange(3)
        processes[victim].kill()
        await processes[victim].wait()
        processes[victim] = await spawn(stages.stage, victim)
    for q in queues[:3]:
        await q.join(timeout_ms=60_000)
    repeats = [(await q.statistics()).dropped for q in queues[1:]]
    print(f"{KILLS} kills; repeated writes that were dropped, by queue: {repeats}")
    await queues[3].close()
    assert sorted(await reader) == list(range(next(numbers)))
    assert sum(repeats) > 0


async def test_a_delay_ends_on_time_though_its_writer_has_gone(connect_to_store, spawn):
    """The reader's own next tick is after 200 seconds. A move to format 3 would wake it."""
    q = await (await connect_to_store(lease_ms=PATIENT)).priority_queue("q")
    writer, reader = (
        await spawn(stages.write_with_a_wrong_clock, 500),
        await waiting(q, q.dequeue()),
    )
    began = now()
    await writer.communicate(b"\n")
    async with asyncio.timeout(30):
        assert await reader == 1 and now() - began >= 0.5


async def test_a_blocked_holder_loses_its_element_to_a_waiting_reader(connect_to_store, spawn):
    q = await (await connect_to_store(lease_ms=PATIENT)).fifo_queue("q")
    await q.enqueue(1)
    holder = await spawn(stages.hold_and_block, 500)
    async with asyncio.timeout(30), q.lease() as element:
        _, errors = await holder.communicate(b"\n")
        assert b"max_hold_ms" in errors and (await q.statistics()).total_out == 0
    assert element == 1 and await drain(q) == []


async def test_the_store_has_the_last_word_on_a_hold(connect_to_store):
    q = await (await connect_to_store()).fifo_queue("q")
    await q.enqueue(1)
    clock = q._flow_storage.session.store_clock
    clock.now = lambda: 0  # as if it had stood still
    with pytest.raises(aioflow.DeadlineExceededError, match="max_hold_ms"):
        async with q.lease(max_hold_ms=300):
            await until(q, leased=0)
    assert await drain(q) == [1]


@pytest.mark.parametrize("happens", ["falls due", "expires"])
async def test_calls_wait_until_a_backlog_is_taken_in(connect_to_store, patient_reads, happens):
    backend = await connect_to_store(lease_ms=PATIENT)
    ttl_ms, delay_ms = (2000, 0) if happens == "expires" else (None, 2000)
    q = await backend.priority_queue("q", unique_by=int, ttl_ms=ttl_ms)
    await q.enqueue_many(range(MANY, 0, -1), delay_ms=delay_ms)
    q._flow_storage.session.pacing.stop()  # so that the next calls are the first to tick
    await asyncio.sleep(2.05)
    _, first = await asyncio.gather(q.enqueue(2), q.dequeue(timeout_ms=0))
    counts = await q.statistics()
    expected = (2, 0, MANY) if happens == "expires" else (1, MANY - 1, 1)
    assert (first, counts.size, counts.dropped) == expected


@pytest.mark.parametrize("ending", [None, KeyError])
async def test_large_calls_do_not_share_a_tick(server, backend, ending):
    q, all_hold = await backend.fifo_queue("q", unique_by=int), asyncio.Barrier(9)
    counts = [server.scripts_run()]

    async def hold():
        with contextlib.suppress(KeyError):
            async with q.lease(1500):
                await all_hold.wait()
                if ending:
                    raise ending

    await asyncio.gather(*(q.enqueue_many(range(n, n + 1500)) for n in range(0, 12_000, 1500)))
    counts.append(server.scripts_run())
    holders = asyncio.gather(*(hold() for _ in range(8)))
    await all_hold.wait()
    counts.append(server.scripts_run())
    await holders
    assert await q.size() == (12_000 if ending else 0)
    counts.append(server.scripts_run())
    assert all(after - before >= 8 for before, after in itertools.pairwise(counts))


async def test_a_large_backlog_is_listed_without_being_read(
    store, connect_to_store, aioflow_container, monkeypatch
):
    monkeypatch.setattr(queue_times, "_MOST_READ", 10)
    async with aioflow.connect(store.url, container=aioflow_container) as earlier:
        q = await earlier.fifo_queue("q", ttl_ms=1500)
        for delay_ms, count in ((0, 20), (200, 30), (1700, 40), (1e9, 50)):
            await q.enqueue_many(range(count), delay_ms=delay_ms)
    await asyncio.sleep(1.75)
    monkeypatch.setattr(queue_times.QueueTimes, "_entries", None)
    [listed] = await (await connect_to_store()).list()
    counts = listed.statistics
    assert (counts.size + counts.dropped, counts.delayed) == (90, 50) and counts.dropped in (50, 90)


async def test_nothing_is_left_of_what_expired_or_was_forgotten(
    store, connect_to_store, aioflow_container
):
    backend = await connect_to_store(lease_ms=1000)
    q = await backend.fifo_queue("q", unique_by=len, remember_ms=300, ttl_ms=300)
    await q.enqueue_many([bytes(n) for n in range(MANY)])
    await q.enqueue(bytes(MANY), delay_ms=100)
    with contextlib.suppress(aioflow.DeadlineExceededError):
        await q.dequeue_many(1200, timeout_ms=0)

    async def is_tidy():
        names = {key.rpartition(b":")[2] for key in store.keys(f"*{aioflow_container}*")}
        return names == {b"meta", b"clients", b"calls"}

    await eventually(is_tidy)


async def test_a_requeued_letter_keeps_its_key_and_priority_and_lives_anew(connect_to_store):
    backend = await connect_to_store()
    q = await backend.priority_queue("q", max_attempts=1, ttl_ms=1000, unique_by=int)
    await q.enqueue(5)
    with contextlib.suppress(KeyError):
        async with q.lease():
            raise KeyError
    await asyncio.sleep(1)
    await q.enqueue_many([6, 5, 4])
    assert await requeue(q) == 1
    assert await q.dequeue_many(2) == [4, 5]
    await q.enqueue(5)
    assert await drain(q) == [5, 6]


async def test_a_lease_and_a_key_function_outlive_their_handle(connect_to_store):
    backend, other = await connect_to_store(), await connect_to_store()
    await (await backend.fifo_queue("unused", unique_by=int)).enqueue(1)
    watcher = await other.fifo_queue("q")
    await watcher.enqueue(1)
    async with (await backend.open("q")).lease():
        await asyncio.sleep(2 * base._UNUSED_SECONDS)
        assert (await watcher.statistics()).leased == 1
    by_name = await backend.open("unused")
    await by_name.enqueue_many([1, 2])
    assert await drain(watcher) == [] and await drain(by_name) == [1, 2]


async def test_a_grant_that_its_client_never_saw_costs_no_attempt(
    store, connect_to_store, aioflow_container
):
    q = await (await connect_to_store()).fifo_queue("q", max_attempts=1)
    lease = await waiting(q, q.lease(max_hold_ms=500).__aenter__())

    def write():
        with aioflow.connect(store.url, container=aioflow_container) as backend:
            backend.open("q").enqueue(1)

    writer = threading.Thread(target=write)
    writer.start()
    writer.join()
    time.sleep(0.55)
    with pytest.raises(aioflow.DeadlineExceededError, match="max_hold_ms"):
        await lease
    assert await drain(q) == [1]


async def test_plain_batch_reads_share_a_tick(server, backend):
    q = await backend.fifo_queue("q", None, "int8", ())
    await q.enqueue_many([0] * 32 * 1024)
    before = server.scripts_run()
    await asyncio.gather(*(q.dequeue_many(1024) for _ in range(32)))
    assert server.scripts_run() - before < 16


async def opens_whole(url):
    async with aioflow.connect(url, container="app/options", lease_ms=1000) as backend:
        frames, by_name = [await backend.open(each.shared_name) for each in await backend.list()]
        await frames.enqueue([4, 4])
        assert (await frames.dequeue_many(4))[:, 0].tolist() == [1, 2, 3, 4]
        await until(by_name, leased=0, waiting_writers=0, delayed=1)
        jobs = await backend.priority_queue(
            "jobs",
            6,
            max_attempts=2,
            retry_after_ms=[0, 1e14],
            ttl_ms=1e14,
            unique_by=operator.itemgetter(1),
            remember_ms=float("inf"),
        )
        assert await requeue(jobs) == 2
        await jobs.enqueue_many([(0, "done"), (0, "far off")])
        read = await jobs.dequeue_many(7, timeout_ms=0)
        names = "held", "failed", "soon", "taken in", "buried", "large", "last"
        assert tuple(each[1] for each in read) == names and read[5][2] == "x" * 2000
        await jobs.enqueue((0, "waiting"))  # its first writer never got in
        assert await jobs.dequeue(timeout_ms=0) == (0, "waiting")


def load(store, what):
    """Give a server or a file the stored copy of "queues" or "topics"."""
    if isinstance(store, SqliteFile):
        shutil.copy(ROOT / f"tests/data/sqlite-format-1-{what}.db", store.path)
        return
    for line in (ROOT / f"tests/data/redis-format-3-{what}.jsonl").read_text().splitlines():
        command, key, *arguments = json.loads(line)
        store.admin.execute_command(command, key, *map(bytes.fromhex, arguments))


async def test_stored_options_open_whole(own_store):
    load(own_store, "queues")
    await opens_whole(own_store.url)

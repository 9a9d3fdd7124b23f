"""Forks, exits, stalls, other loops and handles that nobody uses."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import programs
import pytest
from helpers import drain, eventually, now, until
from servers import LEASE_MS, Server

import aioflow
from aioflow import BackendError

pytestmark = pytest.mark.real_time


@contextlib.asynccontextmanager
async def program(name, *args):
    command = sys.executable, "-W", "ignore::DeprecationWarning", programs.__file__, name, *args
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(*map(str, command), **pipes)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate(b"")


async def test_a_forked_child_is_refused_and_harms_nobody(server, backend):
    async with program("fork", server.url) as process:
        output, errors = await process.communicate(b"")
    assert (output.split(), errors) == ([b"True"] * 8 + [b"answered"], b"")
    rows = await drain(await backend.fifo_queue("q"))
    assert rows == ["child 0", "parent 0", "child 1", "parent 1"]


@pytest.mark.parametrize("server_answers", [True, False])
@pytest.mark.parametrize("how", ["return", "SIGTERM", "SIGINT"])
@pytest.mark.mostly_slow(quick_one_in=3)
async def test_a_process_exits_while_its_calls_wait(server, backend, how, server_answers):
    q = await backend.fifo_queue("q", 1)
    async with program("exit_while_waiting", server.url, how) as process:
        await until(q, waiting_writers=1)
        if not server_answers:
            server.process.send_signal(signal.SIGSTOP)
        if how != "return":
            process.send_signal(getattr(signal, how))
        async with asyncio.timeout(15):
            _, errors = await process.communicate(b"\n")
    server.process.send_signal(signal.SIGCONT)
    if server_answers:
        assert (process.returncode, errors) == (0, b"")
        stats = await q.statistics()  # without waiting for a lease
        assert (stats.size, stats.total_in, stats.waiting_writers) == (1, 1, 0)


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 5, 8, 13, 21])
@pytest.mark.parametrize("whom", ["the task", "the task, in every turn", "every task"])
async def test_a_cancellation_while_the_block_ends_leaves_nothing_held(
    server, backend, turns, whom
):
    q = await backend.fifo_queue("q", max_attempts=1)
    await q.enqueue("held")
    is_leaving, others = asyncio.Event(), asyncio.all_tasks()

    async def work():
        async with aioflow.connect(server.url) as client:
            await (await client.open("q")).lease().__aenter__()
            is_leaving.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(work())
    await is_leaving.wait()
    for _ in range(turns):
        await asyncio.sleep(0)
    for each in asyncio.all_tasks() - others if whom == "every task" else [task]:
        each.cancel()
    while whom == "the task, in every turn" and task.cancel():
        await asyncio.sleep(0)
    with pytest.raises(asyncio.CancelledError):
        await task
    stats = await q.statistics()
    assert (stats.size, stats.leased, stats.dead) == (1, 0, 0)


async def test_the_block_waits_for_an_unused_object_that_has_begun_to_leave(server, backend):
    q = await backend.fifo_queue("q")
    await q.enqueue("held")
    async with aioflow.connect(server.url) as client:
        other = await client.open("q")
        await other.lease().__aenter__()
        other._flow_storage._unused = True  # as a while after its last front has gone
    stats, machine = await q.statistics(), other._flow_storage.session.machine
    assert (stats.size, stats.leased, machine.in_flight) == (1, 0, None)


@pytest.mark.parametrize("ending", ["wakes", "is killed", "stalls too long"])
@pytest.mark.mostly_slow(quick_one_in=3)
async def test_max_stall_keeps_a_blocked_client_alive_and_no_other(server, backend, ending):
    q, replies = await backend.fifo_queue("q"), await backend.staging_map("replies")
    await q.enqueue_many(["leased", "read"])
    async with program(
        "stall", server.url, 2500 if ending == "stalls too long" else 60_000
    ) as worker:
        await worker.stdout.readline()
        await replies.stage("k", "reply")
        with pytest.raises(aioflow.DeadlineExceededError):
            await q.dequeue(timeout_ms=2000)  # over three of its leases
        if ending == "wakes":
            assert (await worker.communicate(b"\n"))[0].split() == [b"leased", b"read", b"reply"]
            await until(q, size=0, total_out=2)
            return
        if ending == "is killed":
            worker.kill()
        assert await q.dequeue_many(2, timeout_ms=2000) == ["leased", "read"]
        assert await replies.unstage("k", timeout_ms=2000) == "reply"


async def test_keepalive_thread_ends_with_the_block(server):
    async def ended():
        return "aioflow keepalive" not in [thread.name for thread in threading.enumerate()]

    async with aioflow.connect(server.url, max_stall_ms=0):
        assert not await ended()
    await eventually(ended)


async def test_new_calls_work_after_a_stall_that_outlasts_the_lease(server):
    async def visit():
        async with aioflow.connect(server.url) as other:
            await other.staging_map("m")

    async with aioflow.connect(server.url, lease_ms=200) as backend:
        m = await backend.staging_map("m")
        for key in range(2):
            time.sleep(0.3)
            visitor = threading.Thread(target=lambda: asyncio.run(visit()))  # it drops this client
            visitor.start()
            visitor.join()
            await m.stage(key, "answer")
        assert await m.size() == 2


async def test_wait_ms_waits_for_a_server_but_not_for_a_password():
    async def size(url, **settings):
        async with aioflow.connect(url, **settings) as backend:
            return await (await backend.fifo_queue("q")).size()

    with Server(password="right") as server:
        url = server.url.replace("//", "//:right@")
        with pytest.raises(BackendError, match="password"):
            await size(server.url, wait_ms=float("inf"))
        server.kill()
        began = now()
        with pytest.raises(BackendError, match="unreachable"):
            await size(url, wait_ms=200)
        assert now() - began >= 0.2
        patient = asyncio.create_task(size(url, wait_ms=60_000))
        await asyncio.to_thread(server.start)
        assert await patient == 0
    for setting in ("wait_ms", "max_stall_ms"):
        with pytest.raises(aioflow.InvalidArgumentError, match=setting):
            aioflow.connect(url, **{setting: -1})


def test_a_handle_under_another_loop_names_the_loop_and_the_cure(server):
    first, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    backend = first.run_until_complete(stack.enter_async_context(aioflow.connect(server.url)))
    q = first.run_until_complete(backend.fifo_queue("q"))
    for call in (q.enqueue(1), q.dequeue(), q.close(), backend.fifo_queue("q"), backend.reset()):
        with pytest.raises(
            RuntimeError, match=r"event loop .* no longer runs: call aioflow.connect"
        ):
            asyncio.run(call)
    assert first.run_until_complete(q.statistics()).total_in == 0
    first.run_until_complete(stack.aclose())
    first.close()


async def test_handles_that_nobody_refers_to_cost_nothing(server, backend):
    async def subscriptions():
        return len(server.admin.execute_command("PUBSUB", "SHARDCHANNELS"))

    async def none_left():
        return not await subscriptions()

    for name in map(str, range(10)):
        await (await backend.fifo_queue(f"q{name}")).enqueue(name)
        await (await backend.staging_map(f"m{name}", ttl_ms=1e6, on_expire=print)).close()
        await backend.broadcast_group(2, name)
    assert await (await backend.fifo_queue("q0")) == "0"
    gc.collect()
    await eventually(none_left)
    before = server.scripts_run()
    await asyncio.sleep(LEASE_MS / 2000)
    assert server.scripts_run() == before
    assert [await (await backend.fifo_queue(f"q{n}")).size() for n in range(2)] == [0, 1]


async def test_a_dropped_handle_keeps_its_lease_and_its_reports(backend):
    reports = aioflow.FIFOQueue()
    await (await backend.fifo_queue("q")).enqueue(1)
    async with (await backend.fifo_queue("q")).lease():
        await (await backend.staging_map("m", ttl_ms=600, on_expire=reports.enqueue_nowait)).stage(
            1, 2
        )
        gc.collect()
        assert await reports == aioflow.Expired(1, {0: 2}, ())
    await until(await backend.fifo_queue("q"), size=0, total_out=1)


async def test_large_broadcast_without_memfd(backend, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    g = await backend.broadcast_group(2, "g")
    sent, got = await asyncio.gather(g.send(np.arange(100_000), 0), g.recv(0))
    assert np.array_equal(sent, got)


async def test_a_holders_death_is_an_attempt_and_a_waiters_is_not(server, backend):
    q = await backend.fifo_queue("q", max_attempts=1)
    await q.enqueue("kills its holder")
    async with program("hold_and_wait", server.url) as worker:
        await until(q, leased=1, waiting_readers=1)
        worker.kill()
        await worker.wait()
    await q.enqueue("never seen")
    assert await q.dead_letters == aioflow.DeadLetter("kills its holder", 1, "its holder died")
    assert await drain(q) == ["never seen"]

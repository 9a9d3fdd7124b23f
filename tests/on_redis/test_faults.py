"""Real processes and a real server, with things going wrong. `-s` shows the counts."""

import asyncio
import collections
import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import peer
import pytest
from helpers import eventually, free_port, needs_memfd, now, until, waiting
from servers import LEASE_MS, Server

import aioflow
from aioflow import BackendError

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]


@pytest.fixture
async def spawn(server):
    started = []

    async def start(*args, lease_ms=LEASE_MS):
        command = sys.executable, peer.__file__, server.url, lease_ms, *args
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(await asyncio.create_subprocess_exec(*map(str, command), **pipes))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate(b"")


def segments(pid="self"):
    links = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed since it was listed
            links.append(fd.readlink().name)
    return [link for link in links if "memfd:aioflow" in link]


def cut_connections(server):
    for kind in ("normal", "pubsub"):
        server.admin.client_kill_filter(_type=kind, skipme=True)


def restart(server):
    server.kill()
    server.start()


FAULTS = {
    "cancellations alone": (lambda server: None, 0),
    "cut connections": (cut_connections, 10),
    "script flush": (lambda server: server.admin.script_flush(), 10),
    "restart with AOF": (restart, 75),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["queue", "barrier", "map", "group"])
@pytest.mark.mostly_slow(quick_one_in=21)
async def test_nothing_is_lost_or_duplicated(server, spawn, kind, fault):
    roles = ["produce", "consume", "consume"]
    peers = [await spawn(role, kind, seed, lease_ms=10_000) for seed, role in enumerate(roles)]
    for process in peers:
        await process.stdout.readline()
    strike, every = FAULTS[fault]
    received, strikes, interrupted = collections.Counter(), 0, 0

    async def follow(process):
        nonlocal strikes, interrupted
        process.stdin.write(b"go\n")
        async for line in process.stdout:
            said = json.loads(line)
            if isinstance(said, dict):
                interrupted += said["interrupted"]
                continue
            received[said] += 1
            if every and received.total() % every == 0:
                strike(server)
                strikes += 1
        return await process.wait()

    async with asyncio.timeout(120):
        assert await asyncio.gather(*map(follow, peers)) == [0, 0, 0]
    expected = collections.Counter([*range(peer.ITEMS)] * (2 if kind == "group" else 1))
    lost, duplicated = (expected - received).total(), (received - expected).total()
    print(f"{kind}, {fault}: {interrupted=} {strikes=} {lost=} {duplicated=}")
    assert (lost, duplicated) == (0, 0) and interrupted
    async with aioflow.connect(server.url) as backend:
        stats = await (await peer.open_object(backend, kind)).statistics()
        assert (stats.size, stats.total_in, stats.total_out) == (0, peer.ITEMS, expected.total())
        assert not [key for key in server.keys("*blob*") if server.admin.ttl(key) == -1]
        await backend.reset()
    assert server.keys() == []


@pytest.mark.slow
async def test_consumer_killed_inside_a_lease_gives_its_items_back_within_15_s(server, spawn):
    async with aioflow.connect(server.url) as backend:
        q = await peer.open_object(backend, "queue")
        await q.enqueue_many([1, 2])
        consumer = await spawn("lease", "queue", lease_ms=10_000)
        assert json.loads(await consumer.stdout.readline()) == [1, 2]
        consumer.kill()
        killed = now()
        await q.close()
        assert await q.dequeue_many(2, timeout_ms=15_000) == [1, 2]
        print(f"back after {now() - killed:.1f} s")


@pytest.mark.parametrize("kind", ["queue", "barrier", "map"])
async def test_what_a_killed_waiter_was_granted_comes_back(backend, spawn, kind, capsys):
    x = await peer.open_object(backend, kind)
    waiter = await spawn("read", kind)
    await until(x, waiting_readers=1)
    waiter.kill()
    await waiter.wait()
    await peer.produce(x, kind, peer.Storm(0), [5, 6])
    await peer.consume(x, kind, peer.Storm(0), range(2))
    assert sorted(capsys.readouterr().out.split()) == ["5", "6"]
    await until(x, size=0, total_out=2, waiting_readers=0)


@pytest.mark.parametrize("size", [1, 100_000])
async def test_receiver_killed_in_mid_round_is_replaced(backend, spawn, size):
    g = await peer.open_object(backend, "group")
    member = await spawn("read", "group")
    await until(g, waiting_readers=1)
    member.kill()
    await member.wait()
    results = await asyncio.gather(g.send(np.ones(size), 0), g.recv(0), g.recv(0))
    assert [result.sum() for result in results] == [size] * 3


@needs_memfd
async def test_sender_killed_with_its_segment_open_is_replaced(backend, spawn):
    g = await peer.open_object(backend, "group")
    # The sender goes first: a slow start must not use up the lease of the stopped process.
    sender = await spawn("send", "group")
    await until(g, waiting_writers=1)
    stalled = await spawn("read", "group", lease_ms=3000)
    await until(g, waiting_readers=1)
    stalled.send_signal(signal.SIGSTOP)  # it holds the round at the step where receivers map
    receiver = asyncio.create_task(g.recv(0))

    async def shared():
        return segments(sender.pid) and segments()

    await eventually(shared)
    sender.kill()
    stalled.kill()
    await until(g, waiting_writers=0, waiting_readers=1)
    results = await asyncio.gather(g.send("second", 0), g.recv(0), receiver)
    assert results == ["second"] * 3
    assert segments() == []


@pytest.mark.parametrize("hint", ["auto", "copy"])
@needs_memfd
async def test_segment_is_used_again_only_once_no_value_needs_it(connect, hint):
    backend = await connect()
    g = await backend.broadcast_group(2, "g")

    async def exchange(step):
        sender = asyncio.create_task(g.send(np.full(100_000, step), step))
        value = await g.recv(step, communication_hint=hint)
        await sender
        return value[-2:]

    held = [await exchange(step) for step in range(4)]
    assert [value.tolist() for value in held] == [[step] * 2 for step in range(4)]
    del held
    kept = set(segments())
    assert len(kept) == 2
    for step in range(4, 10):
        latest = await exchange(step)
        assert latest.tolist() == [step] * 2 and set(segments()) == kept
    del latest
    await backend.reset()
    assert segments() == []


@needs_memfd
async def test_idle_sender_lets_its_segment_go(backend):
    async def gone():
        return not segments()

    g = await backend.broadcast_group(2, "g")
    await asyncio.gather(g.send(np.ones(100_000), 0), g.recv(0))
    assert segments()
    await eventually(gone)


async def test_outage_longer_than_the_lease_fails_calls_and_expires_nobody(server, backend):
    async with aioflow.connect(server.url, lease_ms=LEASE_MS) as second:
        q, other = await backend.fifo_queue("q", 1), await second.fifo_queue("q", 1)
        await q.enqueue(1)
        async with other.lease():
            reader, writer = await waiting(q, q.dequeue()), await waiting(q, q.enqueue(2))
            server.kill()
            with pytest.raises(aioflow.OutcomeUnknownError):
                await writer
            for call in (reader, q.enqueue(3), q.close()):
                with pytest.raises(BackendError, match="unreachable") as caught:
                    await call
                assert type(caught.value) is BackendError
            server.start()
            await q.size()
        await until(q, total_in=1, total_out=1, waiting_readers=0, waiting_writers=0, closed=False)


async def test_silent_server_is_an_error_and_timeouts_still_fire(server, backend):
    q = await backend.fifo_queue("q")
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(aioflow.DeadlineExceededError, match="silent"):
        await q.dequeue(timeout_ms=10)
    with pytest.raises(BackendError, match="unreachable"):
        await q.size()
    server.process.send_signal(signal.SIGCONT)
    await q.enqueue(1)
    assert await q == 1


async def test_client_that_stalls_past_its_lease_is_told_and_carries_on(backend, spawn):
    q = await peer.open_object(backend, "queue")
    await q.enqueue(1)
    with pytest.raises(BackendError, match="lease expired"):
        async with q.lease():
            other = await spawn("read", "queue")
            await until(q, waiting_readers=1)
            time.sleep(2 * LEASE_MS / 1000)
    assert await other.wait() == 0
    await q.enqueue(2)
    assert await q == 2


async def test_lost_data_is_an_error(server, backend):
    q = await backend.fifo_queue("q")
    reader = await waiting(q, q.dequeue())
    server.admin.flushall()
    for call in (reader, q.enqueue(1)):
        with pytest.raises(BackendError, match="lost its data"):
            await call
    q = await backend.fifo_queue("q")
    [meta] = server.keys("*:meta")
    snapshot = server.admin.dump(meta)
    await q.enqueue(1)
    server.admin.restore(meta, 0, snapshot, replace=True)  # as after a restart from a snapshot
    with pytest.raises(BackendError, match="lost recent data"):
        await q.dequeue()


async def test_server_set_back_to_before_a_client_came_is_not_a_lapsed_lease(server, backend):
    await backend.fifo_queue("q")
    [meta] = server.keys("*:meta")
    snapshot = server.admin.dump(meta)
    async with aioflow.connect(server.url) as newcomer:
        q = await newcomer.fifo_queue("q")
        await q.enqueue(1)
        server.admin.restore(meta, 0, snapshot, replace=True)
        for _ in range(2):
            with pytest.raises(BackendError, match="lost recent data"):
                await q.size()


async def test_full_server_refuses_writes_and_can_be_drained(server, backend):
    q = await backend.fifo_queue("q")
    await q.enqueue(bytes(5000))
    server.admin.config_set("maxmemory", 1)
    for size in (1, 5000, 5_000_000):
        with pytest.raises(BackendError, match="is full"):
            await q.enqueue(bytes(size))
    await q.close()
    assert [len(row) async for row in q] == [5000]
    await backend.reset()
    assert server.keys() == []


async def test_leaving_the_block_fails_its_calls_and_closes_nothing(server, backend):
    async with aioflow.connect(server.url) as leaving:
        q, m = await leaving.fifo_queue("q", 1), await leaving.staging_map("m")
        await q.enqueue(1)
        calls = await waiting(q, q.enqueue(2)), await waiting(m, m.unstage("k"))
    for call in (*calls, q.dequeue()):
        with pytest.raises(BackendError, match="has ended") as caught:
            await call
        assert type(caught.value) is BackendError
    q = await backend.fifo_queue("q", 1)
    await until(q, size=1, waiting_writers=0, closed=False)


async def test_2000_waiters_need_no_more_connections_than_one(server, backend):
    queues = [await backend.fifo_queue("0")]
    first = await waiting(queues[0], queues[0].dequeue())
    connections = len(server.admin.client_list())
    queues += [await backend.fifo_queue(str(n)) for n in range(1, 10)]
    readers = asyncio.gather(*(q.dequeue() for q in queues for _ in range(200)))
    await until(queues[-1], waiting_readers=200)
    assert len(server.admin.client_list()) == connections
    await queues[0].enqueue("first")
    for q in queues:
        await q.enqueue_many(range(200))
    assert (await first, await readers) == ("first", list(range(200)) * 10)


async def refusal(url):
    with pytest.raises(aioflow.FlowError) as caught:
        async with aioflow.connect(url):
            pass
    assert "s3cret" not in f"{caught.value} {caught.value.__cause__}"
    return str(caught.value)


async def test_unusable_servers_and_urls_are_refused_without_showing_the_password():
    assert "unreachable" in await refusal(f"redis://:s3cret@127.0.0.1:{free_port()}")
    for bad in (
        "http://:s3cret@127.0.0.1",
        "redis://127.0.0.1:s3cret",
        "redis://127.0.0.1?s3cret=1",
    ):
        assert "url must be" in await refusal(bad)
    with Server(password="p@ss/w") as server:
        for credentials in ("", ":s3cret@"):
            assert "password" in await refusal(server.url.replace("//", f"//{credentials}"))
        url = server.url.replace("//", "//:p%40ss%2Fw@") + "/3"
        async with aioflow.connect(url) as backend:
            assert await (await backend.fifo_queue("q")).size() == 0
        server.admin.config_set("maxmemory-policy", "allkeys-lru")
        assert "noeviction" in await refusal(url)


async def test_tls_and_unix_urls(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    cert, key, socket = folder / "cert", folder / "key", folder / "socket"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run(
        [*make, "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert],
        check=True,
        capture_output=True,
    )
    tls = "--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key
    with Server(*tls, "--tls-auth-clients", "no", "--unixsocket", socket):
        assert "certificate" in await refusal(f"rediss://127.0.0.1:{port}")
        async with (
            aioflow.connect(f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}") as secure,
            aioflow.connect(f"unix://{socket}") as local,
        ):
            q = await secure.fifo_queue("q")
            reader = await waiting(q, q.dequeue())
            await (await local.fifo_queue("q")).enqueue(bytes(3_000_000))
            assert await reader == bytes(3_000_000)


async def test_survivor_that_keeps_blocking_its_loop_still_reaps_the_dead(backend, spawn):
    q = await peer.open_object(backend, "queue")
    await q.enqueue(1)
    consumer = await spawn("lease", "queue")
    await consumer.stdout.readline()
    consumer.kill()
    for _ in range(3):
        time.sleep(0.6 * LEASE_MS / 1000)
        size = await q.size()
    assert size == 1


async def test_corrupt_records_are_an_error_for_that_object_alone(server, backend):
    good = await backend.fifo_queue("good")
    for name, record in (("garbage", b"\xc1"), ("odd", b"\x92\x00\x92\x01\x81\x05\x05")):
        q = await backend.fifo_queue(name)
        await q.enqueue(1)
        [rows] = server.keys(f"*{name}*:rows")
        server.admin.zadd(rows, {record: -1})
        with pytest.raises(BackendError):
            await q.dequeue()
    assert await good.size() == 0

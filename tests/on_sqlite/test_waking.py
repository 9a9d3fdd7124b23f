"""Wake-ups between clients, with and without sockets, and the stored clock."""

import asyncio
import contextlib
import os
import socket
import time

import pytest
from helpers import drain, eventually, until, waiting
from sqlite_files import link_of

import aioflow
from aioflow._stored.sqlite import clock, file, link, wake_ups

pytestmark = pytest.mark.real_time


@contextlib.asynccontextmanager
async def two_clients(url):
    """Neither ticks by itself for as long as a test may take."""
    async with (
        aioflow.connect(url, lease_ms=3_600_000) as here,
        aioflow.connect(url, lease_ms=3_600_000) as there,
        asyncio.timeout(30),
    ):
        yield here, there


@pytest.fixture
def no_polls(monkeypatch):
    monkeypatch.setattr(link, "_POLL_SECONDS", 3600)
    monkeypatch.setattr(link, "_POLL_SECONDS_WITHOUT_A_SOCKET", 3600)


@pytest.mark.parametrize("depth", [0, 2])
async def test_a_datagram_wakes_a_reader_however_long_the_path(tmp_path, no_polls, depth):
    folder = tmp_path.joinpath(*["x" * 150] * depth)
    folder.mkdir(parents=True, exist_ok=True)
    async with two_clients(folder / "jobs.db") as (here, there):
        q, other = await here.fifo_queue("q"), await there.fifo_queue("q")
        for value in ("small", "x" * 1000, bytes(5000)):
            reader = await waiting(q, q.dequeue())
            await other.enqueue(value)
            assert await reader == value


async def test_more_wake_ups_than_a_socket_holds(sqlite_file, no_polls):
    async with two_clients(sqlite_file.url) as (here, there):
        mine, theirs = [[await b.fifo_queue(str(n)) for n in range(100)] for b in (here, there)]
        readers = [await waiting(q, q.dequeue()) for q in mine]
        writes = asyncio.gather(*(q.enqueue(n) for n, q in enumerate(theirs)))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        deadline = time.monotonic() + 20
        while sqlite_file.rows("SELECT count(*) FROM wake_ups") < [(50,)]:
            assert time.monotonic() < deadline  # the loop is blocked, so the socket fills
        await writes
        assert await asyncio.gather(*readers) == list(range(100))


@pytest.mark.parametrize("trouble", ["lost datagrams", "no room for a socket", "as on Windows"])
async def test_polling_brings_what_no_datagram_does(sqlite_file, monkeypatch, trouble):
    if trouble == "lost datagrams":
        monkeypatch.setattr(socket.socket, "sendto", lambda *_: None)
    elif trouble == "no room for a socket":
        sqlite_file.path.with_name("objects.db-wake").touch()
    else:
        monkeypatch.setattr(wake_ups, "HAS_SOCKETS", False)
        monkeypatch.setattr(file, "HAS_FLOCK", False)
    async with two_clients(sqlite_file.url) as (here, there):
        q, other = await here.fifo_queue("q"), await there.fifo_queue("q")
        reader = await waiting(q, q.dequeue_many(40))
        await asyncio.gather(*(each.enqueue(n) for n in range(19) for each in (q, other)))
        await other.enqueue_many([19, 19])
        assert sorted(await reader) == sorted([*range(20)] * 2)
        await there.delete("q")
        with pytest.raises(aioflow.BrokenError, match="deleted"):
            await q.dequeue()


async def test_the_sockets_of_killed_processes_are_swept(sqlite_file, tmp_path, monkeypatch):
    folder = tmp_path / "objects.db-wake"
    async with two_clients(sqlite_file.url) as (here, there):
        await here.fifo_queue("q")
        [living] = os.listdir(folder)
        monkeypatch.chdir(folder)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as dead:
            dead.bind("dead")
        await there.fifo_queue("q")
        assert len(found := os.listdir(folder)) == 2 and living in found and "dead" not in found
    assert os.listdir(tmp_path) == ["objects.db"]


# The clock


def set_the_clocks(monkeypatch, wall, monotonic):
    monkeypatch.setattr(time, "time_ns", lambda: wall * 1000)
    monkeypatch.setattr(time, "monotonic_ns", lambda: monotonic * 1000)


def test_the_stored_time_follows_the_wall_clock_only_forwards(monkeypatch):
    reading = clock.Reading()
    for what, wall, monotonic, wanted in [
        ("a new file", 1000, 50, 1000),
        ("time passes", 1010, 60, 1010),
        ("no time passes", 1010, 60, 1011),
        ("the clock is set back", 20, 70, 1021),
        ("time passes again", 30, 80, 1031),
        ("the host restarts", 40, 5, 1032),
        ("the clock is set right", 2000, 15, 2000),
        ("it moves to a host that has been up for longer", 2010, 10**12, 2010),
        ("and then to one whose clock is behind", 2005, 10**13, 10_002_010),
    ]:
        set_the_clocks(monkeypatch, wall, monotonic)
        reading = clock.unpacked(reading.next().packed())
        assert reading.time == wanted, what


async def test_a_dead_holders_elements_come_back_after_the_clock_steps_back(
    sqlite_file, monkeypatch
):
    async with aioflow.connect(sqlite_file.url, lease_ms=300) as doomed:
        q = await doomed.fifo_queue("q")
        await q.enqueue("held")
        await q.lease().__aenter__()
        await doomed._client.home.close()  # it says nothing more
    time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: time_ns() - 3600 * 10**9)
    async with aioflow.connect(sqlite_file.url) as backend:
        q = await backend.open("q")
        await until(q, leased=0)
        assert await drain(q) == ["held"]


@pytest.mark.parametrize("another_writes_first", [False, True])
async def test_a_newcomer_after_a_jump_of_the_clock_takes_nobody_for_dead(
    sqlite_file, monkeypatch, another_writes_first
):
    monkeypatch.setattr(link, "_SECONDS_TO_SHOW_LIFE", 2)  # however busy the machine is
    async with (
        two_clients(sqlite_file.url) as (holder, newcomer),
        two_clients(sqlite_file.url) as (another, _),
    ):
        q, other = await holder.fifo_queue("q"), await another.fifo_queue("other")
        await q.enqueue("held")
        async with q.lease():
            time_ns = time.time_ns
            monkeypatch.setattr(time, "time_ns", lambda: time_ns() + 2 * 3600 * 10**9)
            if another_writes_first:
                await other.enqueue(1)
            assert (await (await newcomer.open("q")).statistics()).leased == 1
        assert await drain(q) == []


async def test_the_first_writer_after_a_long_pause_wakes_everyone(
    sqlite_file, monkeypatch, no_polls
):
    async with two_clients(sqlite_file.url) as (holder, writer):
        await holder.fifo_queue("to delete")
        link_of(holder)._tidy_at = float("inf")
        q = await holder.fifo_queue("q")
        await q.size()
        machine, time_ns = q._flow_storage.session.machine, time.time_ns
        ticks = machine.seq
        monkeypatch.setattr(time, "time_ns", lambda: time_ns() + 2 * 3600 * 10**9)
        await writer.delete("to delete")  # it has opened nothing

        async def has_ticked():
            return machine.seq > ticks

        await eventually(has_ticked)

"""Real processes that are killed, stopped and forked, with a ledger. `-s` shows the counts.

AIOFLOW_KILL_ROUNDS sets how many faults each run has.
"""

import asyncio
import collections
import contextlib
import itertools
import os
import random
import signal

import pytest
import sqlite_programs as programs
from helpers import drain, eventually, until
from sqlite_files import link_of
from sqlite_programs import LEASE_MS, output_of, running

import aioflow

pytestmark = pytest.mark.real_time
ROUNDS = int(os.environ.get("AIOFLOW_KILL_ROUNDS", 12))
ROLES = programs.produce, programs.produce_through_forks, programs.consume, programs.consume


def read_ledger(path):
    ledger = collections.defaultdict(collections.Counter)
    for line in path.read_text().splitlines():
        what, _, name = line.partition(" ")
        ledger[what][name] += 1
    return ledger


@pytest.mark.parametrize("synchronous", ["full", "normal"])
@pytest.mark.slow
async def test_no_acknowledged_write_is_lost(sqlite_file, tmp_path, synchronous):
    url, path = f"{sqlite_file.url}?synchronous={synchronous}", tmp_path / "ledger"
    rng, names, processes, faults = random.Random(synchronous), itertools.count(), {}, []
    path.touch()

    async def start(place):
        program = running(ROLES[place], url, path, next(names))
        processes[place] = await stack.enter_async_context(program)

    async def progress():
        before = read_ledger(path)["acknowledged"].total()

        async def has_moved():
            await asyncio.sleep(0.05)
            return read_ledger(path)["acknowledged"].total() > before + 10

        await eventually(has_moved)

    async with contextlib.AsyncExitStack() as stack:
        for place in range(len(ROLES)):
            await start(place)
        for fault in itertools.islice(itertools.cycle(["kill", "stop", "kill", "all"]), ROUNDS):
            await progress()
            await asyncio.sleep(rng.random() / 10)
            faults.append(fault)
            places = list(processes) if fault == "all" else [rng.randrange(len(ROLES))]
            for place in places:
                assert processes[place].returncode is None, await processes[place].stderr.read()
                os.killpg(processes[place].pid, signal.SIGSTOP if fault == "stop" else 9)
            if fault == "stop":
                await asyncio.sleep(rng.uniform(0, 2 * LEASE_MS / 1000))
                os.killpg(processes[places[0]].pid, signal.SIGCONT)
                continue
            for place in places:
                await start(place)
        await progress()

    async with aioflow.connect(url, lease_ms=LEASE_MS) as backend:
        q = await backend.open("q")
        await until(q, leased=0, waiting_readers=0, waiting_writers=0)
        left, statistics = await drain(q), await q.statistics()
    ledger, left_names = read_ledger(path), collections.Counter(name for name, _ in left)
    print(collections.Counter(faults), {what: ledger[what].total() for what in ledger}, len(left))
    arrived = set(ledger["got"]) | set(left_names)
    assert set(ledger["wrote"]) <= arrived <= set(ledger["try"]) - set(ledger["failed"])
    assert max((ledger["acknowledged"] + left_names).values()) == 1
    assert statistics.total_in == statistics.total_out == len(arrived)
    assert not ledger["damaged"] and all(map(programs.is_whole, left))
    assert sqlite_file.is_sound()
    assert sqlite_file.rows("SELECT key FROM chunks EXCEPT SELECT key FROM uploads") == []


async def test_a_forked_child_keeps_what_it_writes_after_its_parent_has_left(sqlite_file):
    await output_of(programs.outlive_the_parent, sqlite_file.url)
    async with aioflow.connect(sqlite_file.url) as backend:
        assert await drain(await backend.open("q")) == ["parent", *range(11)]


async def test_a_forked_child_reads_an_inherited_queue_through_flat_map(sqlite_file):
    assert await output_of(programs.flat_map_in_a_child, sqlite_file.url) == ["tea cake"]


async def test_a_process_that_is_stopped_with_the_lock_takes_nobody_for_dead(
    sqlite_file, monkeypatch
):
    monkeypatch.setattr("aioflow._stored.sqlite.file.HAS_FLOCK", False)  # or this one would be next
    async with aioflow.connect(sqlite_file.url, lease_ms=LEASE_MS) as backend:
        q = await backend.fifo_queue("q")
        await q.enqueue("held")
        async with q.lease(), running(programs.stop_with_the_lock, sqlite_file.url) as stopped:
            assert await stopped.stdout.readline() == b"stopping\n"
            with pytest.raises(aioflow.BackendError, match="a process that was stopped") as caught:
                await q.enqueue("refused")
            assert type(caught.value) is aioflow.BackendError
            with link_of(backend)._file.in_use:  # the other one ticks many times first
                stopped.send_signal(signal.SIGCONT)
                assert await stopped.stdout.readline() == b"done\n"
        assert await drain(q) == []


async def test_many_processes_create_the_file_at_once(sqlite_file):
    async with contextlib.AsyncExitStack() as stack:
        blocks = [running(programs.create_and_write, sqlite_file.url, n) for n in range(8)]
        writers = [await stack.enter_async_context(block) for block in blocks]
        for writer in writers:
            await writer.stdout.readline()
        assert await asyncio.gather(*(w.communicate(b"\n") for w in writers)) == [(b"", b"")] * 8
    assert os.listdir(sqlite_file.path.parent) == [sqlite_file.path.name]
    async with aioflow.connect(sqlite_file.url) as backend:
        assert sorted(await drain(await backend.open("q"))) == list(range(8))


async def test_a_child_of_multiprocessing_acknowledges_its_last_read(sqlite_file):
    assert await output_of(programs.read_in_children, sqlite_file.url) == ["0 11"]

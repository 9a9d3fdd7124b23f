import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import json
import os
import pickle
import random
import struct
import uuid

import msgpack
import numpy as np
import pytest
from helpers import ROOT, drain, tracing_memory, until

import aioflow
from aioflow import BackendError, InvalidArgumentError
from aioflow._elements.user_types import UserTypes
from aioflow._stored import shared_memory
from aioflow._stored.codec import values as encoding

pytestmark = pytest.mark.real_time
VALUES = [
    None,
    [True, 1.5, -(2**63), 2**64 - 1, -(10**30), 1j],
    ("tuple", ["list", ()], b"\xff\0", "\udc80猫"),
    {"text": {1: 2, (1, "a"): None, b"k": {3, frozenset([4])}}},
    np.arange(600, dtype="int16").reshape(20, 30),
    [np.float32(1.5), np.array(2), np.zeros((0, 3)), np.array(["ab", "c"]), np.array([True])],
    np.array([["a", None]], object),
    np.array(["2020-01-02"], "datetime64[D]"),
]


async def open_all(backend, on_expire):
    return (
        await backend.fifo_queue("objects"),
        await backend.fifo_queue("typed", 4, ("float32", "int8"), ((300,), ())),
        await backend.barrier("join", {"x": "int64", "text": str}, {"x": (200,), "text": ()}),
        await backend.staging_map("map", ["int32", str], ordered=True, memory_limit=1000),
        await backend.broadcast_group(2, 7),
        await backend.staging_map("expiring", ttl_ms=2000, on_expire=on_expire),
    )


def load(server, version):
    lines = (ROOT / f"tests/data/redis-format-{version}.jsonl").read_text().splitlines()
    for command, key, *arguments in map(json.loads, lines):
        server.admin.execute_command(command, key, *map(bytes.fromhex, arguments))


async def test_format_2_opens_whole(server):
    load(server, 2)
    async with aioflow.connect(server.url, container="app/2", lease_ms=1000) as backend:
        jobs = await backend.fifo_queue("jobs", max_attempts=2, retry_after_ms=2000)
        async with jobs.writer(of=2, name="first"):  # it had finished, and counts once
            assert sorted(await jobs.dequeue_many(3)) == ["fresh", "leased", "resting"]
        assert not await jobs.is_closed()
        async with jobs.writer(of=2):
            pass
        assert [letter async for letter in jobs.dead_letters] == [
            (text * 2000, 2, "KeyError: 'stored'") for text in ("taken in", "buried")
        ]
        join = await backend.barrier("join", [int, int], remember_ms=1e14)
        await join.insert(0, "done", 9)
        assert await drain(join) == [(0, "done", (1, 2))]  # it was leased by a client long gone
        upgraded = await backend.fifo_queue("upgraded")
        assert await drain(upgraded) == ["from format 1"]


async def test_format_2_with_own_types_a_pipeline_and_members_opens_whole(server):
    size = enum.Enum("Size", {"LARGE": 2})
    order = dataclasses.make_dataclass("Order", ["size", "due", "number", "price"])
    load(server, "2-more")
    settings = {"container": "app/2", "lease_ms": 1000, "types": [order, size]}
    async with aioflow.connect(server.url, **settings) as backend:
        orders = await backend.open("orders")
        assert (await orders.statistics()).capacity == 5
        due = datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)
        assert await orders == order(size.LARGE, due, uuid.UUID(int=7), decimal.Decimal("1.50"))
        carried = await backend.fifo_queue("carried", 2)
        assert await carried.dequeue_many(3) == ["a", "b", "c"]  # a dead pipeline held them
        group = await backend.broadcast_group(2, "members")
        async with group.member(0) as first, group.member(1) as second:  # rank 0 had brought 100
            sums = await asyncio.gather(first.all_reduce(1, "step"), second.all_reduce(2, "step"))
        assert sums == [3, 3]


async def test_format_1_opens_whole(server):
    load(server, 1)
    reports = aioflow.FIFOQueue()
    async with aioflow.connect(server.url, container="app/1", lease_ms=1000) as backend:
        objects, typed, join, staging, group, _ = await open_all(backend, reports.enqueue_nowait)
        await until(objects, size=len(VALUES))  # two were leased by a client that is long gone
        assert repr(await objects.dequeue_many(len(VALUES))) == repr(VALUES)
        with pytest.raises(aioflow.BrokenError, match="ValueError: stored"):
            await objects
        await until(typed, waiting_writers=0)
        rows = await drain(typed)
        assert [(x[0], x[-1], n) for x, n in rows] == [
            (300 * n, 300 * n + 299, n) for n in (1, 2, 3)
        ]
        await join.insert_many("text", ["k", b"3"], ["one", "three"])
        _, keys, values = await join.take_many(3)
        assert (keys, values["text"].tolist()) == (["k", 2, b"3"], ["one", "two", "three"])
        assert values["x"].ravel().tolist() == list(range(600))
        await staging.stage(9, ["nine"], indices=[1])
        left = [(key, x.tolist(), text) async for key, (x, text) in staging]
        assert left == [(-1, [3], "minus"), (5, [1, 2], "five"), (9, [4], "nine")]
        assert (await group.recv("k")).tolist() == [0, 1, 2]
        assert await reports == aioflow.Expired("old", {0: 1}, ())


async def test_newer_format_is_refused_by_name(server):
    server.admin.hset("aioflow:{/jobs}:meta", mapping={"format": 4, "settings": "unknown"})
    async with aioflow.connect(server.url) as backend:
        with pytest.raises(BackendError, match="'jobs' is stored in format version 4"):
            await backend.fifo_queue("jobs")
    assert server.keys() == [b"aioflow:{/jobs}:meta"]


async def test_values_come_back_as_they_went(connect):
    q = await (await connect()).fifo_queue("q")
    grid = np.arange(6).reshape(2, 3)
    forms = [np.asfortranarray(grid), grid.astype(">i8"), np.repeat(grid, 2, 1)[:, ::2]]
    await q.enqueue_many(VALUES + forms)
    assert repr(await drain(q)) == repr(VALUES + [grid] * 3)


async def test_what_would_not_come_back_is_refused_at_the_write(connect):
    m, loop = await (await connect()).staging_map("m"), []
    loop.append(loop)
    pair = collections.namedtuple("Pair", "a b")(1, 2)
    for value in (
        object(),
        type("Day", (datetime.date,), {}).today(),
        pair,
        np.ma.array([1]),
        [msgpack.ExtType(0, b"")],
        loop,
    ):
        with pytest.raises(InvalidArgumentError, match=r"come back|nested"):
            await m.stage("k", value)
    for key in (1.5, None, (1,), 2**63, "x" * 70_000):
        with pytest.raises(InvalidArgumentError, match="key"):
            await m.stage(key, 1)
    assert await m.size() == 0


def framed(header):
    header = header if isinstance(header, bytes) else msgpack.packb(header)
    return struct.pack("<I", len(header)) + header


ARRAY = msgpack.ExtType(1, b"")
HOSTILE = {
    "pickle": pickle.dumps([1]),
    "empty": b"",
    "long list": framed(b"\xdd\x7f\xff\xff\xff"),
    "nested long lists": framed(b"\xdc\x0f\xff" * 1000 + bytes(2000)),
    "huge array": framed([ARRAY, "<f8", [10**9]]),
    "negative shape": framed([ARRAY, "<f8", [-1]]),
    "pointers": framed([ARRAY, "|O8", [1]]) + bytes(24),
    "huge text dtype": framed([ARRAY, "<U99999999", [1]]),
    "unknown tag": framed([msgpack.ExtType(99, b"")]),
}
PIECES = {name: [1, data] for name, data in HOSTILE.items()} | {
    "absent blob": [1, b"00.900", 0, 900_000_000],
    "absurd blob": [1, b"00.1", 0, 10**15],
}


@pytest.mark.parametrize("name", PIECES)
async def test_hostile_payload_is_an_error_that_allocates_little(server, name):
    async with aioflow.connect(server.url) as backend:
        q = await backend.fifo_queue("q")
        await q.enqueue_many(["replaced", "next"])
        [rows] = server.keys("*:rows")
        server.admin.zpopmin(rows)
        server.admin.zadd(rows, {msgpack.packb([0, PIECES[name]], use_bin_type=False): 0})
        with tracing_memory() as memory:
            for call in (q.dequeue_many(2), q.dequeue()):
                with pytest.raises(BackendError, match="corrupt"):
                    await call
            peak = memory()[1]
        assert peak < 1_000_000
        assert await q == "next"


def test_damaged_bytes_raise_or_decode_without_a_large_allocation():
    rng, refused = random.Random(0), 0
    whole = b"".join(encoding.encode("", VALUES, UserTypes()))
    with tracing_memory() as memory:
        for _ in range(2000):
            data = bytearray(whole)
            data[rng.randrange(300)] = rng.randrange(256)
            try:
                encoding.decode(bytes(data), UserTypes(), copy=True)
            except Exception:
                refused += 1
        assert refused > 500 and memory()[1] < 1_000_000


@pytest.mark.slow
async def test_600_mb_goes_through_and_2_gb_is_refused(connect):
    backend = await connect(lease_ms=60_000)
    q, m = (
        await backend.fifo_queue("q", dtypes="float64"),
        await backend.staging_map("m", "float64"),
    )
    huge = np.broadcast_to(0.0, (2**28,))
    for call in (q.enqueue(huge), m.stage("k", huge), q.enqueue_many([0.0] * 100_001)):
        with pytest.raises(aioflow.ResourceExhaustedError, match="limit"):
            await call
    array = np.arange(75_000_000, dtype="float64")
    await q.enqueue(array)
    assert np.array_equal(await q, array)


def test_only_the_senders_segment_is_mapped(tmp_path):
    with (tmp_path / "file").open("w+b") as file, pytest.raises(OSError, match="segment"):
        shared_memory.attach(b"%d %d token" % (os.getpid(), file.fileno()))


@pytest.mark.parametrize("obstacle", ["another host", "cannot map"])
async def test_broadcast_falls_back_to_the_server(connect, monkeypatch, obstacle):
    def refuse(address):
        raise PermissionError

    if obstacle == "another host":
        monkeypatch.setattr(shared_memory, "host", iter("abc").__next__)
    monkeypatch.setattr(shared_memory, "attach", refuse)
    groups = [await (await connect()).broadcast_group(3, "g") for _ in range(3)]
    value = np.arange(700_000)
    for got in await asyncio.gather(groups[0].send(value, 0), *(g.recv(0) for g in groups[1:])):
        assert np.array_equal(got, value)

"""An object moves to format 3 with the first thing that 0.2 cannot read, and no sooner."""

import asyncio
import contextlib
import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pydantic
import pytest
from helpers import ROOT, drain, waiting
from released import released
from servers import Proxy
from value_samples import TYPES, Box, Marked, Slotted, StringDType, described, having, parsed

import aioflow

pytestmark = pytest.mark.real_time
URL = parsed(pydantic.HttpUrl, "https://example.com/")
LARGE = [URL, np.arange(100_000)]
OLD_STYLE = [
    bytearray(b"\0a"),
    bytearray(),
    np.str_("a"),
    np.bytes_(b"a"),
    parsed(datetime, "2026-01-01T00:00:00Z"),
    Box[int](1),
    having(Slotted(1), mark=2),
    having(Marked(1), mark=2),
]
STORED = [
    parsed(pydantic.PostgresDsn, "postgres://a:b@one:1,two/db"),
    [bytearray(b"a\0"), np.bytes_(b"a\0"), np.str_("猫\0"), np.longlong(-1), np.ulonglong(1)],
    np.arange(3, dtype="int16").view(np.memmap),
    np.array(["a", None], StringDType(na_object=None) if StringDType else object),
    having(Slotted(1), mark=np.float32(2)),
    having(Marked(1), mark=2),
]


@pytest.fixture
async def old(server):
    async with released("0.2").connect(server.url, lease_ms=300, types=TYPES) as backend:
        yield backend


@pytest.fixture
async def new(server):
    async with aioflow.connect(server.url, lease_ms=1000, types=TYPES) as backend:
        yield backend


async def fails(*calls):
    for call in calls:
        with pytest.raises(released("0.2").BackendError) as caught:
            await call
        assert "corrupt" not in str(caught.value)


async def bury(q, value):
    await q.enqueue(value)
    with contextlib.suppress(KeyError):
        async with q.lease():
            raise KeyError("bad")
    await q.size()


@pytest.mark.parametrize("value", OLD_STYLE, ids=lambda value: type(value).__name__)
async def test_old_style_values_are_shared_in_every_kind(old, new, value):
    async def open_all(backend):
        return (
            await backend.fifo_queue("q"),
            await backend.barrier("b", [object]),
            await backend.staging_map("m"),
            await backend.broadcast_group(2, "g"),
        )

    (q, b, m, g), (old_q, old_b, old_m, old_g) = await open_all(new), await open_all(old)
    await q.enqueue(value)
    await b.insert(0, "k", value)
    await m.stage("k", value)
    assert await old_q.dequeue() == value
    assert (await old_b.take_many(1)).values[0][0] == value
    assert await old_m.unstage("k") == value
    assert await asyncio.gather(g.send(value, "k"), old_g.recv("k")) == [value, value]
    assert len(await old.list()) == 4


@pytest.mark.parametrize(
    "value",
    [URL, LARGE, bytearray(2), np.str_("a\0"), np.bytes_(b"a\0"), having(Slotted(1), mark=URL)],
    ids=lambda value: type(value).__name__,
)
async def test_a_queue_moves_and_its_old_clients_remove_nothing(old, new, value):
    q, old_q = await new.fifo_queue("q"), await old.fifo_queue("q")
    read = await waiting(q, old_q.dequeue())
    await q.enqueue(value)
    await fails(read, old_q.dequeue(), old_q.enqueue(1), old_q.close())
    for call in (old.list(), old.open("q"), old.fifo_queue("q")):
        with pytest.raises(released("0.2").BackendError, match="format version 3"):
            await call
    assert described(await q.dequeue()) == described(value)
    assert await drain(q) == [] and len(await new.list()) == 1


@pytest.mark.parametrize("old_reader", ["comes later", "has read", "waits"])
async def test_dead_letters_move_with_their_queue(server, old, new, old_reader):
    q, old_q = [await each.fifo_queue("q", max_attempts=1) for each in (new, old)]
    reads = []
    if old_reader != "comes later":
        await bury(q, "plain")
        assert (await old_q.dead_letters.dequeue()).value == "plain"
        assert await old_q.dead_letters.size() == 0  # by now, the read is acknowledged
    if old_reader == "waits":
        reads.append(await waiting(q.dead_letters, old_q.dead_letters.dequeue()))
    await bury(q, URL)
    await fails(*reads, old_q.dead_letters.dequeue())
    assert (await q.dead_letters.dequeue()).value == URL

    await bury(q, [URL, "taken in"])
    assert await q.dead_letters.size() == 1
    await fails(old_q.dead_letters.dequeue())
    await bury(q, [URL, "buried"])
    command = sys.executable, "-m", "aioflow", "--url", server.url, "requeue", "q"
    assert await asyncio.to_thread(subprocess.check_output, command) == b"requeued 2\n"
    assert await q.dead_letters.size() == 0
    assert await drain(q) == [[URL, "taken in"], [URL, "buried"]]


@pytest.mark.parametrize(
    "settings",
    [
        {"ttl_ms": 1e9},
        {"unique_by": int},
        {"overflow": "drop_oldest"},
        {"retry_after_ms": [1, 2]},
        {},
    ],
    ids=lambda settings: next(iter(settings), "priority"),
)
async def test_a_queue_with_a_new_option_is_closed_to_old_clients(old, new, settings):
    q = await (new.fifo_queue if settings else new.priority_queue)("q", **settings)
    await q.enqueue(1)
    for call in (old.open("q"), old.fifo_queue("q"), old.delete("q")):
        with pytest.raises(released("0.2").BackendError, match="format version 3"):
            await call
    assert await drain(q) == [1]


async def test_a_delay_moves_a_queue(old, new):
    q, old_q = await new.fifo_queue("q"), await old.fifo_queue("q")
    read = await waiting(q, old_q.dequeue_many(2))
    await q.enqueue(1, delay_ms=0)
    await old_q.size()
    await q.enqueue(2, delay_ms=1)
    await fails(read, old_q.dequeue(), old_q.enqueue(3), old_q.close())
    assert sorted(await drain(q)) == [1, 2]


@pytest.mark.parametrize("what", ["queue", "dead letters"])
async def test_a_hold_limit_moves_a_queue_and_its_dead_letters(server, old, new, what):
    q, old_q = [await each.fifo_queue("q", max_attempts=1) for each in (new, old)]
    for value in ("a", "b"):
        await bury(q, value)
    await q.enqueue("c")
    async with (q if what == "queue" else q.dead_letters).lease(max_hold_ms=1e9):
        await fails(old_q.dequeue(), old_q.dead_letters.dequeue())
    command = sys.executable, "-m", "aioflow", "--url", server.url, "requeue", "q"
    await asyncio.to_thread(subprocess.check_output, command)
    assert await drain(q) == (["a", "b"] if what == "queue" else ["c", "b"])


@pytest.mark.parametrize("maker", ["old", "new"])
async def test_names_ages_and_plain_retries_move_nothing(server, old, new, maker):
    await (old if maker == "old" else new).fifo_queue("q", retry_after_ms=1)
    q, old_q = (
        await new.fifo_queue("q", retry_after_ms=[1, 1], overflow="wait"),
        await old.open("q"),
    )
    async with Proxy(server) as proxy:
        block = aioflow.connect(proxy.url, lease_ms=300, client_name="doomed")
        await q.enqueue_many([1, 2])
        await (await (await block.__aenter__()).open("q")).lease().__aenter__()
    assert sorted(await drain(old_q)) == [1, 2] and len(await old.list()) == 1
    await block.__aexit__(None, None, None)
    [calls] = server.keys("*:calls")
    assert not any(b"doomed" in call for call in server.admin.hvals(calls))


async def test_a_barrier_moves(old, new):
    b, old_b = [await each.barrier("b", [object, object]) for each in (new, old)]
    await old_b.insert(0, "k", 1)
    read = await waiting(b, old_b.take_many(1))
    await b.insert(1, "k", URL)
    await fails(read, old_b.take_many(1))
    assert [column[0] for column in (await b.take_many(1)).values] == [1, URL]


async def test_a_map_moves(old, new):
    m, old_m = [await each.staging_map("m") for each in (new, old)]
    read = await waiting(m, old_m.unstage("k"))
    await m.stage("k", URL)
    await fails(read, old_m.peek("k"), old_m.clear())
    assert await m.unstage("k") == URL


@pytest.mark.parametrize("value", [URL, LARGE], ids=["small", "large"])
async def test_a_group_moves(old, new, value):
    g, old_g = [await each.broadcast_group(2, "g") for each in (new, old)]
    read = await waiting(g, old_g.recv("k"))
    send = asyncio.create_task(g.send(value, "k"))
    await fails(read, old_g.recv("k"))
    assert described(await g.recv("k", timeout_ms=10_000)) == described(value)
    await send


async def test_a_group_moves_in_a_collective_round(old, new):
    g, old_g = [await each.broadcast_group(2, "g") for each in (new, old)]
    async with g.member(0) as first, g.member(1) as second:
        got = await asyncio.gather(first.all_gather(URL, "k"), second.all_gather(1, "k"))
    assert got == [[URL, 1]] * 2
    await fails(old_g.recv("k"))


@pytest.mark.skipif(not isinstance(pydantic.HttpUrl, type), reason="needs pydantic 2.10")
async def test_format_3_opens_whole(server):
    for line in (ROOT / "tests/data/redis-format-3.jsonl").read_text().splitlines():
        command, key, *arguments = json.loads(line)
        server.admin.execute_command(command, key, *map(bytes.fromhex, arguments))
    async with aioflow.connect(server.url, container="app/3", lease_ms=1000, types=TYPES) as new:
        jobs = await new.fifo_queue("jobs", max_attempts=2)
        assert described(await jobs.dequeue(timeout_ms=10_000)) == described(STORED)
        assert await jobs.dequeue(timeout_ms=10_000) == URL  # a client long gone had leased it
        await jobs.close()
        assert [letter async for letter in jobs.dead_letters] == [
            ([URL, text], 2, "KeyError: 'stored'") for text in ("taken in", "buried")
        ]
        join = await new.open("join")
        await join.insert(1, "k", 2)
        assert await drain(join) == [(0, "k", (URL, 2))]
        assert await (await new.open("map")).unstage("k") == bytearray(2)

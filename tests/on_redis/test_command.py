"""The `aioflow` command, as a subprocess against a real server."""

import asyncio
import contextlib
import dataclasses
import http.client
import json
import os
import re
import signal
import socket
import sys
import time

import numpy as np
import pydantic
import pytest
from helpers import drain, free_port
from prometheus_client.parser import text_string_to_metric_families
from value_samples import TYPES, Marked, Slotted, having, parsed

import aioflow

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]
NASTY = "\x1b[2J\x9b\n"


def hear_ctrl_c():
    """A background job inherits SIG_IGN."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def spawn_command(shared_server, aioflow_container):
    def start(*args, **variables):
        pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
        command = sys.executable, "-m", "aioflow", "--container", aioflow_container, *args
        env = os.environ | {"REDIS_URL": shared_server.url} | variables
        return asyncio.create_subprocess_exec(*command, env=env, preexec_fn=hear_ctrl_c, **pipes)

    return start


@pytest.fixture
def command(spawn_command):
    async def run(*args, fails=False):
        child = await spawn_command(*args)
        out, errors = (each.decode() for each in await child.communicate())
        assert bool(child.returncode) == fails and errors.count("\n") == fails, errors
        assert "\x1b" not in out + errors and "\x9b" not in out + errors
        return json.loads(out) if "--json" in args else out + errors

    return run


@dataclasses.dataclass
class Job:
    text: str


@pytest.mark.slow
async def test_looking_changes_nothing(connect, command):
    backend = await connect(types=[Job])
    q, rows = await backend.fifo_queue(NASTY), await backend.fifo_queue("rows", 99, "int64", (200,))
    barrier = await backend.barrier("b", {"x": "int32", "y": str})
    staging = await backend.staging_map("m")
    await q.enqueue_many([Job(NASTY), float("nan")])
    await rows.enqueue_many(np.arange(1000).reshape(5, 200))
    await staging.stage("k", [1])
    for component, key, value in (("x", "half", 1), ("x", 2, 2), ("y", 2, "two")):
        await barrier.insert(component, key, value)
    before = await backend.list()

    assert (await command("ls")).splitlines()[-1].split()[:4] == ["rows", "FIFOQueue", "5", "99"]
    assert [each["shared_name"] for each in await command("ls", "--json")] == [
        NASTY,
        "b",
        "m",
        "rows",
    ]
    assert (await command("peek", NASTY)).split() == ["value", repr(Job(NASTY)), "nan"]
    assert [r["value"][0] for r in await command("peek", "rows", "-n2", "--json")] == [0, 200]
    assert await command("peek", "m", "--json") == [{"key": "k", "value": [1]}]
    assert await command("peek", "b", "--json") == [{"key": 2, "value": {"x": 2, "y": "two"}}]
    half = {"key": "half", "value": {"x": 1}, "missing": ["y"]}
    assert await command("peek", "b", "--incomplete", "--json") == [half]
    assert await backend.list() == before


async def test_dead_letters_are_shown_requeued_and_guarded(
    connect, command, shared_server, aioflow_container
):
    backend = await connect()
    q = await backend.fifo_queue("q", max_attempts=1)
    values = ["taken in" * 500, "only buried"]

    async def kill(value):
        await q.enqueue(value)
        with contextlib.suppress(KeyError):
            async with q.lease():
                raise KeyError("bad")
        await q.size()

    await kill(values[0])
    async with aioflow.connect(shared_server.url, container=aioflow_container) as other:
        assert await (await other.open("q")).dead_letters.size() == 1
    await kill(values[1])
    letters = await command("peek", "q", "--dead", "--json")
    assert letters == [{"value": v, "attempts": 1, "reason": "KeyError: 'bad'"} for v in values]
    assert "--yes" in await command("delete", "q", fails=True)
    assert await command("requeue", "q") == "requeued 2\n"
    assert await q.dead_letters.size() == 0 and await drain(q) == values
    assert "closed" in await command("requeue", "q", fails=True)
    assert await command("delete", "q") == "deleted q\n" and await backend.list() == []


async def test_every_value_is_shown(connect, command):
    q = await (await connect(types=TYPES)).fifo_queue("q")
    digits, url = "1" + "0" * 5000, parsed(pydantic.HttpUrl, "http://host/")
    shown = [
        (10**5000, digits),
        ({10**5000: {10**5000}}, {digits: f"{{{digits}}}"}),
        (10**4000, 10**4000),
        ({1: "a", "2": "b"}, {"1": "a", "2": "b"}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ({float("nan"): "a", float("nan"): "b"}, [["nan", "a"], ["nan", "b"]]),
        ([np.str_("a\0"), np.bytes_(b"a\0")], ["a\0", repr(b"a\0")]),
        (having(Marked(1), _name=2), "Marked(x=1, y=0)"),
        (having(Slotted(1), mark=2), "Slotted(item=1)"),
        (url, f"pydantic.{type(url).__name__}('http://host/')"),
    ]
    await q.enqueue_many([*(value for value, _ in shown), np.zeros(2000, "datetime64[D]")])
    *got, days = (row["value"] for row in await command("peek", "q", "-n99", "--json"))
    assert got == [text for _, text in shown] and days.count("1970-01-01") == 2000
    assert (await command("peek", "q")).splitlines()[1] == digits[:197] + "..."


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
@pytest.mark.mostly_slow(quick_one_in=2)
async def test_what_the_outputs_encoding_lacks_is_escaped(connect, spawn_command, encoding):
    await (await (await connect()).fifo_queue("é猫")).enqueue("é猫")
    for args in (["ls"], ["watch", "--count=1"], ["peek", "é猫"], ["delete", "é猫", "--yes"]):
        child = await spawn_command(*args, PYTHONIOENCODING=encoding)
        out, errors = await child.communicate()
        assert "é猫".encode(encoding, "backslashreplace") in out and not errors


@pytest.mark.parametrize("url", ["nonsense", "redis://:secret@127.0.0.1:1?retry=1"])
async def test_a_bad_url_gets_the_whole_hint(command, url):
    line = await command("ls", "--url", url, fails=True)
    assert "redis://[[user]:password@]host[:port][/db], rediss://... or unix://path" in line


async def test_watch_shows_rates_until_ctrl_c(connect, spawn_command):
    q = await (await connect()).fifo_queue("q")
    child = await spawn_command("watch", "--interval", "0.1")
    while (line := (await child.stdout.readline()).split())[:1] != [b"q"] or line[-2] in (
        b"-",
        b"0.0",
    ):
        await q.enqueue(1)
    assert float(line[-2]) > 0 and line[-1] == b"0.0"
    child.send_signal(signal.SIGINT)
    assert (await child.communicate())[1].strip() == b"" and child.returncode == 130


@pytest.mark.parametrize(
    "args",
    [
        ["ls", "--url", "redis://user:secret@127.0.0.1:{port}"],
        ["ls", "--url", "http://:secret@127.0.0.1:{port}"],
        ["ls", "redis://:secret@127.0.0.1:{port}"],
        ["ls", "--url", "redis://127.0.0.1:{port}/secret@127.0.0.1"],
        ["peek", "missing"],
    ],
)
async def test_a_mistake_is_one_line_without_the_password(command, args):
    line = await command(*(arg.format(port=free_port()) for arg in args), fails=True)
    assert line.startswith("aioflow: ") and "secret" not in line
    assert ("%2F" in line) == ("/secret@" in args[-1])


async def test_retries_that_fall_due_with_no_client_are_shown(
    shared_server, aioflow_container, connect, command
):
    async with aioflow.connect(shared_server.url, container=aioflow_container) as backend:
        for name, pause in (("due", 200), ("not due", 1e9)):
            q = await backend.fifo_queue(name, None, "int64", (), retry_after_ms=pause)
            await q.enqueue_many(range(5))
            with contextlib.suppress(KeyError):
                async with q.lease(3):
                    raise KeyError
    await asyncio.sleep(0.2)
    assert [each["statistics"]["size"] for each in await command("ls", "--json")] == [5, 2]
    assert (await command("watch", "due", "--count", "1")).split("\n")[1].split()[2] == "5"
    for name, values in (("due", [0, 1, 2, 3]), ("not due", [3, 4])):
        assert [row["value"] for row in await command("peek", name, "-n4", "--json")] == values


async def test_ls_shows_what_is_delayed_and_how_old_the_backlog_is(connect, command):
    backend = await connect()
    plain, later = await backend.fifo_queue("plain"), await backend.fifo_queue("later")
    ranked, stale = (
        await backend.priority_queue("ranked"),
        await backend.fifo_queue("s", ttl_ms=2000),
    )
    await plain.enqueue("read")
    await ranked.enqueue(2)
    await stale.enqueue_many([1, 2])
    await later.enqueue("due", delay_ms=2100)
    await later.enqueue("far off", delay_ms=1e9)
    await asyncio.sleep(2.1)
    began = time.monotonic()
    await plain.enqueue("new")
    await ranked.enqueue(1)
    await plain.dequeue()
    await plain.size()
    listed = {each["shared_name"]: each for each in await command("ls", "--json")}
    took = time.monotonic() - began
    oldest = {name: each["oldest_seconds"] for name, each in listed.items()}
    assert oldest["ranked"] > 2.1 and oldest["s"] == 0
    assert 0 < oldest["plain"] < took + 1 and 0 < oldest["later"] < took + 1
    header, *rows = map(str.split, (await command("ls")).splitlines())
    shown = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert [shown["later"][column] for column in ("size", "delayed")] == ["1", "1"]
    assert int(shown["ranked"]["oldest"]) >= 2
    assert await command("peek", "ranked", "--json") == [{"value": 1}, {"value": 2}]


async def test_what_falls_due_or_expires_with_no_client_is_shown(
    shared_server, connect, command, aioflow_container
):
    async with aioflow.connect(shared_server.url, container=aioflow_container) as earlier:
        q = await earlier.priority_queue("q", ttl_ms=1500)
        await q.enqueue_many([1, 2])
        await q.enqueue(3, delay_ms=300)
        await q.enqueue(4, delay_ms=1e9)
        fifo = await earlier.fifo_queue("fifo")
        await fifo.enqueue(0, delay_ms=500)
        await fifo.enqueue(1)
    await asyncio.sleep(1.8)
    fifo, ranked = [each["statistics"] for each in await command("ls", "--json")]
    assert (fifo["size"], ranked["size"], ranked["delayed"], ranked["dropped"]) == (2, 0, 1, 3)
    assert await command("peek", "q", "--json") == []
    assert await command("peek", "fifo", "--json") == [{"value": 0}, {"value": 1}]


async def test_holders_are_named(connect, command):
    name = f"{NASTY} '%s' 猫\ud800"
    named, unnamed = await connect(client_name=name), await connect()
    q, other = await named.fifo_queue("q"), await unnamed.fifo_queue("q")
    await q.enqueue_many(range(5))
    assert await command("holders", "q") == "nobody\n"
    async with q.lease(2), q.lease():
        await asyncio.sleep(1)
        async with other.lease():
            first, second = await command("holders", "q", "--json")
            table = (await command("holders", "q")).splitlines()
    assert (first["client"], first["elements"]) == (name.replace("\ud800", r"\ud800"), 3)
    assert (second["client"], second["elements"]) == (f"{socket.gethostname()}:{os.getpid()}", 1)
    assert first["seconds"] >= second["seconds"] + 1
    assert len(table) == 3 and table[0].split() == ["client", "elements", "seconds"]
    await named.staging_map("m")
    assert "has no leases" in await command("holders", "m", fails=True)


@contextlib.asynccontextmanager
async def exporting(spawn_command, *args):
    """Give a function that scrapes, and returns the samples by their names and `name` labels."""
    child = await spawn_command(*args, "export", "--port", "0")
    try:
        host, port = re.search(
            r"on (.*), port (\d+)", (await child.stdout.readline()).decode()
        ).groups()
        assert host == "127.0.0.1"

        def scrape():
            with contextlib.closing(http.client.HTTPConnection(host, int(port))) as connection:
                connection.request("GET", "/metrics")
                response = connection.getresponse()
                if response.status != 200:
                    return response.status
                families = text_string_to_metric_families(response.read().decode())
                return {(s.name, s.labels["name"]): s.value for f in families for s in f.samples}

        yield lambda: asyncio.to_thread(scrape)
    finally:
        child.send_signal(signal.SIGINT)
        await child.communicate()
    assert child.returncode == 130


async def test_export_serves_the_present_state(connect, spawn_command, command):
    backend, name = await connect(), f'{NASTY}"}} 1'
    async with exporting(spawn_command) as scrape:
        assert await scrape() == {}
        q = await backend.priority_queue(name, 9)
        await backend.staging_map("m")
        await q.enqueue_many([1, 2])
        samples = await scrape()
    assert samples["aioflow_size", name] == samples["aioflow_in_total", name] == 2
    assert samples["aioflow_capacity", name] == 9 and samples["aioflow_oldest_seconds", name] > 0
    assert ("aioflow_memory_bytes", "m") in samples and ("aioflow_capacity", "m") not in samples
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert "cannot listen" in await command("export", "--port", port, fails=True)


@pytest.mark.slow
async def test_export_outlasts_an_outage(server, spawn_command):
    async with exporting(spawn_command, "--url", server.url) as scrape:
        server.kill()
        assert await scrape() == 503
        server.start()
        assert await scrape() == {}


@pytest.mark.slow
async def test_subscriptions_are_listed_shown_requeued_and_deleted(connect, command):
    topic = await (await connect(client_name="web 1")).topic("events")
    audit = topic.subscribe(9, name=NASTY, max_attempts=1)
    async with audit, topic.subscribe(2, "drop_oldest"), topic.subscribe(name="idle"):
        for value in ("bad", "x" * 2000, "held", "seen"):
            await topic.publish(value)
        with contextlib.suppress(KeyError):
            async with audit.lease():
                raise KeyError
        with contextlib.suppress(asyncio.CancelledError):
            async with audit.lease():
                raise asyncio.CancelledError
        await audit.size()
        await topic.publish("unseen")

        [listed] = await command("ls", "--json")
        sizes = [(s["name"], s["client"], s["statistics"]["size"]) for s in listed["subscriptions"]]
        assert sizes == [(NASTY, None, 4), ("idle", None, 5), (None, "web 1", 2)]
        assert listed["subscriptions"][0]["statistics"] == vars(await audit.statistics())
        lines = [line.split()[:4] for line in (await command("ls")).splitlines()]
        assert lines[1::2] == [
            ["events", "Topic", "5", "-"],
            ["events/idle", "Subscription", "5", "-"],
        ]
        assert "events/idle" in await command("watch", "--count", "1")

        of_audit = "events", "--subscription", NASTY
        shown = await command("peek", *of_audit, "--json")
        assert [row["value"] for row in shown] == ["x" * 2000, "held", "seen", "unseen"]
        assert len(await command("peek", *of_audit, "-n", "2", "--json")) == 2
        dead = {"value": "bad", "attempts": 1, "reason": "KeyError"}
        assert await command("peek", *of_audit, "--dead", "--json") == [dead]
        assert "give --subscription" in await command("peek", "events", fails=True)
        assert "no subscription" in await command("requeue", *of_audit[:2], "x", fails=True)
        async with audit.lease(2):
            [holder] = await command("holders", *of_audit, "--json")
            assert (holder["client"], holder["elements"]) == ("web 1", 2)
            assert await command("holders", *of_audit[:2], "idle") == "nobody\n"
        assert await command("requeue", *of_audit) == "requeued 1\n"
        assert await audit.dequeue_many(3) == ["seen", "unseen", "bad"]
        assert await audit.dead_letters.size() == 0

        for arguments in (["events"], [*of_audit[:2], "idle"]):
            assert "holds data" in await command("delete", *arguments, fails=True)
        await command("delete", *of_audit)
        assert await drain(audit) == []
        with pytest.raises(aioflow.NotFoundError):
            await topic.unsubscribe(NASTY)

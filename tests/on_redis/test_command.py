"""The `aioflow` command, as a subprocess against a real server."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import sys

import numpy as np
import pydantic
import pytest
from helpers import drain, free_port
from value_samples import TYPES, Marked, Slotted, having, parsed

import aioflow

pytestmark = pytest.mark.real_time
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

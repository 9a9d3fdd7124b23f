"""data/public_api.txt pins the names and arguments, and those that were released keep working."""

import inspect
import subprocess
import sys

import pytest
from api_listing import described, public_api, public_names
from helpers import ROOT
from released import COMMITS, released

import aioflow


def pinned(name):
    return (ROOT / "tests/data" / name).read_text().splitlines()


def test_names_and_signatures():
    assert public_api(aioflow) == pinned("public_api.txt")


def test_the_pinned_names_are_those_of_the_release():
    assert public_api(released("0.2")) == pinned("released_api_0.2.txt")


@pytest.mark.parametrize("version", COMMITS)
def test_released_names_and_arguments_are_still_there(version):
    def parts(line):
        name, _, rest = line.partition("(")
        arguments, _, kind = rest.rpartition(")")
        return name, (kind, arguments.split(", "))

    today = dict(map(parts, public_api(aioflow)))
    for name, (kind, arguments) in map(parts, pinned(f"released_api_{version}.txt")):
        assert today[name][0] == kind
        assert [each for each in today[name][1] if each in arguments] == arguments, name
        assert all("=" in each or each == "*" for each in set(today[name][1]) - set(arguments))


def test_public_classes_report_the_package_as_their_module():
    classes = [each for name in aioflow.__all__ if inspect.isclass(each := getattr(aioflow, name))]
    assert {each.__module__ for each in classes} == {"aioflow"}


async def subscription(backend):
    return (await backend.topic("x")).subscribe()


STORED = {
    "Backend": lambda backend: backend,
    "FIFOQueue": lambda backend: backend.fifo_queue("x"),
    "Barrier": lambda backend: backend.barrier("x", [int]),
    "StagingMap": lambda backend: backend.staging_map("x"),
    "BroadcastGroup": lambda backend: backend.broadcast_group(1, "x"),
    "Topic": lambda backend: backend.topic("x"),
    "Subscription": subscription,
}


@pytest.mark.real_time
@pytest.mark.parametrize("name", aioflow.abc.__all__)
async def test_objects_have_their_protocols_signatures(here, url, name):
    protocol, opened = getattr(aioflow.abc, name), STORED[name](here)
    cls = type(opened if opened is here else await opened)
    if url:
        assert public_names(cls) == public_names(protocol)
    for member in public_names(protocol):
        assert described("", getattr(cls, member)) == described("", getattr(protocol, member))


def test_in_process_use_loads_nothing_of_redis():
    code = (
        "import aioflow, sys; aioflow.connect(); assert not {'redis', 'msgpack'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_inferred_types():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/data/typed_samples.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

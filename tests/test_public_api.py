"""Released names and arguments must keep working: only ever add to data/public_api.txt."""

import inspect
import subprocess
import sys

from helpers import ROOT

import aioflow
import aioflow.abc
import aioflow.testing


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{inspect.Signature(bare)}{' async' * inspect.iscoroutinefunction(function)}"


def public_api():
    for module in (aioflow, aioflow.abc, aioflow.testing):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield f"{path} < {', '.join(base.__name__ for base in thing.__bases__)}"
                continue
            yield path if module is aioflow.abc else path + signature(thing)
            if inspect.isclass(thing) and module is not aioflow.testing:
                for member in (member for member in dir(thing) if not member.startswith("_")):
                    yield f"{path}.{member}{signature(getattr(thing, member))}"


def test_names_and_signatures():
    assert list(public_api()) == (ROOT / "tests/data/public_api.txt").read_text().splitlines()


def test_redis_objects_have_the_protocols_signatures():
    from aioflow._redis import backend

    for name in aioflow.abc.__all__:
        protocol = getattr(aioflow.abc, name)
        remote = getattr(backend, f"Redis{name.removeprefix('FIFO')}")
        members = [member for member in dir(protocol) if not member.startswith("_")]
        assert [member for member in dir(remote) if not member.startswith("_")] == members
        for member in members:
            assert signature(getattr(remote, member)) == signature(getattr(protocol, member))


def test_in_process_use_loads_nothing_of_redis():
    code = (
        "import aioflow, sys; aioflow.connect(); assert not {'redis', 'msgpack'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_inferred_types(tmp_path):
    (tmp_path / "sample.py").write_text("""
from typing import Any, assert_type
import aioflow, aioflow.abc

async def sample() -> None:
    texts = aioflow.FIFOQueue[str](8, name="texts")
    assert_type(await texts, str)
    assert_type(await texts.dequeue_many(2), list[str])
    await texts.enqueue(1)  # type: ignore[arg-type]
    async with texts.lease(2) as batch:
        assert_type(batch, list[str])
    rows = aioflow.FIFOQueue(8, "float32", (3,))
    assert_type(await rows.dequeue_many(2), Any)
    queue: aioflow.abc.FIFOQueue[str] = texts
    barrier: aioflow.abc.Barrier = aioflow.Barrier([int])
    staging: aioflow.abc.StagingMap = aioflow.StagingMap()
    group: aioflow.abc.BroadcastGroup = aioflow.BroadcastGroup(2)
    assert_type((await staging.statistics()).nbytes, int)
""")
    command = [sys.executable, "-m", "mypy", "--strict", "sample.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

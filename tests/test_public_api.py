"""data/public_api.txt pins the names and arguments, and those that were released keep working."""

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


def described(path, thing):
    return path + signature(thing) if callable(thing) else path


def public_api():
    for module in (aioflow, aioflow.abc, aioflow.metrics, aioflow.testing):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield f"{path} < {', '.join(base.__name__ for base in thing.__bases__)}"
                continue
            yield path if module is aioflow.abc else described(path, thing)
            if inspect.isclass(thing) and module is not aioflow.testing:
                for member in set(dir(thing)) - set(dir(tuple)):
                    if not member.startswith("_"):
                        yield described(f"{path}.{member}", getattr(thing, member))


def test_names_and_signatures():
    assert sorted(public_api()) == (ROOT / "tests/data/public_api.txt").read_text().splitlines()


def test_released_names_and_arguments_are_still_there():
    def parts(line):
        name, _, rest = line.partition("(")
        arguments, _, kind = rest.rpartition(")")
        return name, (kind, arguments.split(", "))

    today = dict(map(parts, public_api()))
    for line in (ROOT / "tests/data/released_api.txt").read_text().splitlines():
        name, (kind, arguments) = parts(line)
        assert today[name][0] == kind
        assert [each for each in today[name][1] if each in arguments] == arguments, name
        assert all("=" in each or each == "*" for each in set(today[name][1]) - set(arguments))


def test_public_classes_report_the_package_as_their_module():
    classes = [each for name in aioflow.__all__ if inspect.isclass(each := getattr(aioflow, name))]
    assert {each.__module__ for each in classes} == {"aioflow"}


def test_redis_objects_have_the_protocols_signatures():
    from aioflow._redis import backend

    for name in aioflow.abc.__all__:
        protocol = getattr(aioflow.abc, name)
        remote = getattr(backend, f"Redis{name.removeprefix('FIFO')}")
        members = [member for member in dir(protocol) if not member.startswith("_")]
        assert [member for member in dir(remote) if not member.startswith("_")] == members
        for member in members:
            assert described("", getattr(remote, member)) == described(
                "", getattr(protocol, member)
            )


def test_in_process_use_loads_nothing_of_redis():
    code = (
        "import aioflow, sys; aioflow.connect(); assert not {'redis', 'msgpack'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_inferred_types():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/data/typed_samples.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

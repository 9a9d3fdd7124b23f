"""The pytest plugin. It loads nothing, and adds nothing, until a suite uses aioflow."""

import sys
import uuid
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import pytest

_BEFORE = pytest.StashKey["weakref.WeakSet[Any]"]()
_of_earlier_tests: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _live() -> list[Any]:
    registry = sys.modules.get("aioflow._local.registry")
    return [] if registry is None else list(registry.live())


@pytest.fixture
def aioflow_container() -> Iterator[str]:
    """The name of a fresh container, whose shared objects are closed and forgotten afterwards."""
    from aioflow._local.registry import reset

    container = f"test-{uuid.uuid4().hex}"
    yield container
    reset(container)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Show a failing test's objects, but not the idle ones that earlier tests left alive."""
    report = (yield).get_result()
    objects = _live()
    if report.failed and objects:
        from aioflow.testing._diagnosis import describe_objects, has_waiters

        shown = [each for each in objects if each not in _of_earlier_tests or has_waiters(each)]
        if shown:
            section = "aioflow objects", describe_objects(shown)
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection(*section)
            else:
                report.sections.append(section)
    if report.when == "setup" and objects:
        item.stash[_BEFORE] = weakref.WeakSet(objects)
    elif report.when == "call":
        before = item.stash.get(_BEFORE, ())
        _of_earlier_tests.update(o for o in objects if o not in before and o._shared_name is None)

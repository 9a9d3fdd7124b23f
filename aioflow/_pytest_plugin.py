"""The pytest plugin. It loads nothing, and adds nothing, until a suite uses aioflow."""

import sys
import uuid
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import pytest

_before: "weakref.WeakKeyDictionary[object, weakref.WeakSet[Any]]" = weakref.WeakKeyDictionary()
"""The objects that were alive when a test began. pytest 6 has no `item.stash` to keep them in."""
_of_earlier_tests: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _live() -> list[Any]:
    tracking = sys.modules.get("aioflow._waiting.tracking")
    return [] if tracking is None else list(tracking.live())


@pytest.fixture
def aioflow_container() -> Iterator[str]:
    """The name of a fresh container, whose shared objects are closed and forgotten afterwards."""
    from aioflow._memory.registry import reset

    container = f"test-{uuid.uuid4().hex}"
    yield container
    reset(container)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Show a failing test's objects, but not the idle ones that earlier tests left alive."""
    report = (yield).get_result()
    objects = _live()
    if report.failed and objects:
        from aioflow.testing._diagnosis import describe_objects

        shown = [each for each in objects if each not in _of_earlier_tests or each.has_waiters()]
        if shown:
            section = "aioflow objects", describe_objects(shown)
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection(*section)
            else:
                report.sections.append(section)
    if report.when == "setup" and objects:
        _before[item] = weakref.WeakSet(objects)
    elif report.when == "call":
        before = _before.pop(item, ())
        made = (each for each in objects if each not in before)
        _of_earlier_tests.update(each for each in made if each.names.shared_name is None)

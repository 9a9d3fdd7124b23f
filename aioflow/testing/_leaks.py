"""Checking that a block leaves nothing behind."""

from contextlib import ContextDecorator
from typing import Any

from aioflow._waiting import tracking
from aioflow._waiting.rules import Rules
from aioflow.testing._diagnosis import describe_objects


class _LeakCheck(ContextDecorator):
    """A class, because `contextmanager` assigns to an exception, which a frozen one refuses."""

    def __init__(self) -> None:
        self._blocks: list[list[Rules[Any]]] = []

    def __enter__(self) -> None:
        self._blocks.append([])
        tracking.recorders.append(self._blocks[-1])

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        made = self._blocks.pop()
        tracking.recorders[:] = [other for other in tracking.recorders if other is not made]
        leaking = [each for each in made if each.leftovers() or each.has_waiters()]
        if leaking and error is None:
            raise AssertionError(f"left with waiters or unread data:\n{describe_objects(leaking)}")


def assert_no_leaks() -> _LeakCheck:
    """Fail if an object made in the block is left with waiters, elements or incomplete keys.

    Such objects are kept alive until the block ends, so that dropping one hides nothing. A block
    that raises is not checked.
    """
    return _LeakCheck()

"""The driver for the `_nowait` calls."""

from typing import TypeVar

from aioflow._base.errors import FlowError, WouldBlockError
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import NOT_YET, Caller

T = TypeVar("T")


class _NowaitCaller(Caller):
    may_wait = False

    def out_of_time(self, call: str, state: str) -> FlowError:
        return WouldBlockError(f"{call} would wait ({state})")


_CALLER = _NowaitCaller()


def run_now(operation: Waiter[T]) -> T:
    result: T = operation.go_ahead()
    if result is not NOT_YET:
        return result
    try:
        operation.enlist(_CALLER)
        operation.last_chance()
        return operation.commit()
    except BaseException:
        operation.withdraw()
        raise

"""The driver for the `_nowait` calls."""

from typing import TypeVar

from aioflow._base.errors import FlowError, WouldBlockError
from aioflow._waiting.seam import Caller, Operation

T = TypeVar("T")


class _NowaitCaller(Caller):
    may_wait = False

    def out_of_time(self, call: str, state: str) -> FlowError:
        return WouldBlockError(f"{call} would wait ({state})")


_CALLER = _NowaitCaller()


def run_now(operation: Operation[T]) -> T:
    try:
        operation.enlist(_CALLER)
        operation.last_chance()
        return operation.commit()
    except BaseException:
        operation.withdraw()
        raise

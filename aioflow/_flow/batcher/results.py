"""Turning what `fn` raises or returns as an error into one that is each caller's own."""

import asyncio
import copy
import threading
from collections import Counter
from typing import Any

from aioflow._base.exceptions import attributes_of, rebuild, set_attributes
from aioflow._workers.functions import ordinary
from aioflow._workers.worker import CannotWork, Stopped


def is_the_batchs_own(error: BaseException) -> bool:
    """Whether it only fails its batch, as even `SystemExit` does, and leaves its worker running."""
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is not threading.main_thread()
    return not isinstance(error, Stopped | asyncio.CancelledError | GeneratorExit)


def unwrapped(error: BaseException) -> BaseException:
    return error.error if isinstance(error, CannotWork) else error


def with_own_errors(results: list[Any]) -> list[Any]:
    """Make every exception an ordinary one, and copy each that goes to several callers."""
    if not any(issubclass(kind, BaseException) for kind in set(map(type, results))):
        return results
    uses = Counter(map(id, results))
    return [
        ordinary(each if uses[id(each)] == 1 else _copy(each))
        if isinstance(each, BaseException)
        else each
        for each in results
    ]


def _copy(error: BaseException) -> BaseException:
    """Return an equal exception, whose traceback and notes can grow without touching `error`."""
    args, attributes = error.args, attributes_of(error)
    if isinstance(error, BaseExceptionGroup):
        args = error.message, [_copy(member) for member in error.exceptions]
    if "__notes__" in attributes:
        attributes["__notes__"] = list(error.__notes__)
    try:
        twin = rebuild(type(error), args, {})
    except TypeError:  # a type from an extension module, which only it can make
        try:
            twin = copy.copy(error)
        except Exception:
            return error
    for name in ("args", "__cause__", "__context__", "__traceback__"):
        object.__setattr__(twin, name, getattr(error, name))  # a frozen class refuses `setattr`
    set_attributes(twin, attributes)
    return twin

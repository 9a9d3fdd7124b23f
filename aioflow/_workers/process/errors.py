"""Carrying an exception from a process to its parent, even one that cannot be pickled."""

import contextlib
import pickle
import traceback
from typing import Any, NamedTuple

from aioflow._base.exceptions import attributes_of, rebuild
from aioflow._workers.process.pickling import dumps


class RemoteTraceback(Exception):
    """The cause of an error from a process. Its text is the traceback there."""


class PackedError(NamedTuple):
    summary: str
    """Its class's name, and its text."""
    traceback: str
    pickled: bytes | None


def pack(error: BaseException) -> PackedError:
    summary = "".join(traceback.format_exception_only(error)).strip()
    return PackedError(summary, "".join(traceback.format_exception(error)), _pickled(error))


def unpack(packed: PackedError) -> BaseException:
    error: BaseException = RuntimeError(packed.summary)
    if packed.pickled is not None:
        with contextlib.suppress(Exception):  # its class may be unknown here
            error = pickle.loads(packed.pickled)
    cause = RemoteTraceback(f'\n"""\n{packed.traceback}"""')
    object.__setattr__(error, "__cause__", cause)  # a frozen class refuses `setattr`
    return error


def _pickled(error: BaseException) -> bytes | None:
    """Return a pickle that gives the same class and text back, if there is one."""
    for form in (error, _InParts(error)):
        with contextlib.suppress(Exception):
            data = dumps(form)
            copy = pickle.loads(data)
            if type(copy) is type(error) and _reads_the_same(copy, error, form is not error):
                return data
    return None


def _reads_the_same(copy: BaseException, error: BaseException, is_last_resort: bool) -> bool:
    text = str(copy)  # which raises if it needs an attribute that could not travel
    return is_last_resort or text == str(error)


class _InParts:
    """Pickles an exception as its class and attributes, since its constructor may not take `args`.

    A part that cannot be pickled goes as its `repr`.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        if isinstance(error, BaseExceptionGroup):
            args: tuple[Any, ...] = error.message, list(map(_Member, error.exceptions))
        else:
            args = tuple(map(sendable, error.args))
        attributes = {name: sendable(value) for name, value in attributes_of(error).items()}
        return rebuild, (type(error), args, attributes)


class _Member:
    """Pickles one of a group's exceptions by the same rules."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (pack(self._error),)


def sendable(value: Any) -> Any:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return repr(value)
    return value

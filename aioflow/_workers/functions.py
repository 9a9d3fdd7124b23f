"""What is wrapped around users' functions and errors. A process imports this, so it stays light."""

import contextvars
import inspect
import types
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError

_MOST_TYPES = 1000
_never_awaitable: set[type] = set()


def is_awaitable(value: object) -> bool:
    """As `inspect.isawaitable`, which takes as long as a small call."""
    kind = type(value)
    if kind in _never_awaitable:
        return False
    if kind is types.CoroutineType or inspect.isawaitable(value):
        return True
    if kind is not types.GeneratorType and len(_never_awaitable) < _MOST_TYPES:
        _never_awaitable.add(kind)
    return False


def discard(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()  # or it would warn that it was never awaited


def as_the_cause(error: BaseException) -> Exception:
    wrapper = RuntimeError(f"fn raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper


def ordinary(error: BaseException) -> Exception:
    """Wrap what would end an iteration, a task or a program if it were raised as it is."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return as_the_cause(error)


def call_in_own_context(fn: Callable[[Any], Any], argument: Any) -> Any:
    return contextvars.copy_context().run(fn, argument)


def call_for_truth(fn: Callable[..., Any], *values: Any) -> bool | Awaitable[bool]:
    result = fn(*values)
    return _awaited_truth(result) if is_awaitable(result) else bool(result)


async def _awaited_truth(awaitable: Awaitable[object]) -> bool:
    return bool(await awaitable)


def for_one_result(fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the `fn` of a `Batcher` or a `pipe`, made to refuse an async generator."""

    def call(argument: Any) -> Any:
        result = fn(argument)
        if type(result) is types.AsyncGeneratorType:
            raise _never_runs(result)
        return result

    if not callable(fn):
        raise InvalidArgumentError(f"fn must be callable; got {arguments.brief(fn)}")
    if arguments.is_async_generator(fn):
        raise _never_runs(fn)
    return fn if arguments.is_async(fn) else call


def _never_runs(what: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"fn gives an async generator ({arguments.brief(what)}), which would never run: "
        "return one result, such as a list, in place of yielding"
    )


def call_for_a_list(fn: Callable[..., Any], *values: Any) -> list[Any]:
    return list(iterable("what fn gave", fn(*values), "fn must give an iterable"))


def iterable(what: str, value: Any, complaint: str) -> Iterable[Any]:
    """Return something to iterate over, also for a value that has only a length and items."""
    arguments.refuse_table(what, value)
    if isinstance(value, Iterable):
        return value
    if hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__"):
        return _ByIndex(value)
    raise InvalidArgumentError(f"{complaint}; got {arguments.brief(value)}")


class _ByIndex:
    """A data set need not raise `IndexError` past its end, so `iter` would not do."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __iter__(self) -> Any:
        return (self._items[index] for index in range(len(self._items)))

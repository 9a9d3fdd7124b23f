"""Calling the `fn` of a `Batcher` or a `pipe`: on the loop if it is async, else in a thread."""

import asyncio
import inspect
import math
from collections.abc import Callable
from typing import Any

import anyio

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError


def ordinary(error: BaseException) -> Exception:
    """Wrap what would end an iteration or look like a cancellation if it were raised as it is."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapper = RuntimeError(f"fn raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper


def call_for_a_future(fn: Callable[[Any], Any], argument: Any) -> Any:
    """Call a function whose exception goes into a future."""
    try:
        return fn(argument)
    except (StopIteration, asyncio.CancelledError) as error:
        raise ordinary(error) from error


def is_our_cancellation(error: BaseException) -> bool:
    """Not by `task.cancelling()`: on Python 3.11 a failed TaskGroup leaves that raised for good."""
    cancelled = isinstance(error, asyncio.CancelledError)
    return cancelled and anyio.current_effective_deadline() == -math.inf


def _never_runs(what: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"fn gives an async generator ({arguments.brief(what)}), which would never run: "
        "return one result, such as a list, in place of yielding"
    )


class UserFunction:
    """Must be called inside an anyio cancel scope of ours, which alone cancels it."""

    def __init__(
        self, fn: Callable[[Any], Any], threads: int, is_async: bool | None = None
    ) -> None:
        if not callable(fn):
            raise InvalidArgumentError(f"fn must be callable; got {arguments.brief(fn)}")
        if arguments.is_async_generator(fn):
            raise _never_runs(fn)
        self._fn = fn
        self._is_async = arguments.is_async(fn) if is_async is None else is_async
        self._threads = threads
        self._limiter: anyio.CapacityLimiter | None = None

    async def __call__(self, argument: Any) -> Any:
        """Return `fn(argument)`. If this is cancelled, a thread runs on and its result is lost."""
        try:
            if self._is_async:
                return await self._fn(argument)
            # Its own limiter: anyio's default one is shared, and allows 40 threads.
            self._limiter = self._limiter or anyio.CapacityLimiter(self._threads)
            result = await anyio.to_thread.run_sync(
                call_for_a_future, self._fn, argument, abandon_on_cancel=True, limiter=self._limiter
            )
            if inspect.isasyncgen(result):
                raise _never_runs(result)
            return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError as error:
            if is_our_cancellation(error):
                raise
            raise ordinary(error) from error

"""What a step's `setup` makes for a thread or a process. The latter imports this: keep it light."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, Protocol

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._workers.functions import discard, is_awaitable


class Setup(NamedTuple):
    make: Callable[[], Any]
    on_failure: Callable[[BaseException], None]
    """Hears, on the loop, what a context manager raised after it was entered."""


class TakesResource(NamedTuple):
    """A function that each worker calls with its own resource first."""

    fn: Callable[[Any, Any], Any]


class Holder(Protocol):
    value: Any


def bound(
    fn: Callable[[Any], Any] | TakesResource, resource: Holder | None
) -> Callable[[Any], Any]:
    """Call this where the calls run, so that the last reference to the resource ends there."""
    if isinstance(fn, TakesResource):
        assert resource is not None
        return partial(fn.fn, resource.value)
    return fn


def needs_an_async_fn(what: object) -> str:
    return f"setup is async ({brief(what)}), so fn must be an `async def` function too"


class Resource:
    """Open and close it where the calls run."""

    value: Any

    def __init__(self, make: Callable[[], Any], context: Context) -> None:
        self._make, self._context = make, context
        self._manager: AbstractContextManager[Any] | None = None

    def open(self) -> None:
        made = self._context.run(self._make)
        if isinstance(made, AbstractContextManager):
            self.value = self._context.run(made.__enter__)
            self._manager = made
        elif isinstance(made, AbstractAsyncContextManager) or is_awaitable(made):
            discard(made)
            raise InvalidArgumentError(needs_an_async_fn(made))
        else:
            self.value = made

    def close(self) -> None:
        """It may be repeated, and may follow an `open` that failed."""
        manager, self._manager, self.value = self._manager, None, None
        if manager is not None:
            self._context.run(manager.__exit__, None, None, None)

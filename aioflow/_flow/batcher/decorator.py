"""`@batch`: a batcher that needs no block, for a function or for each instance of a class."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, Unpack, overload

from aioflow._base import arguments
from aioflow._base.errors import ClosedError, InvalidArgumentError
from aioflow._base.statistics import BatcherStatistics
from aioflow._base.variables import In, Out
from aioflow._flow.batcher.engine import Engine, Settings, Setup
from aioflow._flow.batcher.requests import DEFAULT_PRIORITY, Request
from aioflow._flow.batcher.streams import Done, Stream
from aioflow._flow.batcher.threads import deadline_check
from aioflow._waiting.place import Place
from aioflow._workers.locks import call_holding
from aioflow._workers.portal import Portal, PrivateLoop, running_loop, would_block_a_loop


class _LoopEndedError(ClosedError):
    pass


@functools.cache
def _private_loop(process: int) -> PrivateLoop:
    """For blocking calls while no loop uses the function. A forked child gets its own."""
    loop = PrivateLoop("aioflow batch", _LoopEndedError)
    loop.start()
    return loop


class _Home(Place):
    """An engine, and where it runs."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        engine.start()

    def is_active(self) -> bool:
        return not self.is_inherited and self.loop.is_running()

    def can_move(self) -> bool:
        abandoned = self.loop.is_closed() or self.is_inherited
        return abandoned or (not self.loop.is_running() and self.engine.workers.is_idle())


class _Engines:
    """One engine follows the function from loop to loop. Loops that run at once get one each."""

    def __init__(self, setup: Setup, fn: Callable[[Any], Any]) -> None:
        self.setup, self._fn = setup, fn
        self.homes: list[_Home] = []

    def here(self) -> Engine:
        return call_holding(_moving, self._engine_on, asyncio.get_running_loop())

    def _engine_on(self, loop: asyncio.AbstractEventLoop) -> Engine:
        home = next((each for each in self.homes if each.loop is loop), None)
        if home is None:
            old = next((each for each in self.homes if each.can_move()), None)
            home = _Home(old.engine if old else Engine(self.setup, self._fn, has_block=False))
            self.homes = [home, *(each for each in self.homes if each is not old)]
        home.thread = threading.get_ident()
        return home.engine


_moving = threading.RLock()
_LONGEST_PAUSE_SECONDS = 1.0
"""A loop that stands still for longer is taken to have stopped for good."""
_NOT_GIVEN = object()
_SIGNATURE = inspect.signature(lambda value, *, priority=0, timeout_ms=None: None)


class Batched(Generic[In, Out]):
    """What `@batch` makes of a function of a batch: a function of one row."""

    def __init__(self, fn: Any, engines: _Engines, instance: object = None) -> None:
        self._fn, self._engines = fn, engines
        self._instance = instance  # a call keeps it alive, as a bound method does
        self.__signature__ = _SIGNATURE

    async def _call(
        self,
        first: Any = _NOT_GIVEN,
        /,
        value: Any = _NOT_GIVEN,
        *,
        priority: float = 0,
        timeout_ms: float | None = None,
    ) -> Out:
        """As `Batcher.submit`. A method also takes its instance first, as any function does."""
        if (first is _NOT_GIVEN) is (value is _NOT_GIVEN):
            if first is _NOT_GIVEN or self._instance is not None or not _is_a_method(self._fn):
                raise TypeError(f"{self._engines.setup.names.label} takes one value")
            return await self.__get__(first)(value, priority=priority, timeout_ms=timeout_ms)
        if value is _NOT_GIVEN:
            value = first
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        homes = self._engines.homes
        if homes and (home := homes[0]).thread == threading.get_ident() and home.loop.is_running():
            engine = home.engine
        else:
            engine = self._engines.here()
        if engine.takes_bare_values and priority is DEFAULT_PRIORITY:
            request = Request(engine.requests, value)
        else:
            request = engine.request(value, priority)
        result: Out = await engine.driver.run(request, timeout)
        return result

    if TYPE_CHECKING:

        async def __call__(
            self, value: In, *, priority: float = 0, timeout_ms: float | None = None
        ) -> Out:
            """As `Batcher.submit`."""

    else:
        __call__ = _call

    def stream(
        self, value: In, *, priority: float = 0, timeout_ms: float | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[Out]]:
        """As `Batcher.stream`."""
        arguments.timeout(timeout_ms)
        return Stream(lambda: self._engines.here().request(value, priority, True), timeout_ms)

    def blocking(self, value: In, *, priority: float = 0, timeout_ms: float | None = None) -> Out:
        """The same call for a plain thread. It joins the batches of a loop that is running."""
        if running_loop() is not None:
            raise would_block_a_loop(f"{self._engines.setup.names.label}: a call")
        call = functools.partial(self.__call__, value, priority=priority)
        timeout, began = arguments.timeout(timeout_ms), time.monotonic()
        check_deadline = deadline_check(f"{self._engines.setup.names.label}: a call", timeout_ms)
        if home := next((each for each in self._engines.homes if each.is_active()), None):
            last_seen_running = began

            def check() -> None:
                nonlocal last_seen_running
                check_deadline()
                if home.is_active():
                    last_seen_running = time.monotonic()
                elif time.monotonic() - last_seen_running > _LONGEST_PAUSE_SECONDS:
                    raise _LoopEndedError

            portal = Portal(home.loop, _LoopEndedError, may_block_a_loop=False)
            with contextlib.suppress(_LoopEndedError):
                return portal.call(lambda: call(timeout_ms=timeout_ms), check=check)
            if timeout is not None:
                timeout_ms = 1000 * max(0, timeout - (time.monotonic() - began))
        loop = call_holding(_moving, _private_loop, os.getpid())
        return loop.call(lambda: call(timeout_ms=timeout_ms), check=check_deadline)

    def statistics_nowait(self) -> BatcherStatistics:
        """As `Batcher.statistics_nowait`, over all the loops that have used it."""
        each = [home.engine.requests.statistics() for home in self._engines.homes]
        counts = [f.name for f in dataclasses.fields(BatcherStatistics) if f.type is int]
        sums = {name: sum(getattr(one, name) for one in each) for name in counts}
        rows = sum(one.mean_batch_size * one.batches for one in each)
        mean, capacity = rows / max(1, sums["batches"]), self._engines.setup.limits.capacity
        return BatcherStatistics(capacity=capacity, closed=False, mean_batch_size=mean, **sums)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or self._instance is not None:
            return self
        fn, key = self._fn, (id(self), id(instance))
        if key not in _of_instances:
            try:
                ref = weakref.ref(instance, lambda _: _of_instances.pop(key, None))
            except TypeError:
                raise InvalidArgumentError(
                    f"@batch needs '__weakref__' in the __slots__ of {type(instance).__name__}"
                ) from None
            _of_instances.setdefault(
                key, _Engines(self._engines.setup, lambda rows: fn(ref(), rows))
            )
        return type(self)(fn, _of_instances[key], instance)


def _is_a_method(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind("self", "rows")
    except (TypeError, ValueError):
        return False
    return True


_of_instances: dict[tuple[int, int], _Engines] = {}
_Results = Awaitable[list[Out]] | list[Out]
_Steps = AsyncIterator[Sequence[Out | Done]] | Iterator[Sequence[Out | Done]]


class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[[list[In]], _Results[Out] | _Steps[Out]], /
    ) -> Batched[In, Out]: ...
    @overload
    def __call__(
        self, fn: Callable[[Any, list[In]], _Results[Out] | _Steps[Out]], /
    ) -> Batched[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[..., Any], /) -> Batched[Any, Any]: ...


def batch(
    *, max_batch_size: int, dtypes: Any = None, shapes: Any = None, **settings: Unpack[Settings]
) -> _Decorator:
    """Decorate a function or a method of a batch, so that it is called with one row at a time.

    It takes `Batcher`'s settings, needs no block, and leaves no task behind while it is idle. A
    method has a batcher for each instance. The `name` is the function's by default.
    """

    def decorate(fn: Any, /) -> Batched[Any, Any]:
        named: Settings = {"name": getattr(fn, "__qualname__", None), **settings}
        setup = Setup(fn, max_batch_size=max_batch_size, dtypes=dtypes, shapes=shapes, **named)
        batched: Batched[Any, Any] = Batched(fn, _Engines(setup, fn))
        functools.update_wrapper(batched, fn, updated=())
        del vars(batched)["__wrapped__"]  # or its signature would be that of a batch
        return batched

    return decorate

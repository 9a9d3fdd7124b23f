"""What the blocking twins share. A twin's method runs the front's own, through a `Runner`."""

import functools
import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from aioflow._base.statistics import S
from aioflow._objects.front import Front
from aioflow._objects.reading import Many, One, Reads
from aioflow._waiting.threads.runner import BlockingIterator, Runner
from aioflow._workers.portal import Portal, Start

P = ParamSpec("P")
R = TypeVar("R")


class Blocking:
    """`target` is a stored object's front, or an in-process one with drivers that block."""

    def __init__(self, target: Any, runner: Runner) -> None:
        self._target, self._flow_runner = target, runner


class BlockingReads(BlockingIterator[R]):
    """It keeps how its async iterator was made, so that a pipeline can make one for a task."""

    def __init__(
        self, runner: Runner, target: object, iterate: Callable[[Any], AsyncIterator[R]]
    ) -> None:
        super().__init__(runner, iterate(runner.current(target)))
        self.iterate, self._has_begun = iterate, False

    def __next__(self) -> R:
        self._has_begun = True
        return super().__next__()

    def holds_nothing(self) -> bool:
        """Ours never holds an element between reads. A subclass's may, once it has begun."""
        return isinstance(self.source, Reads) or not self._has_begun


def twin(
    method: Callable[Concatenate[Any, P], Awaitable[R]], *, waits: bool = True
) -> Callable[Concatenate[Any, P], R]:
    """Return the blocking form of an async method, with its signature and its docstring."""
    name, what = method.__name__, f"{method.__name__}()"

    @functools.wraps(method)
    def blocking(self: Blocking, /, *args: P.args, **options: P.kwargs) -> R:
        runner = self._flow_runner
        start: Start[R] = functools.partial(
            getattr(runner.current(self._target), name), *args, **options
        )
        return runner.call(start, what) if waits else runner.call_whole(start, what)

    return blocking


def iterator_twin(
    method: Callable[Concatenate[Any, P], AsyncIterator[R]],
) -> Callable[Concatenate[Any, P], Iterator[R]]:
    @functools.wraps(method)
    def blocking(self: Blocking, /, *args: P.args, **options: P.kwargs) -> Iterator[R]:
        iterate = operator.methodcaller(method.__name__, *args, **options)
        return BlockingReads(self._flow_runner, self._target, iterate)

    return blocking


class BlockingFront(Blocking, Generic[S]):
    close = twin(Front.close, waits=False)
    is_closed = twin(Front.is_closed)
    statistics = twin(Front[S].statistics)

    def __enter__(self) -> Self:
        self._flow_runner.call(self._target.__aenter__)
        return self

    __exit__ = twin(Front.__aexit__, waits=False)

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"


class BlockingWritable(Blocking):
    def writer(self, *, of: int = 1, name: str | None = None) -> AbstractContextManager[Self]:
        block = self._flow_runner.current(self._target).writer(of=of, name=name)
        return self._flow_runner.block(block, gives=lambda _: self)


class BlockingReadable(Blocking, Generic[One]):
    def __iter__(self) -> Iterator[One]:
        return BlockingReads(self._flow_runner, self._target, aiter)


class BlockingBorrowable(BlockingReadable[One], Generic[One, Many]):
    @overload
    def lease(
        self, n: None = None, *, timeout_ms: float | None = None, max_hold_ms: float | None = None
    ) -> AbstractContextManager[One]: ...
    @overload
    def lease(
        self, n: int, *, timeout_ms: float | None = None, max_hold_ms: float | None = None
    ) -> AbstractContextManager[Many]: ...
    def lease(
        self,
        n: int | None = None,
        *,
        timeout_ms: float | None = None,
        max_hold_ms: float | None = None,
    ) -> AbstractContextManager[Any]:
        # An override of `lease` may lack the newer argument.
        limit = {} if max_hold_ms is None else {"max_hold_ms": max_hold_ms}
        lease = self._flow_runner.current(self._target).lease(n, timeout_ms=timeout_ms, **limit)
        return self._flow_runner.block(lease, gives=lambda value: value, entry_waits=True)


def runner_of(thing: object) -> Runner | None:
    """Return the runner of a blocking twin, or of a wrapper as in `storage_of`."""
    runner = getattr(thing, "_flow_runner", None) if hasattr(thing, "__enter__") else None
    return runner if isinstance(runner, Runner) else None


def unblocked(source: object) -> tuple[object, Portal | None]:
    """Return the async object behind a blocking one, and the loop that it is tied to."""
    if runner := runner_of(source):
        return runner.home()
    if not isinstance(source, BlockingIterator):
        return source, None
    original, portal = source.runner.home()
    if isinstance(source.source, Reads) and source.source.terms.rows is None:
        return original, portal
    if isinstance(source, BlockingReads) and source.holds_nothing():
        return source.iterate(original), portal
    return source.source, portal

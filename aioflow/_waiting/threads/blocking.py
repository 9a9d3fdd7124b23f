"""The blocking twins of an object's async methods. Each runs the method itself to its end."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from aioflow._contract.statistics import S

P = ParamSpec("P")
R = TypeVar("R")
One = TypeVar("One")
Many = TypeVar("Many")


def _to_its_end(method: Callable[P, Awaitable[R]]) -> Callable[P, R]:
    def blocking(*args: P.args, **options: P.kwargs) -> R:
        try:
            method(*args, **options).send(None)  # type: ignore[attr-defined]
        except StopIteration as end:
            result: R = end.value
            return result
        raise AssertionError("a blocking call suspended")

    return blocking


class Runner:
    """Runs methods whose driver blocks, and which so never suspend. Subclasses use a loop."""

    def __init__(self, may_block_a_loop: bool = False) -> None:
        self.may_block_a_loop = may_block_a_loop

    def call(self, method: Callable[..., Awaitable[R]], *args: Any, **options: Any) -> R:
        return _to_its_end(method)(*args, **options)

    def current(self, method: Callable[P, R]) -> Callable[P, R]:
        """Return what stands for a method of the object now."""
        return method

    def attribute(self, target: Any, name: str) -> tuple[Any, "Runner"]:
        """Return another object that `target` leads to, and the runner for that one."""
        return getattr(target, name).__for_threads__(self.may_block_a_loop), self

    def home(self, target: Any) -> tuple[Any, "Runner | None"]:
        """Return the async object, and the runner of its loop if it is tied to one."""
        return target, None

    def twin(self, method: Callable[P, Awaitable[R]]) -> Callable[P, R]:
        return functools.wraps(method)(_to_its_end(method))

    def bound(self, method: Callable[P, Awaitable[R]]) -> Callable[P, R]:
        """As `twin`, for a method of something that lasts only for a block."""
        return functools.wraps(method)(functools.partial(self.call, method))

    def iterator(self, method: Callable[P, AsyncIterator[R]]) -> Callable[P, Iterator[R]]:
        @functools.wraps(method)
        def blocking(*args: P.args, **options: P.kwargs) -> Iterator[R]:
            return _Iterator(self, self.current(method)(*args, **options))

        return blocking


class _Iterator(Iterator[R]):
    def __init__(self, runner: Runner, source: AsyncIterator[R]) -> None:
        self._runner, self._source = runner, source

    def __home__(self) -> tuple[Any, Runner | None]:
        return self._source, self._runner.home(None)[1]

    def __next__(self) -> R:
        try:
            return self._runner.call(self._source.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None


class Block(AbstractContextManager[R]):
    """A plain `with` over an `async with`."""

    def __init__(
        self,
        runner: Runner,
        block: AbstractAsyncContextManager[Any],
        gives: Callable[[Any], R] | None = None,
    ) -> None:
        self._runner, self._block, self._gives = runner, block, gives

    def __enter__(self) -> R:
        value: R = self._runner.call(self._block.__aenter__)
        return value if self._gives is None else self._gives(value)

    def __exit__(self, *outcome: Any) -> None:
        self._runner.call(self._block.__aexit__, *outcome)


class BlockingObject(Generic[S]):
    """`target` is an in-process object with blocking drivers, or a handle on Redis."""

    def __init__(self, target: Any, runner: Runner) -> None:
        self._target, self._runner = target, runner
        self.is_closed: Callable[[], bool] = runner.twin(target.is_closed)
        self.statistics: Callable[[], S] = runner.twin(target.statistics)

    def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        self._runner.twin(self._target.close)(cancel_pending_enqueues, error=error)

    def __home__(self) -> tuple[Any, Runner | None]:
        return self._runner.home(self._target)

    def __enter__(self) -> Self:
        self._runner.twin(self._target.__aenter__)()
        return self

    def __exit__(self, *outcome: Any) -> None:
        self._runner.twin(self._target.__aexit__)(*outcome)

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"


class BlockingWritable:
    _target: Any
    _runner: Runner

    def writer(self, *, of: int = 1, name: str | None = None) -> AbstractContextManager[Self]:
        block = self._runner.current(self._target.writer)(of=of, name=name)
        return Block(self._runner, block, gives=lambda _: self)


class BlockingReadable(Generic[One]):
    _target: Any
    _runner: Runner

    def __iter__(self) -> Iterator[One]:
        return self._runner.iterator(self._target.__aiter__)()


class BlockingLeasable(BlockingReadable[One], Generic[One, Many]):
    @overload
    def lease(
        self, n: None = None, *, timeout_ms: float | None = None
    ) -> AbstractContextManager[One]: ...
    @overload
    def lease(self, n: int, *, timeout_ms: float | None = None) -> AbstractContextManager[Many]: ...
    def lease(
        self, n: int | None = None, *, timeout_ms: float | None = None
    ) -> AbstractContextManager[Any]:
        lease = self._runner.current(self._target.lease)(n, timeout_ms=timeout_ms)
        return Block(self._runner, lease)

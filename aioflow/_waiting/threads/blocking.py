"""The blocking twins of an object's async methods. Each runs the method itself to its end."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from aioflow._base.statistics import S
from aioflow._objects.iteration import Reads
from aioflow._waiting.threads.lock import StepLock
from aioflow._workers.blocks import Block, PlainWith
from aioflow._workers.portal import Portal, Start

P = ParamSpec("P")
R = TypeVar("R")
One = TypeVar("One")
Many = TypeVar("Many")


def to_its_end(start: Start[R]) -> R:
    """Run a coroutine that never suspends."""
    try:
        start().send(None)  # type: ignore[attr-defined]
    except StopIteration as end:
        result: R = end.value
        return result
    raise AssertionError("a blocking call suspended")


class Runner:
    """Runs an object's async methods for plain threads.

    What a call returns is passed on by plain Python calls alone, between which Ctrl-C cannot land.
    """

    def call(self, start: Start[R], what: str = "this call") -> R:
        raise NotImplementedError

    def call_whole(self, start: Start[R], what: str = "this call") -> R:
        """As `call`, for a method that changes the object without the help of a driver."""
        return self.call(start, what)

    def current(self, method: Callable[P, R]) -> Callable[P, R]:
        """Return what stands for a method of the object now."""
        return method

    def attribute(self, name: str) -> tuple[Any, "Runner"]:
        """Return another object that this one leads to, and the runner for that one."""
        raise NotImplementedError

    def home(self) -> tuple[Any, Portal | None]:
        """Return the async object, and the way into its loop if it is tied to one."""
        raise NotImplementedError

    def twin(self, method: Callable[P, Awaitable[R]], waits: bool = True) -> Callable[P, R]:
        call, what = self.call if waits else self.call_whole, f"{method.__name__}()"

        @functools.wraps(method)
        def blocking(*args: P.args, **options: P.kwargs) -> R:
            return call(partial(self.current(method), *args, **options), what)

        return blocking

    def bound(self, method: Callable[P, Awaitable[R]]) -> Callable[P, R]:
        """As `twin`, for a method of something that lasts only for a block."""

        @functools.wraps(method)
        def blocking(*args: P.args, **options: P.kwargs) -> R:
            return self.call(partial(method, *args, **options))

        return blocking

    def iterator(self, method: Callable[P, AsyncIterator[R]]) -> Callable[P, Iterator[R]]:
        @functools.wraps(method)
        def blocking(*args: P.args, **options: P.kwargs) -> Iterator[R]:
            return _Iterator(self, self.current(method)(*args, **options))

        return blocking

    def block(
        self,
        block: AbstractAsyncContextManager[Any],
        gives: Callable[[Any], R],
        entry_waits: bool = False,
    ) -> AbstractContextManager[R]:
        """Return a plain block, which gives what `gives` makes of the async one's value."""
        run_entry = self.call if entry_waits else self.call_whole
        return _PlainBlock(Block(block, run_entry, self.call_whole), gives)


class LocalRunner(Runner):
    """For an object in this process. Its drivers block, so its methods never suspend."""

    def __init__(self, original: Any, lock: StepLock, may_block_a_loop: bool) -> None:
        self._original, self._lock = original, lock
        self._may_block_a_loop = may_block_a_loop

    def call(self, start: Start[R], what: str = "this call") -> R:
        return to_its_end(start)

    def call_whole(self, start: Start[R], what: str = "this call") -> R:
        return self._lock.call_whole(lambda: to_its_end(start))

    def attribute(self, name: str) -> tuple[Any, Runner]:
        other = self._lock.call_whole(lambda: getattr(self._original, name))
        found: tuple[Any, Runner] = other.__for_threads__(self._may_block_a_loop)
        return found

    def home(self) -> tuple[Any, None]:
        return self._original, None


class PortalRunner(Runner):
    """For what lives on the loop of another thread."""

    def __init__(self, portal: Portal) -> None:
        self._portal = portal

    def call(self, start: Start[R], what: str = "this call") -> R:
        return self._portal.call(start, what)

    def home(self) -> tuple[None, Portal]:
        return None, self._portal


class _Iterator(Iterator[R]):
    def __init__(self, runner: Runner, source: AsyncIterator[R]) -> None:
        self._runner, self._source = runner, source

    def __home__(self) -> tuple[Any, Portal | None]:
        original, portal = self._runner.home()
        if isinstance(self._source, Reads) and self._source.terms.rows is None:
            return original, portal
        return self._source, portal

    def __next__(self) -> R:
        try:
            return self._runner.call(self._source.__anext__, "__anext__()")
        except StopAsyncIteration:
            raise StopIteration from None


class _PlainBlock(PlainWith, AbstractContextManager[R]):
    _block: Block[Any]

    def __init__(self, block: Block[Any], gives: Callable[[Any], R]) -> None:
        self._block, self._gives = block, gives

    def __enter__(self) -> R:
        return self._gives(self._block.enter())


class BlockingObject(Generic[S]):
    """`target` is an in-process object with blocking drivers, or a handle on Redis."""

    def __init__(self, target: Any, runner: Runner) -> None:
        self._target, self._runner = target, runner
        self.is_closed: Callable[[], bool] = runner.twin(target.is_closed)
        self.statistics: Callable[[], S] = runner.twin(target.statistics)

    def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        self._runner.twin(self._target.close, waits=False)(cancel_pending_enqueues, error=error)

    def __home__(self) -> tuple[Any, Portal | None]:
        return self._runner.home()

    def __enter__(self) -> Self:
        self._runner.twin(self._target.__aenter__)()
        return self

    def __exit__(self, *outcome: Any) -> None:
        self._runner.twin(self._target.__aexit__, waits=False)(*outcome)

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"


class BlockingWritable:
    _target: Any
    _runner: Runner

    def writer(self, *, of: int = 1, name: str | None = None) -> AbstractContextManager[Self]:
        block = self._runner.current(self._target.writer)(of=of, name=name)
        return self._runner.block(block, gives=lambda _: self)


class BlockingReadable(Generic[One]):
    _target: Any
    _runner: Runner

    def __iter__(self) -> Iterator[One]:
        return self._runner.iterator(self._target.__aiter__)()


class BlockingBorrowable(BlockingReadable[One], Generic[One, Many]):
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
        return self._runner.block(lease, gives=lambda value: value, entry_waits=True)

"""Running an object's async methods, blocks and iterators for a plain thread."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeVar

from aioflow._workers.blocks import Block, PlainWith
from aioflow._workers.portal import Portal, Start

R = TypeVar("R")


def to_its_end(start: Start[R]) -> R:
    """Run a coroutine that never suspends."""
    try:
        start().send(None)  # type: ignore[attr-defined]
    except StopIteration as end:
        result: R = end.value
        return result
    raise AssertionError("a blocking call suspended")


class Runner:
    """What a call returns is passed on by plain Python calls alone, so Ctrl-C cannot lose it."""

    def call(self, start: Start[R], what: str = "this call") -> R:
        raise NotImplementedError

    def call_whole(self, start: Start[R], what: str = "this call") -> R:
        """As `call`, for a method that changes the object without the help of a driver."""
        return self.call(start, what)

    def current(self, target: R) -> R:
        """Return what stands for the async object now."""
        return target

    def derive(self, other_of: Callable[[Any], Any]) -> tuple[Any, "Runner"]:
        """Return another object that this one leads to, and the runner for that one."""
        raise NotImplementedError

    def home(self) -> tuple[object, Portal | None]:
        """Return the object that tasks use, and the way into its loop if it is tied to one."""
        raise NotImplementedError

    def block(
        self,
        block: AbstractAsyncContextManager[Any],
        gives: Callable[[Any], R],
        entry_waits: bool = False,
    ) -> AbstractContextManager[R]:
        """Return a plain block, which gives what `gives` makes of the async one's value."""
        run_entry = self.call if entry_waits else self.call_whole
        return _PlainBlock(Block(block, run_entry, self.call_whole), gives)


class PortalRunner(Runner):
    """For what lives on the loop of another thread."""

    def __init__(self, portal: Portal) -> None:
        self._portal = portal

    def call(self, start: Start[R], what: str = "this call") -> R:
        return self._portal.call(start, what)

    def home(self) -> tuple[None, Portal]:
        return None, self._portal


class BlockingIterator(Iterator[R]):
    def __init__(self, runner: Runner, source: AsyncIterator[R]) -> None:
        self.runner, self.source = runner, source

    def __next__(self) -> R:
        try:
            return self.runner.call(self.source.__anext__, "__anext__()")
        except StopAsyncIteration:
            raise StopIteration from None


class _PlainBlock(PlainWith, AbstractContextManager[R]):
    _block: Block[Any]

    def __init__(self, block: Block[Any], gives: Callable[[Any], R]) -> None:
        self._block, self._gives = block, gives

    def __enter__(self) -> R:
        return self._gives(self._block.enter())

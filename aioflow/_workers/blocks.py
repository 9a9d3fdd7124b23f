"""A plain `with` over an `async with`. Its exit runs exactly once, whatever interrupts it."""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aioflow._workers.errands import in_the_background, put_off_ctrl_c
from aioflow._workers.locks import call_holding
from aioflow._workers.portal import Portal, PrivateLoop, Start, running_loop

T = TypeVar("T", covariant=True)
Run = Callable[[Start[Any]], Any]
"""Takes a coroutine to its end, and has no effect if it raises Ctrl-C."""


class BlockAbandoned(BaseException):
    """What a block is left with when it was interrupted or collected before its exit could run."""


class Block(Generic[T]):
    """One use of an async block. `is_open` changes where the block runs, together with it."""

    def __init__(
        self, block: AbstractAsyncContextManager[T], run_entry: Run, run_exit: Run
    ) -> None:
        self._block, self._run_entry, self._run_exit = block, run_entry, run_exit
        self.is_open = False
        self._is_abandoned = False

    def enter(self) -> T:
        self._is_abandoned = False  # by a mere look at `__exit__`, such as `hasattr` takes
        try:
            value: T = self._run_entry(self._enter)
        except BaseException:
            self.finish()
            raise
        return value

    def leave(self, error: BaseException | None) -> None:
        if self._is_abandoned or not self.is_open:
            return
        try:
            self._run_exit(functools.partial(self._leave, error))
        except BaseException:
            self.finish()
            raise

    def finish(self) -> None:
        """Leave the block now, unless that was done."""
        if self.is_open:
            self._run_exit(functools.partial(self._leave, BlockAbandoned()))

    def abandon(self) -> None:
        """Have a thread of ours leave the block. A finaliser must not wait, so it calls this."""
        self._is_abandoned = True
        if self.is_open:
            in_the_background(self.finish)

    async def _enter(self) -> T:
        value = await self._block.__aenter__()
        self.is_open = True
        return value

    async def _leave(self, error: BaseException | None) -> None:
        if not self.is_open:
            return
        self.is_open = False
        if error is None:
            await self._block.__aexit__(None, None, None)
        else:
            await self._block.__aexit__(type(error), error, error.__traceback__)


class LoopBlock(Block[T]):
    """A block on another thread's loop. In a forked child, leaving it does nothing."""

    def __init__(
        self, block: AbstractAsyncContextManager[T], portal: Portal, *, ends_at_exit: bool
    ) -> None:
        super().__init__(block, portal.call, portal.call)
        self.portal = portal
        self._is_released = False
        self._leaving = threading.RLock()
        """Or one thread could stop the loop while another waits for the exit."""
        if ends_at_exit:  # a finaliser would come too late in the interpreter's exit
            _to_end_at_exit[self] = None

    def leave(self, error: BaseException | None) -> None:
        if self.is_open and running_loop() is self.portal.loop:  # its own code has dropped it
            self.abandon()
        elif self.portal.process == os.getpid() and not self._is_abandoned:
            call_holding(self._leaving, self._leave_and_finish, error)

    def _leave_and_finish(self, error: BaseException | None) -> None:
        try:
            super().leave(error)
            self.finish()
        except KeyboardInterrupt:
            self.finish()
            raise

    def finish(self) -> None:
        if self.portal.process == os.getpid():
            call_holding(self._leaving, self._finish)

    def _finish(self) -> None:
        if self.is_open and not self.portal.loop.is_closed():
            super().finish()
        _to_end_at_exit.pop(self, None)
        self.release()
        self._is_released = True

    def abandon(self) -> None:
        self._is_abandoned = True
        if not self._is_released:
            in_the_background(self.finish)

    def release(self) -> None:
        """Give up the loop."""


class PrivateLoopBlock(LoopBlock[T]):
    """A block that owns its loop."""

    portal: PrivateLoop

    def enter(self) -> T:
        try:
            self.portal.start()
            return super().enter()
        except BaseException:
            self.finish()
            raise

    def release(self) -> None:
        self.portal.stop()


_to_end_at_exit: dict[LoopBlock[Any], None] = {}
_is_exiting = False


def end_this_thread_at_exit() -> None:
    """End a daemon thread quietly, if its block was left for it as the program exits."""
    if _is_exiting and threading.current_thread().daemon:
        raise SystemExit


@atexit.register
def _end_blocks() -> None:
    global _is_exiting
    _is_exiting = True
    for block in reversed(list(_to_end_at_exit)):
        block.finish()


class _Exit:
    """An `__exit__` that notices when a `with` statement never ran it to its end.

    Ctrl-C can land before the first line of a function, and the garbage collector can finalise a
    generator in any thread, at any moment. The statement looks `__exit__` up before it enters, and
    holds the only reference to what it gets. So a weak reference to that hears of both, and does
    so before the generator is finalised.
    """

    def __get__(self, owner: "PlainWith | None", kind: type | None = None) -> Callable[..., None]:
        if owner is None:
            return _leave
        block = _block_of(owner)
        if block is not None and block.is_open:  # no `with` statement, or one that will be refused
            return functools.partial(_leave, owner)

        def leave(*outcome: Any) -> None:
            _leave(owner, *outcome)
            try:
                watcher.detach()
            except KeyboardInterrupt:
                put_off_ctrl_c()

        token = functools.partial(leave)  # a traceback would keep the function itself alive
        watcher = weakref.finalize(token, _abandon, owner)
        watcher.atexit = False
        if (earlier := vars(owner).get("_exit_watcher")) is not None:
            earlier.detach()  # only the last look before the entry can be the statement's
        vars(owner)["_exit_watcher"] = watcher
        return token


class PlainWith:
    """Gives a class its `__exit__`. Its `__enter__` must set `_block`, and then enter that."""

    _block: Block[Any] | None = None

    if TYPE_CHECKING:

        def __exit__(
            self,
            kind: type[BaseException] | None,
            error: BaseException | None,
            traceback: TracebackType | None,
        ) -> None: ...

    else:
        __exit__ = _Exit()

    def _exit_with_no_open_block(self, error: BaseException | None) -> None:
        """For a class whose exit means something even then."""


def _block_of(owner: PlainWith) -> Block[Any] | None:
    return owner._block  # noqa: SLF001


def _leave(owner: PlainWith, kind: object, error: BaseException | None, traceback: object) -> None:
    block = _block_of(owner)
    if block is None or not block.is_open:
        owner._exit_with_no_open_block(error)  # noqa: SLF001
    if block is not None:
        block.leave(error)


def _abandon(owner: PlainWith) -> None:
    if (block := _block_of(owner)) is not None:
        block.abandon()

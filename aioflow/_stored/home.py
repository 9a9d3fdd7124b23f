"""The loop and the process that a `connect` block belongs to, and its tasks there."""

import asyncio
import contextlib
import os
import socket
import weakref
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from aioflow._base.errors import BackendError
from aioflow._workers.forks import after_fork
from aioflow._workers.portal import running_loop

T = TypeVar("T")


class MisplacedError(BackendError, RuntimeError):
    """An object is used in another process, or under another loop, than it was opened in."""


class Home:
    store_name = ""

    def __init__(self, grace: float) -> None:
        self.grace = grace
        """`lease_ms`, in seconds: how long client and store each bear the other's silence."""
        self.loop = asyncio.get_running_loop()
        self.closed = self.forked = False
        self.on_fork: list[Callable[[], None]] = []
        """Called in a child, whose ticks would pass for the parent's."""
        self._tasks: set[asyncio.Task[Any]] = set()
        _homes.add(self)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # Not `create_task`: an eager task would run in the middle of its spawner's step.
        task = asyncio.Task(work, loop=self.loop, name="aioflow client", context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self.closed:
            task.cancel()
        return task

    def is_at_home(self) -> bool:
        return not self.forked and running_loop() is self.loop

    def run_at_home(self, step: Callable[[], None]) -> None:
        """Take a step that must not be refused: now, or soon under the client's own loop."""
        if self.is_at_home():
            step()
        elif not self.forked and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(step)

    def require_home(self, label: str) -> None:
        if self.forked:
            raise MisplacedError(
                f"{label} was opened before a fork, and belongs to the parent process: call "
                "aioflow.connect() again in the child; nothing was changed"
            )
        if running_loop() is not self.loop:
            where = "runs in another thread" if self.loop.is_running() else "no longer runs"
            raise MisplacedError(
                f"{label} belongs to the event loop of its connect() block, which {where}: call "
                "aioflow.connect() under this loop, or hand the call to that one with "
                "asyncio.run_coroutine_threadsafe; nothing was changed"
            )

    def disconnected(self) -> BackendError:
        if self.forked:
            return MisplacedError("this call was made before a fork, and goes on in the parent")
        return BackendError(f"the connect() block for {self.store_name} has ended")

    async def close(self) -> None:
        self.closed = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def disown_socket(descriptor: int) -> None:
    """In a forked child, put a dead socket in place of the parent's.

    Closing it would not do: the child's copy of the loop would still read from that descriptor,
    and take it out of the epoll set that the two processes share.
    """
    dead, peer = socket.socketpair()
    with dead, peer, contextlib.suppress(OSError):
        os.dup2(dead.fileno(), descriptor, inheritable=False)


_homes: weakref.WeakSet[Home] = weakref.WeakSet()


def _after_fork() -> None:
    for home in _homes:
        home.closed = home.forked = True
        for callback in home.on_fork:
            callback()


after_fork(_after_fork)

"""What a plain `with connect(...)` gives: the same objects, with calls that block."""

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from aioflow import abc
from aioflow._base.errors import BackendError
from aioflow._memory.primitive import for_threads
from aioflow._objects.backend import ObjectInfo
from aioflow._objects.barrier import BlockingBarrier
from aioflow._objects.broadcast import BlockingBroadcastGroup
from aioflow._objects.front import Front
from aioflow._objects.queue import BlockingQueue
from aioflow._objects.staging_map import BlockingStagingMap
from aioflow._objects.topic import BlockingTopic
from aioflow._waiting.threads.runner import Runner, to_its_end
from aioflow._workers.blocks import PrivateLoopBlock
from aioflow._workers.errands import uninterrupted
from aioflow._workers.locks import call_holding
from aioflow._workers.portal import Portal, PrivateLoop, Start

P = ParamSpec("P")
R = TypeVar("R")
Connect = Callable[[], AbstractAsyncContextManager[abc.Backend]]

_BLOCKING: dict[str, Any] = {
    "Barrier": BlockingBarrier,
    "StagingMap": BlockingStagingMap,
    "BroadcastGroup": BlockingBroadcastGroup,
    "Topic": BlockingTopic,
}
"""By kind. The others are queues."""


class LocalClient:
    """Its objects are thread-safe, and need no loop."""

    def __init__(self, backend: abc.Backend) -> None:
        self._backend = backend
        self._ended = False

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        if self._ended:
            raise _block_has_ended()
        start = partial(getattr(self._backend, method), *args, **options)
        return uninterrupted(lambda: to_its_end(start))

    def open(self, method: str, *args: Any, **settings: Any) -> tuple[Any, Runner]:
        if method != "open":
            settings["thread_safe"] = True
        return for_threads(self.call(method, *args, **settings), may_block_a_loop=True)

    def close(self) -> None:
        self._ended = True


class StoredClient:
    """Runs an async client on a private loop. A forked child makes its own at its first call."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._locks: dict[int, threading.RLock] = {}
        self._ended = False
        self._start()

    def _start(self) -> None:
        loop = PrivateLoop("aioflow client", _block_has_ended)
        block = PrivateLoopBlock(self._connect(), loop, ends_at_exit=True)
        self._backend, self._block = block.enter(), block

    def loop(self) -> Portal:
        if self._ended:
            raise _block_has_ended()
        if self._block.portal.process != (process := os.getpid()):
            call_holding(self._locks.setdefault(process, threading.RLock()), self._start_in_a_child)
        return self._block.portal

    def _start_in_a_child(self) -> None:
        if self._block.portal.process != os.getpid():
            _inherited.append(self._block)
            self._start()
            self._acknowledge_before_exit()

    def _acknowledge_before_exit(self) -> None:
        """A child of `multiprocessing` may skip `atexit`, and its last read would come back.

        It does not leave the block, since its other threads may still be running.
        """

        def acknowledge() -> None:
            with contextlib.suppress(BackendError):  # the block has ended
                self.call("_send_what_is_owed")

        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, acknowledge, exitpriority=0)

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        loop = self.loop()
        return loop.call(partial(getattr(self._backend, method), *args, **options), f"{method}()")

    def open(self, method: str, *args: Any, **settings: Any) -> tuple[Any, Runner]:
        settings.pop("thread_safe", None)
        runner = _Reopening(self, lambda: self.call(method, *args, **settings))
        return runner.handle(), runner

    def close(self) -> None:
        self._ended = True
        self._block.leave(None)


_inherited: list[object] = []
"""A parent's clients. Collecting one would close a loop that the two processes share."""


def _block_has_ended() -> Exception:
    return BackendError("the `with connect()` block has ended: make this call inside one")


class _Reopening(Runner):
    """Runs one object's calls, and opens it afresh in a forked child."""

    def __init__(self, client: StoredClient, open_: Callable[[], Any]) -> None:
        self._client, self._open = client, open_
        self._opened: tuple[Portal | None, Any] = None, None

    def home(self) -> tuple[Any, Portal]:
        return self.handle(), self._client.loop()

    def handle(self) -> Any:
        loop = self._client.loop()
        if self._opened[0] is not loop:
            self._opened = loop, self._open()
        return self._opened[1]

    def call(self, start: Start[R], what: str = "this call") -> R:
        return self._client.loop().call(start, what)

    def current(self, target: R) -> R:
        """A group's member lasts only for its block, and is not opened again."""
        return self.handle() if isinstance(target, Front) else target

    def derive(self, other_of: Callable[[Any], Any]) -> tuple[Any, Runner]:
        async def look_up(handle: Any) -> Any:
            return other_of(handle)

        runner = _Reopening(self._client, lambda: self.call(partial(look_up, self.handle())))
        return runner.handle(), runner


def _factory(
    like: Callable[Concatenate[Any, P], Any], wrap: Callable[[Any, Runner], R]
) -> Callable[Concatenate["BlockingBackend", P], R]:
    def open_(self: "BlockingBackend", /, *args: P.args, **settings: P.kwargs) -> R:
        return wrap(*self._client.open(like.__name__, *args, **settings))

    open_.__name__ = like.__name__
    return open_


class BlockingBackend:
    """As `aioflow.abc.Backend`, for plain threads. Any number of them may use it."""

    def __init__(self, client: LocalClient | StoredClient) -> None:
        self._client = client

    fifo_queue = _factory(abc.Backend.fifo_queue, BlockingQueue[Any, Any])
    """Create or open a queue. Returns a `BlockingQueue`."""
    priority_queue = _factory(abc.Backend.priority_queue, BlockingQueue[Any, Any])
    """Create or open a priority queue. Returns a `BlockingQueue`."""
    barrier = _factory(abc.Backend.barrier, BlockingBarrier[Any, Any])
    """Create or open a barrier. Returns a `BlockingBarrier`."""
    staging_map = _factory(abc.Backend.staging_map, BlockingStagingMap[Any, Any])
    """Create or open a map. Returns a `BlockingStagingMap`."""
    broadcast_group = _factory(abc.Backend.broadcast_group, BlockingBroadcastGroup)
    """Create or open a group. Returns a `BlockingBroadcastGroup`."""
    topic = _factory(abc.Backend.topic, BlockingTopic[Any])
    """Create or open a topic. Returns a `BlockingTopic`."""

    def list(self) -> "builtins.list[ObjectInfo]":
        """Describe every object in the container, by name."""
        return [*self._client.call("list")]

    def open(self, shared_name: str) -> Any:
        """Open an existing object, with the settings that it has."""
        target, runner = self._client.open("open", shared_name)
        return _BLOCKING.get(target._flow_storage.settings.names.kind, BlockingQueue)(
            target, runner
        )

    def resize(self, shared_name: str, capacity: int | None) -> None:
        """Change an object's capacity, for every client."""
        self._client.call("resize", shared_name, capacity)

    def delete(self, shared_name: str) -> None:
        """Remove an object and its data."""
        self._client.call("delete", shared_name)

    def reset(self) -> None:
        """Cancel, close and forget every object in the container."""
        self._client.call("reset")

"""The servers behind one URL, and the loop and process that the connections to them belong to."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._stored.redis.connections import Address, Endpoint, disown
from aioflow._stored.redis.link import Link, Spawn
from aioflow._stored.redis.replies import Refusal
from aioflow._stored.redis.subscriber import Subscriber
from aioflow._workers.forks import after_fork
from aioflow._workers.portal import running_loop


class MisplacedError(BackendError, RuntimeError):
    """A handle is used in another process, or under another loop, than it was opened in."""


class Node:
    """One server, with at most three connections: for ticks, for payloads and for wake-ups."""

    def __init__(self, endpoint: Endpoint, spawn: Spawn, grace: float) -> None:
        self.endpoint, self.name = endpoint, endpoint.name
        self.control = Link(endpoint, spawn, max(1, grace / 3))
        self.bulk = Link(endpoint, spawn, max(1, grace))
        self.subscriber = Subscriber(endpoint, spawn, max(1, grace))

    def reconnect(self) -> None:
        self.control.outdated = self.bulk.outdated = True
        self.subscriber.reconnect()

    def refused(self, reply: Refusal) -> BackendError:
        if reply.code == "OOM":
            return self.full()
        return BackendError(f"{self.name} refused a command: {reply}")

    def full(self) -> BackendError:
        return BackendError(
            f"{self.name} is full (over its maxmemory), or evicted the upload; nothing was written"
        )


class Network:
    """One server, or the nodes of a cluster."""

    def __init__(self, url: str, grace: float, wait: float) -> None:
        self.grace = grace
        """`lease_ms`, in seconds: how long client and server each bear the other's silence."""
        self.loop = asyncio.get_running_loop()
        self.first_answer_by: float | None = self.loop.time() + wait
        """When to stop trying to connect. None once the server has answered."""
        self.cluster: list[Address] = []
        self.closed = self.forked = False
        self._tasks: set[asyncio.Task[None]] = set()
        self.seed = Node(Endpoint(url), self.spawn, grace)
        self._nodes = {self.seed.endpoint.address: self.seed}
        _networks.add(self)

    def node(self, address: Address) -> Node:
        seed = self.seed.endpoint
        address = address[0] or seed.address[0], address[1]
        if address not in self._nodes:
            self._nodes[address] = Node(Endpoint(seed.url, address), self.spawn, self.grace)
        return self._nodes[address]

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # Not `create_task`: an eager task would run in the middle of its spawner's step.
        task = asyncio.Task(work, loop=self.loop, name="aioflow redis", context=Context())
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
        return BackendError(f"the connect() block for {self.seed.name} has ended")

    async def close(self) -> None:
        self.closed = True
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def after_fork(self) -> None:
        """A tick from here would pass for the parent's, and one of the two would be dropped."""
        self.closed = self.forked = True
        for node in self._nodes.values():
            for part in (node.control, node.bulk, node.subscriber):
                disown(part.connection)


_networks: weakref.WeakSet[Network] = weakref.WeakSet()


def _after_fork() -> None:
    for network in _networks:
        network.after_fork()


after_fork(_after_fork)

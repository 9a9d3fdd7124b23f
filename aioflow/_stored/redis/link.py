"""One connection that sends jobs as a pipeline. Only its own task touches the socket."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from aioflow._stored.redis.connections import BROKEN, Command, Endpoint
from aioflow._stored.redis.replies import Refusal
from aioflow._stored.redis.watchdog import Silence, watchdog

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Sendable(Protocol):
    def commands(self) -> Sequence[Command]:
        """Called once the connection is ready, just before they are sent."""

    def answered(self, replies: list[Any]) -> None: ...

    def unanswered(self, error: Exception, since: float) -> None: ...


class Link:
    def __init__(self, endpoint: Endpoint, spawn: Spawn, timeout: float) -> None:
        self._spawn, self._timeout = spawn, timeout
        self.connection = endpoint.connection()
        self.outdated = False
        """Whether the next jobs need a new connection."""
        self._jobs: list[Sendable] = []
        self._sent: list[Sendable] = []
        self._work = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, job: Sendable) -> None:
        self._jobs.append(job)
        self._work.set()
        if self._task is None:
            self._task = self._spawn(self._run())
            self._task.add_done_callback(self._stopped)

    def _stopped(self, task: asyncio.Task[None]) -> None:
        """`asyncio.run` cancels this task along with the callers, who still need their answers."""
        cause = None if task.cancelled() else task.exception()
        jobs, self._sent, self._jobs, self._task = self._sent + self._jobs, [], [], None
        self.outdated = True
        for job in jobs:
            job.unanswered(
                ConnectionError(cause or "its task was cancelled"), task.get_loop().time()
            )

    async def _run(self) -> None:
        while True:
            try:
                async with watchdog(self._timeout) as silence:
                    while True:
                        if not self._jobs:
                            await asyncio.sleep(0)  # the callers just answered may add more
                        await self._work.wait()
                        self._work.clear()
                        await self._exchange(silence)
            except BROKEN as error:
                jobs, self._sent = self._sent, []
                for job in jobs:
                    job.unanswered(error, silence.since())
            finally:
                await self.connection.disconnect(nowait=True)

    async def _exchange(self, silence: Silence) -> None:
        connection = self.connection
        self._sent, self._jobs = self._jobs, []
        silence.begin()
        if self.outdated:
            self.outdated = False
            await connection.disconnect(nowait=True)
        if not connection.is_connected:
            await connection.connect()  # type: ignore[no-untyped-call,unused-ignore]
        batches = [job.commands() for job in self._sent]
        packed = connection.pack_commands([each for batch in batches for each in batch])
        await connection.send_packed_command(packed, check_health=False)
        answers: list[list[Any]] = []
        for batch in batches:
            answers.append([await self._reply() for _ in batch])
            silence.begin()  # the server is alive, however long the whole pipeline takes
        silence.end()
        self._sent.reverse()
        for replies in answers:
            self._sent.pop().answered(replies)

    async def _reply(self) -> Any:
        try:
            return await self.connection.read_response()
        except Refusal as refusal:
            return refusal

"""The connection on which a server wakes its clients."""

import asyncio
from collections.abc import Callable

from aioflow._stored.redis.connections import BROKEN, Command, Endpoint
from aioflow._stored.redis.link import Spawn

Listener = Callable[[bytes | None], None]
"""Gets each message, b"" once its subscription stands (it may have missed some), or None once
that has ended, after which it must subscribe again."""

_PAUSE_SECONDS = 0.05
"""So that a server that keeps refusing is not asked in a loop."""


class Subscriber:
    def __init__(self, endpoint: Endpoint, spawn: Spawn, timeout: float) -> None:
        self._spawn, self._timeout = spawn, timeout
        self.connection = endpoint.connection()
        self.trouble = ""
        self._listeners: dict[bytes, Listener] = {}
        self._changes: asyncio.Queue[Command] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None

    def subscribe(self, channel: bytes, listener: Listener) -> None:
        self._listeners[channel] = listener
        self._changes.put_nowait((b"SSUBSCRIBE", channel))
        if self._task is None:
            self._task = self._spawn(self._run())
            self._task.add_done_callback(self._stopped)

    def unsubscribe(self, channel: bytes) -> None:
        if self._listeners.pop(channel, None):
            self._changes.put_nowait((b"SUNSUBSCRIBE", channel))

    def reconnect(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _stopped(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.trouble = repr(error)
        task.get_loop().call_later(_PAUSE_SECONDS, self._start_afresh)

    def _start_afresh(self) -> None:
        listeners, self._listeners = self._listeners, {}
        self._task, self._changes = None, asyncio.Queue()
        for listener in listeners.values():
            listener(None)

    async def _run(self) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self.connection.connect()  # type: ignore[no-untyped-call,unused-ignore]
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._send())
                while True:
                    self._hear(*await self.connection.read_response())
        except* BROKEN as errors:
            self.trouble = str(errors.exceptions[0])
        finally:
            await self.connection.disconnect(nowait=True)

    def _hear(self, event: bytes, channel: bytes, message: bytes) -> None:
        if event == b"sunsubscribe":  # the slot has moved, unless this was asked for
            self._listeners.pop(channel, lambda _: None)(None)
        elif channel in self._listeners:
            self._listeners[channel](message if event == b"smessage" else b"")

    async def _send(self) -> None:
        while True:
            await self.connection.send_command(*await self._changes.get(), check_health=False)

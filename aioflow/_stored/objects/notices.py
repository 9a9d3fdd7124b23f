"""What the server asks of a group's member before its round can commit."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.objects.base import StoredObject

SMALL = 1 << 18
"""Values below this go to the server with their call, which saves two round trips."""


class Notices(contextlib.AbstractContextManager["Notices"]):
    """For a block, answers what the server asks of a member, one notice after another."""

    def __init__(
        self, stored: StoredObject, call: Call, answer: Callable[[Any], Awaitable[None]]
    ) -> None:
        self._stored, self._call, self._answer = stored, call, answer
        self._pending: deque[Any] = deque()
        self._task: asyncio.Task[None] | None = None
        call.on_notice = self._hear

    def _hear(self, notice: object) -> None:
        self._pending.append(notice)
        if self._task is None or self._task.done():
            self._task = self._stored.client.home.spawn(self._answer_each())

    async def _answer_each(self) -> None:
        try:
            while self._pending:
                await self._answer(self._pending.popleft())
        except Exception as error:
            if self._call.verdict is None:
                self._call.stop(Verdict(Code.ERROR, error))

    async def update(self, fields: Request, payload: Payload | None = None) -> None:
        request: Request = {"op": "update", "target": self._call.request["id"], **fields}
        call = Call(self._stored.session, self._call.what, request)
        if payload is not None:
            call.carry(payload)
        await self._stored.send(call, None)

    def __exit__(self, *error: object) -> None:
        self._call.on_notice = None
        if self._task is not None:
            self._task.cancel()
        del self._answer  # it refers to the value, and to this

"""Fetching and telling the reports of the keys that the server has dropped."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._objects.expiry import Expired, expired, report
from aioflow._stored.client.machine import Exchange
from aioflow._stored.client.messages import FollowUp
from aioflow._stored.client.session import Session
from aioflow._stored.codec.payloads import size_of
from aioflow._stored.codec.values import decode_key
from aioflow._stored.objects.kind import KeyedKind, Kind

_PER_TURN = 200
InBackground = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


class Reporter:
    def __init__(self, kind: Kind, session: Session, in_background: InBackground) -> None:
        self._kind, self._session, self._in_background = kind, session, in_background
        self._granted: deque[Exchange] = deque()
        self._unheard: list[Expired] = []
        """Without `on_expire`, the keys that one warning will name."""
        self._task: asyncio.Task[None] | None = None

    def take(self, reports: list[Exchange], more_are_coming: bool) -> None:
        kind = self._kind
        if not (reports or self._unheard) or not isinstance(kind, KeyedKind):
            return
        if kind.on_expire is not None:
            self._granted += reports
            if self._task is None or self._task.done():
                self._task = self._in_background(self._tell_each(kind))
        else:
            for each in reports:
                key, pieces = self._content(each)
                self._unheard.append(expired(key, kind.schema.names, dict.fromkeys(pieces)))
                self._session.follow_up(FollowUp.ACKNOWLEDGE, each)
        if not more_are_coming:
            unheard, self._unheard = self._unheard, []
            report(kind.label, None, unheard)

    def _content(self, granted: Exchange) -> tuple[Any, dict[int, Any]]:
        assert granted.verdict is not None
        key, pieces = granted.verdict.value
        return decode_key(key), {place: piece for place, piece in enumerate(pieces) if piece}

    async def _tell_each(self, kind: KeyedKind) -> None:
        while self._granted:
            granted = self._granted.popleft()
            try:
                ended = await self._fetch(kind, granted)
            except Exception as error:
                message = f"an expiry report of {kind.label} was lost"
                cause = error if isinstance(error, BackendError) else BackendError(repr(error))
                loop = self._session.network.loop
                loop.call_exception_handler({"message": message, "exception": cause})
            else:
                report(kind.label, kind.on_expire, [ended])
            finally:
                self._session.follow_up(FollowUp.ACKNOWLEDGE, granted)
            if len(self._granted) % _PER_TURN == 0:
                await asyncio.sleep(0)

    async def _fetch(self, kind: KeyedKind, granted: Exchange) -> Expired:
        key, by_place = self._content(granted)
        blobs, pieces = self._session.blobs, list(by_place.values())
        data = blobs.at_hand(pieces)
        data = await blobs.fetch(pieces) if data is None else data
        cells = kind.cells(list(by_place), data, list(map(size_of, pieces)))
        return expired(key, kind.schema.names, dict(zip(by_place, cells, strict=True)))

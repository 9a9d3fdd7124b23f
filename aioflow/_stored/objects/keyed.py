"""What barriers and maps share: each component is stored by itself, and keys may expire."""

import asyncio
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._objects.barrier import BarrierSettings
from aioflow._objects.expiry import Expired, expired, report
from aioflow._objects.map_settings import MapSettings
from aioflow._stored.client.machine import Exchange
from aioflow._stored.client.messages import Answer, FollowUp
from aioflow._stored.codec.payloads import Piece, separate, size_of
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import Bytes, decode_key, encode_key
from aioflow._stored.objects.base import StoredObject

_REPORTS_PER_TURN = 200


class KeyedObject(StoredObject):
    settings: BarrierSettings | MapSettings

    def prepare(self) -> None:
        self.schema = self.settings.schema
        self.rows = [Rows(self.label, [each], self.client.types) for each in self.schema.components]
        self._reports: deque[Exchange] = deque()
        self._unheard: list[Expired] = []
        """Without `on_expire`, the keys that one warning will name."""
        self._reporting: asyncio.Task[None] | None = None

    def cells(self, places: Sequence[int], data: Bytes, sizes: list[int]) -> list[Any]:
        parts = separate(data, sizes)
        return [self.rows[p].decode(part)[0] for p, part in zip(places, parts, strict=True)]

    async def discard(self, key: Hashable) -> bool:
        return bool(await self.change({"op": "discard", "key": encode_key(self.label, key)}))

    async def opened(self) -> None:
        hello = self.session.machine.hello
        if self.settings.options["on_expire"] is not None and not hello.get("listens"):
            hello["listens"] = True
            await self.change({"op": "hello", "listens": True})

    def must_stay(self, answer: Answer) -> bool:
        """Keys expire, and are reported, only while a client stays."""
        options = self.settings.options
        watches_keys = options["on_expire"] is not None or options["ttl_ms"] is not None
        may_have_keys = answer.has_keys or not answer.closed
        return (watches_keys and may_have_keys) or super().must_stay(answer)

    # The reports of the keys that the store has dropped

    def ticked(self, answer: Answer, reports: list[Exchange]) -> None:
        if reports and self.settings.options["on_expire"] is not None:
            self._reports += reports
            if self._reporting is None or self._reporting.done():
                self._reporting = self.in_background(self._tell_each())
        else:
            for each in reports:
                key, pieces = _content(each)
                self._unheard.append(expired(key, self.schema.names, dict.fromkeys(pieces)))
                self.session.follow_up(FollowUp.ACKNOWLEDGE, each)
        if self._unheard and answer.due_ms > 0:  # or else more are coming
            unheard, self._unheard = self._unheard, []
            report(self.label, None, unheard)
        super().ticked(answer, reports)

    async def _tell_each(self) -> None:
        while self._reports:
            granted = self._reports.popleft()
            try:
                ended = await self._fetch(granted)
            except Exception as error:
                message = f"an expiry report of {self.label} was lost"
                cause = error if isinstance(error, BackendError) else BackendError(repr(error))
                loop = self.client.home.loop
                loop.call_exception_handler({"message": message, "exception": cause})
            else:
                report(self.label, self.settings.options["on_expire"], [ended])
            finally:
                self.session.follow_up(FollowUp.ACKNOWLEDGE, granted)
            if len(self._reports) % _REPORTS_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _fetch(self, granted: Exchange) -> Expired:
        key, by_place = _content(granted)
        blobs, pieces = self.session.blobs, list(by_place.values())
        data = blobs.at_hand(pieces)
        data = await blobs.fetch(pieces) if data is None else data
        cells = self.cells(list(by_place), data, list(map(size_of, pieces)))
        return expired(key, self.schema.names, dict(zip(by_place, cells, strict=True)))


def _content(granted: Exchange) -> tuple[Hashable, dict[int, Piece]]:
    assert granted.verdict is not None
    key, pieces = granted.verdict.value
    return decode_key(key), {place: piece for place, piece in enumerate(pieces) if piece}

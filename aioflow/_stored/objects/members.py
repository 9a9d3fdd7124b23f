"""Holding a rank, and collective rounds. Each member combines all the values itself."""

import asyncio
import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import msgpack

from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._elements.user_types import UnreadableError
from aioflow._objects.broadcast import Contribution, other_result, rank_in_use
from aioflow._stored import shared_memory
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import FollowUp, Request
from aioflow._stored.codec.payloads import Payload, size_of, split
from aioflow._stored.codec.values import Bytes, decode, encode
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.notices import SMALL, Notices
from aioflow._stored.objects.reads import GRANT_ITSELF, Borrow
from aioflow._waiting.seam import LoanTerms

_RETRY_SECONDS = 0.05


class _Committed(NamedTuple):
    """A round whose result this member has yet to take."""

    given: tuple[str, Any]
    values: asyncio.Task[list[Bytes]]


class Seat:
    """A rank is a loan, so the store ends it if this client dies."""

    def __init__(
        self, stored: StoredObject, segments: shared_memory.Segments, loan: Borrow
    ) -> None:
        self._stored, self._segments, self.loan = stored, segments, loan
        self.id, self.rank = loan.request["id"], loan.request["rank"]
        self._committed: dict[Hashable, _Committed] = {}
        self._all_are_near = True
        """Whether they could share memory last time."""

    async def contribute(
        self, key: Hashable, request: Request, given: Contribution, timeout: float | None
    ) -> Any:
        stored, what = self._stored, (given.operation, given.facts)
        if key not in self._committed:
            call, mapped = await self._take_part(key, request, given, timeout)
            values = stored.in_background(self._fetch(call, mapped))
            values.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._committed[key] = _Committed(what, values)
        committed = self._committed[key]
        if committed.given != what:
            raise other_result(stored.label, key)
        await asyncio.wait([committed.values])  # a cancellation leaves it for the next call
        self._committed.pop(key, None)
        keeps_them = not given.facts
        try:
            by_rank = [
                decode(data, stored.client.types, copy=keeps_them)
                for data in committed.values.result()
            ]
        except UnreadableError as error:
            raise InvalidArgumentError(f"{stored.label}: a value cannot be read; {error}") from None
        return given.combine(by_rank)

    async def _take_part(
        self, key: Hashable, request: Request, given: Contribution, timeout: float | None
    ) -> tuple[Call, dict[bytes, memoryview]]:
        """Return once the round has committed. As for a write, that outranks a cancellation."""
        stored = self._stored
        mapped: dict[bytes, memoryview] = {}
        parts = encode(stored.label, given.value, stored.client.types)
        payload = Payload(stored.label, [(1, parts)])
        request["operation"], request["pieces"] = given.operation, []
        request["format"] = payload.format
        call = stored.write(f"{given.operation} of round {brief(key)}", request, None)

        async def answer(notice: list[Any]) -> None:
            if notice[0] == b"upload":
                self._all_are_near = False
                return await notices.update({}, payload)
            try:
                mapped.update({each: shared_memory.attach(each) for each in notice[1].split(b",")})
            except (OSError, ValueError):
                await notices.update({"host": False})
            else:
                await notices.update({"mapped": notice[1]})

        with contextlib.ExitStack() as in_use, Notices(stored, call, answer) as notices:
            if payload.nbytes >= SMALL and self._all_are_near and request["host"]:
                with contextlib.suppress(OSError):
                    segment = in_use.enter_context(self._segments.use(payload.nbytes))
                    await segment.fill(parts)
                    request["segment"] = segment.address
            if "segment" not in request:
                call.carry(payload)
            await stored.send(call, timeout)
        return call, mapped

    async def _fetch(self, call: Call, mapped: dict[bytes, memoryview]) -> list[Bytes]:
        """Return the encoded values, by rank. Each is in a segment, or is a piece."""
        session = self._stored.session
        assert call.verdict is not None
        try:
            gathered = session.keys.key(b"gathered")
            [packed] = await session.connection.fields(gathered, [b"%d" % call.verdict.value])
            sources = msgpack.unpackb(packed, raw=True)
            pieces = [source for source in sources if isinstance(source, list)]
            data = await session.blobs.fetch(pieces)
            fetched = iter(split(data, list(map(size_of, pieces))))
            return [next(fetched) if isinstance(each, list) else mapped[each] for each in sources]
        except (TypeError, ValueError):
            raise BackendError(f"{self._stored.label}: {call.what} lost its result") from None
        finally:
            session.follow_up(FollowUp.ACKNOWLEDGE, call)


class _Holder(NamedTuple):
    """The client that holds a rank. Its deadline would prove nothing, as an outage moves that."""

    client: bytes
    ticks: int
    renewals: int

    def has_lived_since(self, earlier: "_Holder") -> bool:
        """One tick, and one renewal, may have been on their way when it died."""
        if self.client != earlier.client:
            return True
        return self.ticks > earlier.ticks + 1 or self.renewals > earlier.renewals + 1


async def take_seat(stored: StoredObject, segments: shared_memory.Segments, rank: int) -> Seat:
    """While another client holds the rank, wait until that one proves alive, or is dropped."""
    first_seen: _Holder | None = None
    while True:
        request: Request = {"op": "member", "rank": rank}
        call = Borrow(stored, request, GRANT_ITSELF, LoanTerms(is_lease=True))
        call.what = "member()"
        await stored.driver.run(call, None)
        granted, held_by = call.value
        if granted:
            return Seat(stored, segments, call)
        holder = _Holder(*held_by)
        first_seen = first_seen or holder
        if holder.client == stored.session.machine.client or holder.has_lived_since(first_seen):
            raise rank_in_use(stored.label, rank)
        await asyncio.sleep(_RETRY_SECONDS)

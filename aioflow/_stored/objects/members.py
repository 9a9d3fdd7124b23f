"""Holding a rank on Redis, and collective rounds. Each member combines all the values itself."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

import msgpack

from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._elements.user_types import UnreadableError
from aioflow._objects.members import Contribution, GroupMember, other_result, rank_in_use
from aioflow._stored import shared_memory
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import FollowUp, Request
from aioflow._stored.codec.payloads import Payload, size_of, split
from aioflow._stored.codec.values import Bytes, decode, encode
from aioflow._stored.objects.notices import SMALL, Notices
from aioflow._stored.objects.reads import Borrow, Decoder
from aioflow._stored.objects.stored import Stored

_RETRY_SECONDS = 0.05


class _Committed(NamedTuple):
    """A round whose result this member has yet to take."""

    given: tuple[str, Any]
    values: asyncio.Task[list[Bytes]]


class Seat:
    def __init__(
        self, stored: Stored, segments: shared_memory.Segments, id: int, rank: int
    ) -> None:
        self._stored, self._segments = stored, segments
        self.id, self.rank = id, rank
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
                decode(data, stored.kind.types, copy=keeps_them)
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
        parts = encode(stored.label, given.value, stored.kind.types)
        payload = Payload(stored.label, [(1, parts)])
        request["operation"], request["pieces"] = given.operation, []
        request["format"] = payload.format
        call = stored.call(f"{given.operation} of round {brief(key)}", request, writes=True)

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

        with contextlib.ExitStack() as lent, Notices(stored, call, answer) as notices:
            if payload.nbytes >= SMALL and self._all_are_near and request["host"]:
                with contextlib.suppress(OSError):
                    segment = lent.enter_context(self._segments.use(payload.nbytes))
                    await segment.fill(parts)
                    request["segment"] = segment.address
            await stored.send(call, None if "segment" in request else payload, timeout)
        return call, mapped

    async def _fetch(self, call: Call, mapped: dict[bytes, memoryview]) -> list[Bytes]:
        """Return the encoded values, by rank. Each is in a segment, or is a piece."""
        session = self._stored.session
        assert call.verdict is not None
        try:
            gathered = b"%s%s:gathered" % (session.keys.prefix, session.keys.incarnation)
            [packed] = await session.route.request((b"HGET", gathered, call.verdict.value))
            sources = msgpack.unpackb(packed, raw=True)
            pieces = [source for source in sources if isinstance(source, list)]
            data = await session.blobs.fetch(pieces)
            fetched = iter(split(data, list(map(size_of, pieces))))
            return [next(fetched) if isinstance(each, list) else mapped[each] for each in sources]
        except (TypeError, ValueError):
            raise BackendError(f"{self._stored.label}: {call.what} lost its result") from None
        finally:
            session.follow_up(FollowUp.ACKNOWLEDGE, call)


class Membership(AbstractAsyncContextManager[GroupMember]):
    """The block of `member`. The rank is a loan, so the server ends it if this client dies."""

    def __init__(
        self,
        stored: Stored,
        segments: shared_memory.Segments,
        rank: int,
        seated: Callable[[Seat], GroupMember],
    ) -> None:
        self._stored, self._segments, self._rank, self._seated = stored, segments, rank, seated

    async def __aenter__(self) -> GroupMember:
        """While another client holds the rank, wait until that one ticks, or is dropped."""
        stored, first_deadline = self._stored, None
        decoder = Decoder(lambda grant: [], lambda grant, data, sizes: grant)
        while True:
            call = Borrow(stored, "member()", {"op": "member", "rank": self._rank}, decoder)
            self._loan: Borrow = await stored.driver.run(call, None)
            granted, deadline = self._loan.value
            if granted:
                return self._seated(Seat(stored, self._segments, call.request["id"], self._rank))
            first_deadline = first_deadline or deadline
            if deadline is True or float(deadline) > float(first_deadline):
                raise rank_in_use(stored.label, self._rank)
            await asyncio.sleep(_RETRY_SECONDS)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._loan.put_back(error if isinstance(error, Exception) else None)
        elif (confirmation := self._loan.acknowledge()) is not None:
            await confirmation

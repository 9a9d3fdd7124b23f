"""The stored broadcast group."""

import contextlib
from collections.abc import Awaitable, Hashable
from typing import Any

from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, FlowError
from aioflow._base.statistics import KeyedStatistics
from aioflow._objects import describing
from aioflow._objects.broadcast import (
    Contribution,
    GroupFront,
    GroupSettings,
    GroupStorage,
    Rounds,
    attendance,
    member_lost,
    round_failed,
)
from aioflow._objects.describing import Facts
from aioflow._stored import shared_memory
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.codec.values import Bytes, decode, decode_key, encode, encode_key
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.collectives import Seat
from aioflow._stored.objects.members import borrow_rank
from aioflow._stored.objects.notices import SMALL, Notices
from aioflow._stored.objects.reads import Decoder, Read
from aioflow._waiting.seam import Driver


class StoredGroup(StoredObject, GroupStorage):
    settings: GroupSettings
    settings_type, front_type, statistics_type = GroupSettings, GroupFront, KeyedStatistics

    def prepare(self) -> None:
        self.segments = shared_memory.Segments(keep_seconds=self.client.home.grace)

    def rounds(self, writing: Driver, reading: Driver) -> Rounds:
        return _Rounds(self, None)

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        if code is Code.LOST:
            return member_lost(self.label, detail[0], detail[1].decode("utf-8", "replace"))
        return round_failed(self.label, decode_key(request["key"]), detail.decode())

    def lateness(self, detail: object) -> str:
        if not isinstance(detail, list):
            return ""
        has_sender = None if detail[1] is False else bool(detail[1])
        return f" [{attendance(detail[0], self.settings.size, has_sender)}]"

    def session_ended(self, verdict: Verdict) -> None:
        super().session_ended(verdict)
        self.segments.close()


class _Recv(Read):
    """A grant is `[a piece, or false if it is in shared memory, facts, hint]`."""

    stored: StoredObject
    mapped: memoryview | None = None
    _in_memory_only: Any = None

    def decide(self, verdict: Verdict) -> None:
        if verdict.code is Code.OK and not verdict.value[0]:
            self._in_memory_only = verdict.value
        super().decide(verdict)
        if self.cancelled:
            self._keep_share()

    def withdraw(self) -> None:
        super().withdraw()
        self._keep_share()

    def _keep_share(self) -> None:
        """Store the share of a cancelled receiver, which exists only in its own memory."""
        grant, self._in_memory_only = self._in_memory_only, None
        if grant is not None and self.mapped is not None:
            self.stored.in_background(self._give_back(grant, self.mapped))

    async def _give_back(self, grant: list[Any], data: memoryview) -> None:
        stored, key = self.stored, self.request["key"]
        request: Request = {"op": "give_back", "key": key, "facts": grant[1], "hint": grant[2]}
        try:
            payload = Payload(stored.label, [(1, [data])])
            await stored.send(stored.write("recv()", request, payload), None)
        except FlowError as error:
            if isinstance(error, BackendError):
                message = f"the share of a cancelled recv on {stored.label} was lost"
                loop = self.session.home.loop
                loop.call_exception_handler({"message": message, "exception": error})


class _Rounds:
    def __init__(self, stored: StoredGroup, seat: Seat | None) -> None:
        self._stored, self._seat, self._types = stored, seat, stored.client.types

    async def take_rank(self, rank: int) -> Rounds:
        stored = self._stored
        loan = await borrow_rank(stored, rank)
        return _Rounds(stored, Seat(stored, stored.settings.size, stored.segments, loan))

    async def leave_rank(self, error: BaseException | None) -> None:
        assert self._seat is not None
        await self._seat.leave(error)

    def contribute(
        self, key: Hashable, given: Contribution, timeout: float | None
    ) -> Awaitable[Any]:
        assert self._seat is not None
        return self._seat.contribute(key, self._request(key, False, given.facts), given, timeout)

    def _request(self, key: Hashable, sends: bool, facts: Facts) -> Request:
        request: Request = {
            "op": "join",
            "key": encode_key(self._stored.label, key),
            "sends": sends,
            "facts": {name: ascii(fact) for name, fact in facts.items()},
            "host": shared_memory.host() or False,
        }
        if self._seat is not None:
            request["seat"], request["rank"] = self._seat.id, self._seat.rank
        return request

    async def send(self, key: Hashable, value: object, hint: str, timeout: float | None) -> None:
        stored = self._stored
        parts = encode(stored.label, value, self._types)
        payload = Payload(stored.label, [(1, parts)])
        request = self._request(key, True, describing.actual(value))
        request["hint"], request["pieces"], request["format"] = hint, [], payload.format
        goes_at_once = payload.nbytes < SMALL and hint != "shared"
        call = stored.write(f"send({brief(key)})", request, payload if goes_at_once else None)

        async def provide(notice: list[Any]) -> None:
            if notice[0] == b"share":
                with contextlib.suppress(OSError):
                    segment = in_use.enter_context(stored.segments.use(sum(map(len, parts))))
                    await segment.fill(parts)
                    return await notices.update({"segment": segment.address})
            await notices.update({}, payload)

        with contextlib.ExitStack() as in_use, Notices(stored, call, provide) as notices:
            await stored.send(call, timeout)

    async def recv(self, key: Hashable, facts: Facts, hint: str, timeout: float | None) -> Any:
        async def attach(notice: list[Any]) -> None:
            try:
                read.mapped = shared_memory.attach(notice[1])
            except (OSError, ValueError):
                await notices.update({"host": False})  # the sender will upload it instead
            else:
                await notices.update({"mapped": notice[1]})

        def unpack(grant: list[Any], data: Bytes, sizes: list[int]) -> Any:
            data = data if grant[0] else read.mapped or b""
            if hint == "copy" or grant[2] == b"copy":
                return decode(data, self._types, copy=isinstance(data, bytes) or data.readonly)
            return decode(memoryview(data).toreadonly(), self._types, copy=False)

        decoder = Decoder(lambda grant: [grant[0]] if grant[0] else [], unpack)
        read = _Recv(self._stored, f"recv({brief(key)})", self._request(key, False, facts), decoder)
        with Notices(self._stored, read, attach) as notices:
            value = await self._stored.driver.run(read, timeout)
        read.mapped = None  # the value alone keeps its segment mapped
        return value

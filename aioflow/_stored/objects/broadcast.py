"""The group on Redis. `aioflow.BroadcastGroup` has the contract, `lua/broadcast.lua` the rules."""

import contextlib
import copy
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, FlowError
from aioflow._base.names import Names
from aioflow._base.statistics import KeyedStatistics
from aioflow._elements.user_types import UserTypes
from aioflow._objects import broadcast
from aioflow._objects.members import Contribution, GroupMember, check_rank, member_lost
from aioflow._stored import shared_memory
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.codec.values import Bytes, decode, decode_key, encode, encode_key
from aioflow._stored.objects.handle import Handle
from aioflow._stored.objects.kind import Kind
from aioflow._stored.objects.members import Membership, Seat
from aioflow._stored.objects.notices import SMALL, Notices
from aioflow._stored.objects.reads import Decoder, Read
from aioflow._stored.objects.stored import Stored

V = TypeVar("V")


class GroupKind(Kind):
    def __init__(
        self, names: Names, group_size: int, types: UserTypes, keep_seconds: float
    ) -> None:
        self.segments = shared_memory.Segments(keep_seconds)
        limits = {"group_size": arguments.count("group_size", group_size, least=1)}
        super().__init__(names, limits, limits, types)

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        if code is Code.LOST:
            return member_lost(self.label, detail[0], detail[1].decode("utf-8", "replace"))
        return broadcast.round_failed(self.label, decode_key(request["key"]), detail.decode())

    def release(self) -> None:
        self.segments.close()

    def lateness(self, detail: Any) -> str:
        if not isinstance(detail, list):
            return ""
        has_sender = None if detail[1] is False else bool(detail[1])
        return f" [{broadcast.attendance(detail[0], self.settings['group_size'], has_sender)}]"


class _Recv(Read):
    """A grant is `[a piece, or false if it is in shared memory, facts, hint]`."""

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
            await stored.write("recv()", request, Payload(stored.label, [(1, [data])]), None)
        except FlowError as error:
            if isinstance(error, BackendError):
                message = f"the share of a cancelled recv on {stored.label} was lost"
                loop = self.session.network.loop
                loop.call_exception_handler({"message": message, "exception": error})


class RedisBroadcastGroup(Handle[KeyedStatistics]):
    _seat: Seat | None = None
    """Set in the copy through which a member makes its calls."""

    def __init__(self, stored: Stored, kind: GroupKind) -> None:
        super().__init__(stored)
        self._segments, self._types = kind.segments, kind.types

    def member(self, rank: int) -> AbstractAsyncContextManager[GroupMember]:
        rank = check_rank(self._label, rank, self._stored.settings["group_size"])

        def seated(seat: Seat) -> GroupMember:
            group = copy.copy(self)
            vars(group).update(_seat=seat)
            return GroupMember(group, rank)

        return Membership(self._stored, self._segments, rank, seated)

    async def __contribute__(
        self, key: Hashable, given: Contribution, timeout: float | None
    ) -> Any:
        assert self._seat is not None
        return await self._seat.contribute(key, self._join(key, False, given.facts), given, timeout)

    def _join(self, key: Hashable, sends: bool, facts: dict[str, Hashable]) -> Request:
        request: Request = {
            "op": "join",
            "key": encode_key(self._label, key),
            "sends": sends,
            "facts": {name: ascii(fact) for name, fact in facts.items()},
            "host": shared_memory.host() or False,
        }
        if self._seat is not None:
            request["seat"], request["rank"] = self._seat.id, self._seat.rank
        return request

    async def send(
        self,
        value: V,
        instance_key: Hashable,
        *,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> V:
        timeout = broadcast.check_timeout(timeout_seconds, timeout_ms)
        hint = broadcast.check_hint(communication_hint)
        parts = encode(self._label, value, self._types)
        payload = Payload(self._label, [(1, parts)])
        request = self._join(instance_key, True, broadcast.actual(value))
        request["hint"], request["pieces"] = hint, []
        request["format"] = payload.format
        call = self._stored.call(f"send({brief(instance_key)})", request, writes=True)

        async def provide(notice: list[Any]) -> None:
            if notice[0] == b"share":
                with contextlib.suppress(OSError):
                    segment = lent.enter_context(self._segments.use(sum(map(len, parts))))
                    await segment.fill(parts)
                    return await notices.update({"segment": segment.address})
            await notices.update({}, payload)

        at_once = payload.nbytes < SMALL and hint != "shared"
        with contextlib.ExitStack() as lent, Notices(self._stored, call, provide) as notices:
            await self._stored.send(call, payload if at_once else None, timeout)
        return value

    async def recv(
        self,
        instance_key: Hashable,
        *,
        dtype: Any = None,
        shape: Any = None,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> Any:
        timeout = broadcast.check_timeout(timeout_seconds, timeout_ms)
        hint = broadcast.check_hint(communication_hint)
        request = self._join(instance_key, False, broadcast.expected(dtype, shape))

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
        read = _Recv(self._stored, f"recv({brief(instance_key)})", request, decoder)
        with Notices(self._stored, read, attach) as notices:
            value = await self._stored.driver.run(read, timeout)
        read.mapped = None  # the value alone keeps its segment mapped
        return value

"""The group on Redis. `aioflow.BroadcastGroup` has the contract, `lua/broadcast.lua` the rules."""

import contextlib
from collections.abc import Hashable
from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, FlowError
from aioflow._contract import broadcast as values
from aioflow._contract.statistics import KeyedStatistics
from aioflow._local.broadcast.rules import attendance, round_failed
from aioflow._redis.codec.values import decode, decode_key, encode, encode_key
from aioflow._redis.objects.remote import Remote
from aioflow._redis.protocol.blobs import Payload
from aioflow._redis.protocol.session import Call, Session
from aioflow._redis.transport import shared_memory

V = TypeVar("V")
_SMALL = 1 << 18
"""Values below this go to the server with their sender, which saves two round trips."""


class RedisBroadcastGroup(Remote):
    def __init__(self, label: str, shared_name: str, group_size: int) -> None:
        self._limits = {"group_size": arguments.count("group_size", group_size, 1)}
        super().__init__(label, shared_name, dict(self._limits))

    def _attach(self, session: Session) -> None:
        super()._attach(session)
        self._segments = shared_memory.Segments(session.network.lease)
        session.on_end = self._segments.close

    def _join(self, key: Hashable, sends: bool, facts: dict[str, Hashable]) -> Call:
        op = {
            "op": "join",
            "key": encode_key(self._label, key),
            "sends": sends,
            "facts": {name: ascii(fact) for name, fact in facts.items()},
            "host": shared_memory.host() or False,
        }
        return Call(op, writes=sends)

    async def _update(self, call: Call, payload: Payload | None = None, **fields: Any) -> None:
        update = Call({"op": "update", "target": call.op["id"], **fields}, writes=False)
        update.payload = payload
        await self._run(update, "send()")

    async def send(
        self,
        value: V,
        instance_key: Hashable,
        *,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> V:
        timeout = values.check_timeout(timeout_seconds, timeout_ms)
        hint = values.check_hint(communication_hint)
        parts = encode(self._label, value)
        payload = Payload(self._label, [(1, parts)])
        call = self._join(instance_key, True, values.actual(value))
        call.op |= {"hint": hint, "pieces": []}
        if payload.nbytes < _SMALL and hint != "shared":
            call.payload = payload

        async def provide(call: Call, notice: list[Any]) -> None:
            if notice[0] == b"share":
                with contextlib.suppress(OSError):
                    segment = lent.enter_context(self._segments.use(sum(map(len, parts))))
                    await segment.fill(parts)
                    return await self._update(call, segment=segment.address)
            await self._update(call, payload)

        with contextlib.ExitStack() as lent:
            await self._run(call, f"send({brief(instance_key)})", timeout, provide)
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
        timeout = values.check_timeout(timeout_seconds, timeout_ms)
        hint = values.check_hint(communication_hint)
        call = self._join(instance_key, False, values.expected(dtype, shape))
        mapped: list[memoryview] = []

        async def attach(call: Call, notice: list[Any]) -> None:
            try:
                mapped[:] = [shared_memory.attach(notice[1])]
            except (OSError, ValueError):
                await self._update(call, host=False)  # the sender will upload it instead
            else:
                await self._update(call, mapped=notice[1])

        async def unpack(share: list[Any]) -> Any:
            data = (await self._session.blobs.fetch([share[0]]))[0] if share[0] else mapped[0]
            if hint == "copy" or share[2] == b"copy":
                return decode(data, copy=isinstance(data, bytes))
            return decode(memoryview(data).toreadonly(), copy=False)

        def give_back(call: Call) -> None:
            if not call.value[0]:
                self._in_background(self._give_back(call, mapped[0]))

        call.orphaned = give_back
        await self._run(call, f"recv({brief(instance_key)})", timeout, attach)
        value = await self._collect(call, unpack)
        self._session.acknowledge(call)
        return value

    async def _give_back(self, call: Call, data: memoryview) -> None:
        """Store the share of a cancelled receiver, which exists only in its own memory."""
        op = {
            "op": "give_back",
            "key": call.op["key"],
            "facts": call.value[1],
            "hint": call.value[2],
        }
        try:
            await self._write("recv()", op, Payload(self._label, [(1, [data])]), None)
        except FlowError as error:
            if isinstance(error, BackendError):
                message = f"the share of a cancelled recv on {self._label} was lost"
                self._session.loop.call_exception_handler({"message": message, "exception": error})

    def _refusal(self, call: Call, detail: Any) -> FlowError:
        return round_failed(self._label, decode_key(call.op["key"]), detail.decode())

    def _lateness(self, detail: Any) -> str:
        if not isinstance(detail, list):
            return ""
        return f" [{attendance(detail[0], self._settings['group_size'], detail[1])}]"

    @staticmethod
    def _statistics(*counts: Any) -> KeyedStatistics:
        return KeyedStatistics(*counts[:9])

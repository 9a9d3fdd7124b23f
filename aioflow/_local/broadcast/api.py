"""`BroadcastGroup`: its arguments and its methods."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._contract import broadcast
from aioflow._contract.names import Names
from aioflow._contract.statistics import KeyedStatistics
from aioflow._local.broadcast.operations import Recv, Send
from aioflow._local.broadcast.rules import GroupRules
from aioflow._local.primitive import Primitive
from aioflow._waiting.threads.blocking import (
    BlockingObject,
    Runner,
)

V = TypeVar("V")


class BroadcastGroup(Primitive[KeyedStatistics]):
    """Hands one member's value to all the others, once all have arrived.

    After `close`, new sends are refused. A round whose sender is waiting can still be completed.
    """

    _rules: GroupRules

    def __init__(
        self,
        group_size: int,
        group_key: int | str | None = None,
        *,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        shared_name = broadcast.group_name(group_key, shared_name)
        names = Names(type(self).__name__, name, shared_name, container)
        super().__init__(
            GroupRules(names, arguments.count("group_size", group_size, least=1)), thread_safe
        )

    async def send(
        self,
        value: V,
        instance_key: Hashable,
        *,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> V:
        """Wait for all receivers of this key, hand them `value`, and return it.

        Arrays are copied once, before the call returns.

        Raises:
            InvalidArgumentError: The members disagree, or the round has a second sender.
            ClosedError: The group is closed.

        Cancellation:
            The sender withdraws and nothing is sent. The receivers go on waiting.
        """
        timeout = broadcast.check_timeout(timeout_seconds, timeout_ms)
        hint = broadcast.check_hint(communication_hint)
        await self._writing.run(Send(self._rules, instance_key, value, hint), timeout)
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
        """Wait for the whole group, and return the sender's value. Its arrays are read-only.

        `communication_hint="copy"` gives writable arrays of the receiver's own.

        Raises:
            InvalidArgumentError: The members disagree on `dtype` or `shape`, or nobody sends.
            OutOfRangeError: The group is closed and this round has no sender.

        Cancellation:
            The receiver withdraws and may try again. If `send` has already returned, its share
            goes to the next `recv` with this key.
        """
        timeout = broadcast.check_timeout(timeout_seconds, timeout_ms)
        hint = broadcast.check_hint(communication_hint)
        facts = broadcast.expected(dtype, shape)
        return await self._reading.run(Recv(self._rules, instance_key, facts, hint), timeout)

    @cached_property
    def blocking(self) -> "BlockingBroadcastGroup":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingBroadcastGroup(self.__for_threads__(), Runner())


class BlockingBroadcastGroup(BlockingObject[KeyedStatistics]):
    """A broadcast group's calls, for plain threads."""

    def __init__(self, target: BroadcastGroup, runner: Runner) -> None:
        super().__init__(target, runner)
        self.send = runner.twin(target.send)
        self.recv = runner.twin(target.recv)

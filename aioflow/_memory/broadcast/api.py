"""`BroadcastGroup`: its arguments and its methods."""

import copy
from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import cached_property, partial
from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._base.closing import reason_of
from aioflow._base.names import Names
from aioflow._base.statistics import KeyedStatistics
from aioflow._memory.broadcast.operations import Contribute, Recv, Send
from aioflow._memory.broadcast.roster import Seat
from aioflow._memory.broadcast.rules import GroupRules
from aioflow._memory.primitive import Primitive
from aioflow._objects import broadcast
from aioflow._objects.members import Contribution, GroupMember, check_rank
from aioflow._waiting.threads.blocking import BlockingObject, Runner

V = TypeVar("V")


class BroadcastGroup(Primitive[KeyedStatistics]):
    """Hands one member's value to all the others, once all have arrived.

    After `close`, new sends are refused. A round whose sender is waiting can still be completed.

    Args:
        group_size: How many members take part in each round, the sender included.
        group_key: Another way to give `shared_name`, which may also be an int.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    _rules: GroupRules
    _seat: Seat | None = None
    """Set in the copy through which a member makes its calls."""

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
        await self._writing.run(Send(self._rules, self._seat, instance_key, value, hint), timeout)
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
        read = Recv(self._rules, self._seat, instance_key, facts, hint)
        return await self._reading.run(read, timeout)

    def member(self, rank: int) -> AbstractAsyncContextManager[GroupMember]:
        """Hold one rank for a block, to use `all_reduce` and `all_gather`.

        Raises:
            InvalidArgumentError: The rank is out of range, or in use.

        Cancellation:
            If the block raises or is cancelled, the others' rounds raise `MemberLostError`.
        """
        return _Membership(
            self, check_rank(self._rules.label, rank, self._rules.settings["group_size"])
        )

    async def __contribute__(
        self, key: Hashable, given: Contribution, timeout: float | None
    ) -> Any:
        assert self._seat is not None
        return await self._reading.run(Contribute(self._rules, self._seat, key, given), timeout)

    def __port__(self) -> GroupRules:
        return self._rules

    @cached_property
    def blocking(self) -> "BlockingBroadcastGroup":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingBroadcastGroup(*self.__for_threads__())


class _Membership(AbstractAsyncContextManager[GroupMember]):
    def __init__(self, group: BroadcastGroup, rank: int) -> None:
        self._group, self._rules, self._rank = group, group.__port__(), rank

    async def __aenter__(self) -> GroupMember:
        self._seat = self._rules.exclusively(self._rules.take_seat, self._rank)
        seated = copy.copy(self._group)
        vars(seated).update(_seat=self._seat)
        return GroupMember(seated, self._rank)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._rules.run_in_own_thread(partial(self._rules.leave_seat, self._seat, reason_of(error)))


class BlockingGroupMember:
    """What `with group.blocking.member(rank)` gives: `GroupMember`'s calls, with no `await`."""

    def __init__(self, member: GroupMember, runner: Runner) -> None:
        self.rank = member.rank
        self.send, self.recv = runner.bound(member.send), runner.bound(member.recv)
        self.all_reduce = runner.bound(member.all_reduce)
        self.all_gather = runner.bound(member.all_gather)


class BlockingBroadcastGroup(BlockingObject[KeyedStatistics]):
    """`group.blocking`: `send`, `recv`, `member`, `close` and `statistics`, with no `await`."""

    def __init__(self, target: BroadcastGroup, runner: Runner) -> None:
        super().__init__(target, runner)
        self.send = runner.twin(target.send)
        self.recv = runner.twin(target.recv)

    def member(self, rank: int) -> AbstractContextManager[BlockingGroupMember]:
        block = self._runner.current(self._target.member)(rank)
        return self._runner.block(block, partial(BlockingGroupMember, runner=self._runner))

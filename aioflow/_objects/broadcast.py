"""A group, wherever it is kept: its storage's protocol, its members, its methods and its twins."""

import copy
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError, InvalidArgumentError, MemberLostError
from aioflow._base.statistics import KeyedStatistics
from aioflow._objects import describing, reducing
from aioflow._objects.blocking import Blocking, BlockingFront, twin
from aioflow._objects.describing import Facts
from aioflow._objects.front import Front, Storage
from aioflow._objects.settings import Handling, Settings
from aioflow._waiting.seam import Driver
from aioflow._waiting.threads.runner import Runner

V = TypeVar("V")
_HINTS = ("auto", "copy", "shared", "ring", "nccl")


class GroupSettings(Settings[Handling]):
    def __init__(self, kind: str, group_size: int, options: Mapping[str, object]) -> None:
        super().__init__(kind, Handling, options)
        self.size = self.shared["group_size"] = arguments.positive("group_size", group_size)


def group_name(group_key: Any, shared_name: str | None) -> str | None:
    if group_key is None:
        return shared_name
    name = group_key if isinstance(group_key, str) else arguments.integer("group_key", group_key)
    if shared_name not in (None, str(name)):
        raise InvalidArgumentError("a group_key is the group's shared_name: give one of them")
    return str(name)


def round_failed(label: str, key: Hashable, why: str) -> FlowError:
    return InvalidArgumentError(f"{label}: round {brief(key)} failed: {why}")


def attendance(arrived: int, size: int, has_sender: bool | None) -> str:
    """A collective round has None for its sender."""
    if has_sender is None:
        return f"{arrived} of {size} have arrived"
    sender = "the sender has arrived" if has_sender else "the sender is missing"
    return f"{arrived} of {size} have arrived; {sender}"


def _check_hint(hint: str) -> str:
    if not isinstance(hint, str) or hint not in _HINTS:
        raise InvalidArgumentError(f"communication_hint must be one of {_HINTS}; got {brief(hint)}")
    return hint


def _check_timeout(timeout_seconds: float | None, timeout_ms: float | None) -> float | None:
    if timeout_seconds is None:
        return arguments.timeout(timeout_ms)
    if timeout_ms is not None:
        raise InvalidArgumentError("give timeout_seconds or timeout_ms, not both")
    return arguments.timeout(arguments.amount("timeout_seconds", timeout_seconds) * 1000) or None


def rank_in_use(label: str, rank: int) -> FlowError:
    return InvalidArgumentError(f"{label}: rank {rank} is in use")


def member_lost(label: str, rank: int, reason: str) -> FlowError:
    return MemberLostError(f"{label} has lost its member {rank}: {reason}", reason, rank)


def other_result(label: str, key: Hashable) -> FlowError:
    why = "this member's cancelled call left a result for another operation, dtype or shape"
    return round_failed(label, key, why)


Combine = Callable[[Sequence[Any]], Any]
"""Makes the result of all the values, by rank."""


class Contribution(NamedTuple):
    operation: str
    value: Any
    facts: Facts
    """Empty unless all must agree on them."""
    combine: Combine
    is_elementwise: bool = False
    """Whether the value is a list of arrays, whose parts may each be combined by themselves.

    Rounding can depend on where they are cut, so all members must cut alike.
    """
    combine_as_in_0_2: Combine | None = None
    """For a round that has a member on that release, if its result would differ."""


class Rounds(Protocol):
    """A caller's way into a group's rounds: as anyone, or as the holder of a rank."""

    def send(
        self, key: Hashable, value: object, hint: str, timeout: float | None
    ) -> Awaitable[None]: ...

    def recv(
        self, key: Hashable, facts: Facts, hint: str, timeout: float | None
    ) -> Awaitable[Any]: ...

    def contribute(
        self, key: Hashable, given: Contribution, timeout: float | None
    ) -> Awaitable[Any]:
        """Only with a rank."""

    async def take_rank(self, rank: int) -> "Rounds":
        """Take a rank, and return the way in for its holder."""

    async def leave_rank(self, error: BaseException | None) -> None:
        """Give that rank up."""


class GroupStorage(Storage[KeyedStatistics], Protocol):
    settings: GroupSettings

    def rounds(self, writing: Driver, reading: Driver) -> Rounds: ...


class GroupFront(Front[KeyedStatistics]):
    _flow_storage: GroupStorage
    _members_rounds: Rounds | None = None
    """Set in the copy through which a member calls, so that it gets a subclass's methods."""

    def _storage_rounds(self) -> Rounds:
        return self._members_rounds or self._flow_storage.rounds(self._writing, self._reading)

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
        timeout = _check_timeout(timeout_seconds, timeout_ms)
        await self._storage_rounds().send(
            instance_key, value, _check_hint(communication_hint), timeout
        )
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
        timeout = _check_timeout(timeout_seconds, timeout_ms)
        hint, facts = _check_hint(communication_hint), describing.expected(dtype, shape)
        return await self._storage_rounds().recv(instance_key, facts, hint, timeout)

    def member(self, rank: int) -> AbstractAsyncContextManager["GroupMember"]:
        """Hold one rank for a block, to use `all_reduce` and `all_gather`.

        Raises:
            InvalidArgumentError: The rank is out of range, or in use.

        Cancellation:
            If the block raises or is cancelled, the others' rounds raise `MemberLostError`.
        """
        settings, number = self._flow_storage.settings, arguments.integer("rank", rank)
        if not 0 <= number < settings.size:
            raise InvalidArgumentError(
                f"{settings.label}: rank must be from 0 to {settings.size - 1}; got {brief(number)}"
            )
        return _Membership(partial(self._seat_member, number))

    async def _seat_member(self, rank: int) -> tuple["GroupMember", Rounds]:
        seated, rounds = copy.copy(self), await self._storage_rounds().take_rank(rank)
        vars(seated).update(_members_rounds=rounds)
        return GroupMember(seated, rank), rounds


class GroupMember:
    """One rank of a group. `send` and `recv` are as on the group.

    Once a member has failed or died, rounds that are not committed raise `MemberLostError`.
    """

    def __init__(self, group: GroupFront, rank: int) -> None:
        self._rounds, self.rank = group._storage_rounds(), rank  # noqa: SLF001
        self.send, self.recv = group.send, group.recv

    async def all_reduce(
        self,
        value: Any,
        instance_key: Hashable,
        *,
        op: str = "sum",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> Any:
        """Wait for every member's value, and return their "sum", "mean", "min", "max" or "prod".

        Raises:
            InvalidArgumentError: The members disagree on the operation, dtype or shape.
            MemberLostError: A member has failed, died or left.
            OutOfRangeError: The group is closed.

        Cancellation:
            Before the round commits, the member has contributed nothing. After that, the result
            goes to its next call with this key.
        """
        timeout = _check_timeout(timeout_seconds, timeout_ms)
        arrays = reducing.as_arrays(value)
        contribution = Contribution(
            f"all_reduce({reducing.check_op(op)})",
            reducing.flatten(arrays),
            describing.actual(arrays),
            partial(reducing.reduce, op),
            is_elementwise=True,
            combine_as_in_0_2=partial(reducing.reduce, op, as_in_0_2=True),
        )
        results = await self._rounds.contribute(instance_key, contribution, timeout)
        return reducing.rebuild(arrays, iter(results))

    async def all_gather(
        self,
        value: V,
        instance_key: Hashable,
        *,
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> list[V]:
        """Wait for every member's value, and return them by rank. It fails as `all_reduce` does.

        Cancellation:
            As for `all_reduce`.
        """
        timeout = _check_timeout(timeout_seconds, timeout_ms)
        contribution = Contribution("all_gather", value, {}, list)
        return list(await self._rounds.contribute(instance_key, contribution, timeout))


class _Membership(AbstractAsyncContextManager[GroupMember]):
    def __init__(self, seat: Callable[[], Awaitable[tuple[GroupMember, Rounds]]]) -> None:
        self._seat = seat

    async def __aenter__(self) -> GroupMember:
        member, self._rounds = await self._seat()
        return member

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._rounds.leave_rank(error)


class _BlockingBroadcasting(Blocking):
    send = twin(GroupFront.send)
    recv = twin(GroupFront.recv)


class BlockingGroupMember(_BlockingBroadcasting):
    """What `with group.blocking.member(rank)` gives: `GroupMember`'s calls, with no `await`."""

    def __init__(self, member: GroupMember, runner: Runner) -> None:
        super().__init__(member, runner)
        self.rank = member.rank

    all_reduce = twin(GroupMember.all_reduce)
    all_gather = twin(GroupMember.all_gather)


class BlockingBroadcastGroup(BlockingFront[KeyedStatistics], _BlockingBroadcasting):
    """`group.blocking`: `send`, `recv`, `member`, `close` and `statistics`, with no `await`."""

    def member(self, rank: int) -> AbstractContextManager[BlockingGroupMember]:
        block = self._flow_runner.current(self._target).member(rank)
        return self._flow_runner.block(
            block, partial(BlockingGroupMember, runner=self._flow_runner)
        )

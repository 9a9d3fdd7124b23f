"""A group's member, and its collective calls, as far as they are the same on every back end."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError, MemberLostError
from aioflow._objects import broadcast, reducing

V = TypeVar("V")


class Contribution(NamedTuple):
    operation: str
    value: Any
    facts: dict[str, Hashable]
    """The dtype and shape, where all must agree on them."""
    combine: Callable[[Sequence[Any]], Any]
    """Makes the result of all the values, by rank."""


class Seated(Protocol):
    """A group, as one rank uses it."""

    async def send(
        self,
        value: V,
        instance_key: Hashable,
        *,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> V: ...
    async def recv(
        self,
        instance_key: Hashable,
        *,
        dtype: Any = None,
        shape: Any = None,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> Any: ...
    async def __contribute__(
        self, key: Hashable, contribution: Contribution, timeout: float | None
    ) -> Any: ...


def check_rank(label: str, rank: int, size: int) -> int:
    number = arguments.integer("rank", rank)
    if not 0 <= number < size:
        raise InvalidArgumentError(f"{label}: rank must be from 0 to {size - 1}; got {number}")
    return number


def rank_in_use(label: str, rank: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"{label}: rank {rank} is in use")


def member_lost(label: str, rank: int, reason: str) -> MemberLostError:
    return MemberLostError(f"{label} has lost its member {rank}: {reason}", reason, rank)


def other_result(label: str, key: Hashable) -> Exception:
    why = "this member's cancelled call left a result for another operation, dtype or shape"
    return broadcast.round_failed(label, key, why)


class GroupMember:
    """One rank of a group. `send` and `recv` are as on the group.

    Once a member has failed or died, rounds that are not committed raise `MemberLostError`.
    """

    def __init__(self, group: Seated, rank: int) -> None:
        self._group, self.rank = group, rank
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
        timeout = broadcast.check_timeout(timeout_seconds, timeout_ms)
        arrays = reducing.as_arrays(value)
        contribution = Contribution(
            f"all_reduce({reducing.check_op(op)})",
            reducing.flatten(arrays),
            broadcast.actual(arrays),
            partial(reducing.reduce, op),
        )
        results = await self._group.__contribute__(instance_key, contribution, timeout)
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
        timeout = broadcast.check_timeout(timeout_seconds, timeout_ms)
        contribution = Contribution("all_gather", value, {}, list)
        return list(await self._group.__contribute__(instance_key, contribution, timeout))

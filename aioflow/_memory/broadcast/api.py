"""`BroadcastGroup` in one process: its rules and operations as the storage under its front."""

from collections.abc import Awaitable, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple, Unpack

from aioflow._base.closing import reason_of
from aioflow._base.statistics import KeyedStatistics
from aioflow._memory.broadcast.operations import Contribute, Recv, Send
from aioflow._memory.broadcast.roster import Seat
from aioflow._memory.broadcast.rules import GroupRules
from aioflow._memory.primitive import Primitive, for_threads
from aioflow._objects.broadcast import (
    BlockingBroadcastGroup,
    Contribution,
    GroupFront,
    GroupSettings,
    GroupStorage,
    Rounds,
    group_name,
)
from aioflow._objects.describing import Facts
from aioflow._objects.settings import ConstructorOptions, spelled_out
from aioflow._waiting.seam import Driver


class MemoryGroup(GroupRules, GroupStorage):
    def rounds(self, writing: Driver, reading: Driver) -> Rounds:
        return _Rounds(self, writing, reading)


class _Rounds(NamedTuple):
    rules: GroupRules
    writing: Driver
    reading: Driver
    seat: Seat | None = None

    def send(
        self, key: Hashable, value: object, hint: str, timeout: float | None
    ) -> Awaitable[None]:
        return self.writing.run(Send(self.rules, self.seat, key, value, hint), timeout)

    def recv(self, key: Hashable, facts: Facts, hint: str, timeout: float | None) -> Awaitable[Any]:
        return self.reading.run(Recv(self.rules, self.seat, key, facts, hint), timeout)

    def contribute(
        self, key: Hashable, given: Contribution, timeout: float | None
    ) -> Awaitable[Any]:
        assert self.seat is not None
        return self.reading.run(Contribute(self.rules, self.seat, key, given), timeout)

    async def take_rank(self, rank: int) -> Rounds:
        return self._replace(seat=self.rules.exclusively(self.rules.take_seat, rank))

    async def leave_rank(self, error: BaseException | None) -> None:
        assert self.seat is not None
        self.rules.run_in_own_thread(partial(self.rules.leave_seat, self.seat, reason_of(error)))


class BroadcastGroup(Primitive[KeyedStatistics], GroupFront):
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

    _flow_storage: MemoryGroup

    @spelled_out
    def __init__(
        self,
        group_size: int,
        group_key: int | str | None = None,
        **options: Unpack[ConstructorOptions],
    ) -> None:
        options["shared_name"] = group_name(group_key, options.get("shared_name"))
        super().__init__(MemoryGroup(GroupSettings(type(self).__name__, group_size, options)))

    @cached_property
    def blocking(self) -> BlockingBroadcastGroup:
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingBroadcastGroup(*for_threads(self))

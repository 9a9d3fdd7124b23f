"""One sender and `group_size - 1` receivers meet under a key.

Invariants:
- A key has at most one open round. Callers that find it full wait for the next, in order.
- A round's sender is woken exactly while the round is full, and commits it by returning.
- Each share of a committed round goes to exactly one `recv`.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import DeadlineExceededError, FlowError, InvalidArgumentError
from aioflow._contract import broadcast as values
from aioflow._contract.statistics import KeyedStatistics
from aioflow._local.primitive import Primitive
from aioflow._waiting.line import Line, Waiter

V = TypeVar("V")
_NEXT_TURN = 1e-9


def group_name(group_key: Any, shared_name: str | None) -> str | None:
    if group_key is None:
        return shared_name
    name = group_key if isinstance(group_key, str) else arguments.integer("group_key", group_key)
    if shared_name not in (None, str(name)):
        raise InvalidArgumentError("a group_key is the group's shared_name: give one of them")
    return str(name)


def round_failed(label: str, key: Hashable, why: str) -> FlowError:
    return InvalidArgumentError(f"{label}: round {brief(key)} failed: {why}")


def attendance(arrived: int, size: int, has_sender: bool) -> str:
    sender = "the sender has arrived" if has_sender else "the sender is missing"
    return f"{arrived} of {size} have arrived; {sender}"


class _Round:
    def __init__(self, key: Hashable, size: int) -> None:
        self.key, self.size = key, size
        self.sender: _Member | None = None
        self.members: dict[_Member, None] = {}
        self.early: OrderedDict[_Member, None] = OrderedDict()
        """Callers that have yet to be let in."""
        self.senders = 0
        """In the round or early."""
        self.facts: dict[str, Counter[Hashable]] = {"dtype": Counter(), "shape": Counter()}
        self.failure = ""
        self.late = 0
        """How many members of a failed round have yet to come and hear of it."""
        self.shares: deque[tuple[Any, str, dict[str, Hashable]]] = deque()
        """Committed values whose receivers were cancelled."""

    def objection(self, new: "_Member") -> str:
        if new.sends and self.sender is not None:
            return "it has a second sender"
        if not new.sends and self.sender is None and len(self.members) + 1 == self.size:
            return f"all {self.size} members called recv, so it has no sender"
        for name, fact in new.facts.items():
            for other in self.facts[name]:
                if other != fact:
                    return f"one member has {name} {other}, and another {fact}"
        return ""

    def enter(self, member: "_Member") -> None:
        self.members[member] = None
        self.sender = member if member.sends else self.sender
        for name, fact in member.facts.items():
            self.facts[name][fact] += 1

    def leave(self, member: "_Member") -> None:
        self.early.pop(member, None)
        if member in self.members:
            del self.members[member]
            self.sender = None if member.sends else self.sender
            for name, fact in member.facts.items():
                self.facts[name] -= Counter([fact])


class _Member(Waiter):
    share: tuple[Any, str, dict[str, Hashable]] | None = None

    def __init__(self, round_: _Round, sends: bool, facts: dict[str, Hashable]) -> None:
        self.round, self.sends, self.facts = round_, sends, facts

    def describe(self) -> str:
        round_ = self.round
        present = attendance(len(round_.members), round_.size, round_.sender is not None)
        return f"{'send' if self.sends else 'recv'}({brief(round_.key)}) [{present}]"


class _Members(Line[_Member]):
    def __init__(self, changed: deque[_Round]) -> None:
        super().__init__()
        self._changed = changed

    def add(self, waiter: _Member) -> None:
        super().add(waiter)
        waiter.round.early[waiter] = None
        waiter.round.senders += waiter.sends
        self._changed.append(waiter.round)

    def remove(self, waiter: _Member) -> None:
        if waiter in self.waiting or waiter in self.woken:
            super().remove(waiter)
            waiter.round.leave(waiter)
            waiter.round.senders -= waiter.sends
            self._changed.append(waiter.round)


class BroadcastGroup(Primitive):
    """Hands one member's value to all the others, once all have arrived.

    After `close`, new sends are refused. A round whose sender is waiting can still be completed.
    """

    _writers: _Members
    _readers: _Members

    def __init__(
        self,
        group_size: int,
        group_key: int | str | None = None,
        *,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        super().__init__(name, group_name(group_key, shared_name), container)
        self._size = self._settings["group_size"] = arguments.count("group_size", group_size, 1)
        self._rounds: dict[Hashable, _Round] = {}
        self._changed: deque[_Round] = deque()
        self._writers, self._readers = _Members(self._changed), _Members(self._changed)
        self._total_in = self._total_out = 0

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
        timeout = values.check_timeout(timeout_seconds, timeout_ms)
        hint = values.check_hint(communication_hint)
        facts = values.actual(value)
        if self._closure.closed:
            raise self._closure.refused_write()
        round_ = self._round(instance_key)
        await self._wait(self._writers, _Member(round_, True, facts), timeout)
        try:
            share = values.freeze(value) if self._size > 1 else None, hint, facts
            self._total_in += 1
            for member in list(round_.members):
                round_.leave(member)
                if not self._hand(member, share):
                    round_.shares.append(share)
        finally:
            self._settle()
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
        timeout = values.check_timeout(timeout_seconds, timeout_ms)
        hint = values.check_hint(communication_hint)
        facts = values.expected(dtype, shape)
        round_ = self._round(instance_key)
        if timeout == 0 and round_.sender is not None and len(round_.members) + 1 == self._size:
            timeout = _NEXT_TURN  # this call fills the round, and the sender needs a turn to commit
        member = _Member(round_, False, facts)
        try:
            await self._wait(self._readers, member, timeout)
            assert member.share is not None
            frozen, senders_hint, _ = member.share
            value = values.share(frozen, "copy" if senders_hint == "copy" else hint)
            self._total_out += 1
            return value
        except BaseException:
            if member.share is not None:
                round_ = self._round(instance_key)
                round_.shares.appendleft(member.share)
                self._changed.append(round_)
            raise
        finally:
            self._settle()

    def _round(self, key: Hashable) -> _Round:
        arguments.key(self._label, key)
        self._guard()
        if key not in self._rounds:
            self._rounds[key] = _Round(key, self._size)
        return self._rounds[key]

    def _hand(self, member: _Member, share: tuple[Any, str, dict[str, Hashable]]) -> bool:
        granted = self._readers.grant(member, 1)
        member.share = share if granted else None
        return granted

    async def statistics(self) -> KeyedStatistics:
        """Return a snapshot: `size` counts undelivered shares, `incomplete` open rounds."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> KeyedStatistics:
        """As `statistics`, for callbacks."""
        counts = self._counts(self._leftovers(), self._total_in, self._total_out)
        return KeyedStatistics(*counts, incomplete=len(self._rounds), expired=0)

    def _leftovers(self) -> int:
        return self._total_in * (self._size - 1) - self._total_out

    def _too_late(self, waiter: Waiter) -> Exception:
        return DeadlineExceededError(f"{self._label}: {waiter.describe()} timed out")

    def _serve(self, line: Line[Any]) -> None:
        self._settle()

    def _settle(self) -> None:
        while self._changed:
            round_ = self._changed.popleft()
            self._review(round_)
            idle = not (round_.members or round_.early or round_.late or round_.shares)
            if idle and self._rounds.get(round_.key) is round_:
                del self._rounds[round_.key]

    def _review(self, round_: _Round) -> None:
        while round_.shares:
            member = next((m for m in (*round_.members, *round_.early) if not m.sends), None)
            if member is None:
                break
            self._hand_leftover(round_, member)
        if self._closure.closed and not round_.senders:
            for member in [*round_.members, *round_.early]:
                self._readers.fail(member, self._closure.ended_read(member.describe()))
        while round_.early and len(round_.members) < self._size:
            self._let_in(round_, next(iter(round_.early)))
        if len(round_.members) == self._size and round_.sender in self._writers.waiting:
            self._drop_cancelled(round_)
        sender, full = round_.sender, len(round_.members) == self._size
        if sender is not None and full and sender in self._writers.waiting:
            self._writers.grant(sender, 1)
        elif sender is not None and not full and sender in self._writers.woken:
            self._writers.revoke(sender)

    def _hand_leftover(self, round_: _Round, member: _Member) -> None:
        facts = round_.shares[0][2]
        if not member.facts.items() <= facts.items():
            why = f"the value left by a cancelled recv has {facts}, not {member.facts}"
            self._readers.fail(member, round_failed(self._label, round_.key, why))
        elif self._hand(member, round_.shares[0]):
            round_.shares.popleft()
            round_.leave(member)

    def _let_in(self, round_: _Round, new: _Member) -> None:
        del round_.early[new]
        if not round_.late:
            round_.failure = round_.objection(new)
            if round_.failure:
                self._drop_cancelled(round_)
                round_.failure = round_.objection(new)
            if not round_.failure:
                round_.enter(new)
                return
            round_.late = self._size
        for member in [*round_.members, new]:
            round_.late -= 1
            error = round_failed(self._label, round_.key, round_.failure)
            self._line_of(member).fail(member, error)

    def _drop_cancelled(self, round_: _Round) -> None:
        """Members that were cancelled, and have yet to run, neither fill a round nor fail it."""
        for member in [m for m in round_.members if m.is_cancelled()]:
            self._line_of(member).remove(member)

    def _line_of(self, member: _Member) -> _Members:
        return self._writers if member.sends else self._readers

    def _after_close(self) -> None:
        self._changed.extend(self._rounds.values())
        self._settle()

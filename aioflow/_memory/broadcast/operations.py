"""A broadcast group's waiting calls."""

from collections.abc import Hashable
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._memory.broadcast.roster import Seat
from aioflow._memory.broadcast.rounds import Participant, Round, Share
from aioflow._memory.broadcast.rules import GroupRules
from aioflow._objects import describing
from aioflow._objects.broadcast import Contribution, attendance, other_result
from aioflow._objects.describing import Facts
from aioflow._waiting.rules import Waiter
from aioflow._waiting.seam import Caller


class _Join(Participant, Waiter[Any]):
    rules: GroupRules

    def __init__(
        self, rules: GroupRules, seat: Seat | None, key: Hashable, facts: Facts, hint: str
    ) -> None:
        arguments.key(rules.label, key)
        self.seat = seat
        self.rules, self.line = rules, rules.line_of(self)
        self.key, self.facts, self.hint = key, facts, hint

    def call(self) -> str:
        round_ = self.round
        present = attendance(len(round_.members), round_.size, round_.sender is not None)
        return f"{'send' if self.sends else 'recv'}({brief(self.key)}) [{present}]"

    def validate(self) -> None:
        if self.sends and self.rules.closure.closed:
            raise self.rules.closure.refused_write()
        self.round = self.rules.round_of(self.key)


class Send(_Join):
    sends = True

    def __init__(
        self, rules: GroupRules, seat: Seat | None, key: Hashable, value: object, hint: str
    ) -> None:
        super().__init__(rules, seat, key, describing.actual(value), hint)
        self.value = value

    def move(self) -> None:
        frozen = describing.freeze(self.value) if self.round.size > 1 else None
        self.rules.share_out(self.round, Share(frozen, self.hint, self.facts))


class Recv(_Join):
    sends = False
    _spared = False

    def last_chance(self) -> None:
        """A call that fills its round gets one more turn, in which the sender commits."""
        if not self.caller.may_wait and not self._spared:
            self._spared = True
            self.rules.settle()
            if self in self.round.members and self.round.is_full():
                return
        super().last_chance()

    def move(self) -> Any:
        assert self.share is not None
        hint = "copy" if self.share.hint == "copy" else self.hint
        value = describing.share(self.share.frozen, hint)
        self.share = None
        self.rules.count_received()
        return value

    def withdraw(self) -> None:
        if self.share is not None:
            self.rules.keep_share(self, self.share)
            self.share = None
        super().withdraw()


class Contribute(Recv):
    """A receiver that also brings a value. The round's committer combines them."""

    seat: Seat

    def __init__(self, rules: GroupRules, seat: Seat, key: Hashable, given: Contribution) -> None:
        super().__init__(rules, seat, key, given.facts, "copy")
        self.operation, self.value, self._combine = given.operation, given.value, given.combine

    def call(self) -> str:
        present = attendance(len(self.round.members), self.round.size, None)
        return f"{self.operation} of round {brief(self.key)} [{present}]"

    def enlist(self, caller: Caller) -> None:
        self.rules.guard()
        kept = self.seat.kept.get(self.key)
        if kept is None:
            super().enlist(caller)
        elif (kept.operation, kept.facts) == (self.operation, self.facts):
            self.caller = caller
            self.share, self.round = self.seat.kept.pop(self.key), Round(self.key, 0)
        else:
            raise other_result(self.rules.label, self.key)

    def ready(self) -> bool:
        if self.share is None and self in self.line.woken:  # those who gave up contribute nothing
            self.rules.drop_gone(self.round)
            self.rules.settle()
        return super().ready()

    def move(self) -> Any:
        if self.share is None:
            members = sorted(
                [self, *self.round.members], key=lambda m: m.seat.rank if m.seat else 0
            )
            result = describing.freeze(self._combine([member.value for member in members]))
            self.share = Share(result, "copy", self.facts, self.operation)
            self.rules.share_out(self.round, self.share)
        return super().move()

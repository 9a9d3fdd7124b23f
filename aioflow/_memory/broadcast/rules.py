"""A group's members meet under a key: a sender and its receivers, or all as contributors.

Invariants:
- A key has at most one open round. Callers that find it full wait for the next, in order.
- A round's committer is woken exactly while the round is full, and commits it by returning.
- Each share of a committed round goes to exactly one call. A collective's goes to the same rank.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any

from aioflow._base.statistics import KeyedStatistics
from aioflow._memory.broadcast.roster import Roster, Seat
from aioflow._memory.broadcast.rounds import BROADCAST, Participant, Round, Share
from aioflow._memory.storage import MemoryStorage
from aioflow._objects.broadcast import GroupSettings, member_lost, rank_in_use, round_failed
from aioflow._waiting.line import Ending, Line


class _Participants(Line[Participant]):
    def __init__(self, changed: deque[Round]) -> None:
        super().__init__()
        self._changed = changed

    def add(self, waiter: Participant) -> None:
        super().add(waiter)
        waiter.round.early[waiter] = None
        waiter.round.senders += waiter.sends
        self._changed.append(waiter.round)

    def remove(self, waiter: Participant) -> None:
        if waiter in self.waiting or waiter in self.woken:
            super().remove(waiter)
            waiter.round.leave(waiter)
            waiter.round.senders -= waiter.sends
            self._changed.append(waiter.round)


class GroupRules(MemoryStorage[KeyedStatistics]):
    settings: GroupSettings
    writers: _Participants
    readers: _Participants

    def __init__(self, settings: GroupSettings) -> None:
        self._changed: deque[Round] = deque()
        lines = _Participants(self._changed), _Participants(self._changed)
        super().__init__(settings, *lines)
        self._size = settings.size
        self._rounds: dict[Hashable, Round] = {}
        self._total_in = self._total_out = self._owed = 0
        self._roster = Roster()

    def line_of(self, member: Participant) -> _Participants:
        return self.writers if member.sends else self.readers

    def round_of(self, key: Hashable) -> Round:
        if key not in self._rounds:
            self._rounds[key] = Round(key, self._size)
        return self._rounds[key]

    def take_seat(self, rank: int) -> Seat:
        self.guard()
        if rank in self._roster.seats:
            raise rank_in_use(self.label, rank)
        return self._roster.join(rank, self._total_in)

    def leave_seat(self, seat: Seat, failure: str | None) -> None:
        self._roster.leave(seat, failure)
        self._owed -= len(seat.kept)
        seat.kept.clear()
        for round_ in self._rounds.values():
            round_.one_left = True
        self._changed.extend(self._rounds.values())
        self.settle()
        if not self._roster.seats:
            self._roster.losses.clear()

    def share_out(self, round_: Round, share: Share) -> None:
        """Commit a round whose committer has left it."""
        self._total_in += 1
        self._owed += len(round_.members) + (share.operation != BROADCAST)
        for member in list(round_.members):
            round_.leave(member)
            if not self._hand(member, share):
                self.keep_share(member, share)
        self.settle()

    def _hand(self, member: Participant, share: Share) -> bool:
        granted = self.readers.grant(member, 1)
        member.share = share if granted else None
        return granted

    def count_received(self) -> None:
        self._total_out += 1
        self._owed -= 1
        self.settle()

    def keep_share(self, member: Participant, share: Share) -> None:
        """Keep the share of a call that has left for the next one. The caller must settle."""
        if member.seat is not None and share.operation != BROADCAST:
            member.seat.kept[member.round.key] = share
            return
        round_ = self.round_of(member.round.key)
        round_.shares.appendleft(share)
        self._changed.append(round_)

    def statistics(self) -> KeyedStatistics:
        counts = self.counts(self.leftovers(), self._total_in, self._total_out)
        return KeyedStatistics(*counts, incomplete=len(self._rounds), expired=0)

    def leftovers(self) -> int:
        return self._owed

    def serve(self, line: Line[Any]) -> None:
        self.settle()

    def settle(self) -> None:
        while self._changed:
            round_ = self._changed.popleft()
            if not round_.is_idle():
                self._review(round_)
            if round_.is_idle() and self._rounds.get(round_.key) is round_:
                del self._rounds[round_.key]

    def _review(self, round_: Round) -> None:
        while round_.shares:
            callers = *round_.members, *round_.early
            member = next((m for m in callers if m.operation == BROADCAST and not m.sends), None)
            if member is None:
                break
            self._hand_leftover(round_, member)
        if self.closure.closed and not round_.senders:
            for member in [*round_.members, *round_.early]:
                self.readers.fail(member, self._ending)
        for member in [*(round_.members if round_.one_left else ()), *round_.early]:
            self._fail_if_one_is_lost(member)
        round_.one_left = False
        while round_.early and not round_.is_full():
            self._let_in(round_, next(iter(round_.early)))
        committer = round_.committer()
        if committer is None:
            return
        line = self.line_of(committer)
        if round_.is_full() and committer in line.waiting:
            self.drop_gone(round_)
        if round_.is_full() and committer in line.waiting:
            line.grant(committer, 1)
        elif not round_.is_full() and committer in line.woken:
            line.revoke(committer)

    def _fail_if_one_is_lost(self, member: Participant) -> None:
        loss = self._roster.loss_for(member.seat, self._total_in)
        if loss is not None:
            member.round.late = 0  # not all of a failed round's members will come now
            error = member_lost(self.label, loss.seat.rank, loss.failure or "it has left")
            self.line_of(member).fail(member, error)

    def _hand_leftover(self, round_: Round, member: Participant) -> None:
        facts = round_.shares[0].facts
        if not member.facts.items() <= facts.items():
            why = f"the value left by a cancelled recv has {facts}, not {member.facts}"
            self.readers.fail(member, round_failed(self.label, round_.key, why))
        elif self._hand(member, round_.shares[0]):
            round_.shares.popleft()
            round_.leave(member)

    def _let_in(self, round_: Round, new: Participant) -> None:
        del round_.early[new]
        if not round_.late:
            round_.failure = round_.objection(new)
            if round_.failure:
                self.drop_gone(round_)
                round_.failure = round_.objection(new)
            if not round_.failure:
                round_.enter(new)
                return
            round_.late = self._size
        for member in [*round_.members, new]:
            round_.late -= 1
            self.line_of(member).fail(member, round_failed(self.label, round_.key, round_.failure))

    def drop_gone(self, round_: Round) -> None:
        """Members that were cancelled, and have yet to run, neither fill a round nor fail it."""
        for member in [m for m in round_.members if m.caller.has_gone()]:
            self.line_of(member).remove(member)

    def after_close(self) -> None:
        self._ending = Ending(self.closure)
        self._changed.extend(self._rounds.values())
        self.settle()

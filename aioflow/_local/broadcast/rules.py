"""One sender and `group_size - 1` receivers meet under a key.

Invariants:
- A key has at most one open round. Callers that find it full wait for the next, in order.
- A round's sender is woken exactly while the round is full, and commits it by returning.
- Each share of a committed round goes to exactly one `recv`.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any

from aioflow._contract.broadcast import round_failed
from aioflow._contract.names import Names
from aioflow._contract.statistics import KeyedStatistics
from aioflow._local.broadcast.rounds import Participant, Round, Share
from aioflow._waiting.line import Ending, Line
from aioflow._waiting.rules import Rules


class _Participants(Line[Participant]):
    def __init__(self, changed: deque[Round]) -> None:
        super().__init__()
        self._changed = changed

    def add(self, member: Participant) -> None:
        super().add(member)
        member.round.early[member] = None
        member.round.senders += member.sends
        self._changed.append(member.round)

    def remove(self, member: Participant) -> None:
        if member in self.waiting or member in self.woken:
            super().remove(member)
            member.round.leave(member)
            member.round.senders -= member.sends
            self._changed.append(member.round)


class GroupRules(Rules[KeyedStatistics]):
    writers: _Participants
    readers: _Participants

    def __init__(self, names: Names, size: int) -> None:
        self._changed: deque[Round] = deque()
        lines = _Participants(self._changed), _Participants(self._changed)
        super().__init__(names, {"group_size": size}, *lines)
        self._size = size
        self._rounds: dict[Hashable, Round] = {}
        self._total_in = self._total_out = 0

    def line_of(self, member: Participant) -> _Participants:
        return self.writers if member.sends else self.readers

    def round_of(self, key: Hashable) -> Round:
        if key not in self._rounds:
            self._rounds[key] = Round(key, self._size)
        return self._rounds[key]

    def share_out(self, round_: Round, share: Share) -> None:
        """Commit a round whose sender has left it."""
        self._total_in += 1
        for member in list(round_.members):
            round_.leave(member)
            if not self._hand(member, share):
                round_.shares.append(share)
        self.settle()

    def _hand(self, member: Participant, share: Share) -> bool:
        granted = self.readers.grant(member, 1)
        member.share = share if granted else None
        return granted

    def count_received(self) -> None:
        self._total_out += 1
        self.settle()

    def keep_share(self, key: Hashable, share: Share) -> None:
        """Keep the share of a receiver that has left for the next one. The caller must settle."""
        round_ = self.round_of(key)
        round_.shares.appendleft(share)
        self._changed.append(round_)

    def statistics(self) -> KeyedStatistics:
        counts = self.counts(self.leftovers(), self._total_in, self._total_out)
        return KeyedStatistics(*counts, incomplete=len(self._rounds), expired=0)

    def leftovers(self) -> int:
        return self._total_in * (self._size - 1) - self._total_out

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
            member = next((m for m in (*round_.members, *round_.early) if not m.sends), None)
            if member is None:
                break
            self._hand_leftover(round_, member)
        if self.closure.closed and not round_.senders:
            for member in [*round_.members, *round_.early]:
                self.readers.fail(member, self._ending)
        while round_.early and not round_.is_full():
            self._let_in(round_, next(iter(round_.early)))
        if round_.is_full() and round_.sender in self.writers.waiting:
            self._drop_gone(round_)
        sender = round_.sender
        if sender is not None and round_.is_full() and sender in self.writers.waiting:
            self.writers.grant(sender, 1)
        elif sender is not None and not round_.is_full() and sender in self.writers.woken:
            self.writers.revoke(sender)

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
                self._drop_gone(round_)
                round_.failure = round_.objection(new)
            if not round_.failure:
                round_.enter(new)
                return
            round_.late = self._size
        for member in [*round_.members, new]:
            round_.late -= 1
            self.line_of(member).fail(member, round_failed(self.label, round_.key, round_.failure))

    def _drop_gone(self, round_: Round) -> None:
        """Members that were cancelled, and have yet to run, neither fill a round nor fail it."""
        for member in [m for m in round_.members if m.caller.has_gone()]:
            self.line_of(member).remove(member)

    def after_close(self) -> None:
        self._ending = Ending(self.closure)
        self._changed.extend(self._rounds.values())
        self.settle()

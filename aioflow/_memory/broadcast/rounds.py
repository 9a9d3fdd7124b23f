"""One round of a broadcast: who has come, and whether they agree."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from aioflow._memory.broadcast.roster import Seat
from aioflow._objects.describing import Facts
from aioflow._waiting.line import WaitingCall

BROADCAST = "broadcast"


class Share(NamedTuple):
    """What one receiver is owed."""

    frozen: Any
    hint: str
    facts: Facts
    operation: str = BROADCAST


class Participant(WaitingCall):
    round: "Round"
    operation = BROADCAST
    value: Any = None
    seat: Seat | None = None
    sends: bool
    facts: Facts
    share: Share | None = None


class Round:
    def __init__(self, key: Hashable, size: int) -> None:
        self.key, self.size = key, size
        self.sender: Participant | None = None
        self.members: dict[Participant, None] = {}
        self.early: OrderedDict[Participant, None] = OrderedDict()
        """Callers that have yet to be let in."""
        self.senders = 0
        """In the round or early."""
        self.one_left = False
        """Whether a rank was given up since the members were last checked."""
        self.failure = ""
        self.late = 0
        """How many members of a failed round have yet to come and hear of it."""
        self.shares: deque[Share] = deque()
        """Committed values whose receivers were cancelled."""
        self._seats: set[Seat | None] = set()
        self._facts: dict[str, Counter[Hashable]] = {"dtype": Counter(), "shape": Counter()}

    def is_full(self) -> bool:
        return len(self.members) == self.size

    def committer(self) -> Participant | None:
        """Return who commits the round: its sender, or in a collective one the first to come."""
        first = next(iter(self.members), None)
        return first if first and first.operation != BROADCAST else self.sender

    def is_idle(self) -> bool:
        return not (self.members or self.early or self.late or self.shares)

    def objection(self, new: Participant) -> str:
        operation = next(iter(self.members), new).operation
        if operation != new.operation:
            return f"one member called {operation}, and another {new.operation}"
        if operation != BROADCAST:
            if new.seat in self._seats:
                return "one rank contributes twice"
        elif new.sends and self.sender is not None:
            return "it has a second sender"
        elif not new.sends and self.sender is None and len(self.members) + 1 == self.size:
            return f"all {self.size} members called recv, so it has no sender"
        for name, fact in new.facts.items():
            for other in self._facts[name]:
                if other != fact:
                    return f"one member has {name} {other}, and another {fact}"
        return ""

    def enter(self, member: Participant) -> None:
        self.members[member] = None
        self._seats.add(member.seat)
        self.sender = member if member.sends else self.sender
        for name, fact in member.facts.items():
            self._facts[name][fact] += 1

    def leave(self, member: Participant) -> None:
        self.early.pop(member, None)
        if member in self.members:
            del self.members[member]
            self._seats.discard(member.seat)
            self.sender = None if member.sends else self.sender
            for name, fact in member.facts.items():
                self._facts[name] -= Counter([fact])

"""Who holds a group's ranks, and whose absence a round cannot survive."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(eq=False)
class Seat:
    rank: int
    joined_at: int
    left_before_at: int
    """When this rank last left, or 0."""
    rounds_before: int
    """How many rounds the group had committed when it joined."""
    kept: dict[Hashable, Any] = field(default_factory=dict)
    """The results of calls that were cancelled after their commit."""


class Loss(NamedTuple):
    seat: Seat
    failure: str | None
    """None for a clean exit."""


class Roster:
    def __init__(self) -> None:
        self.seats: dict[int, Seat] = {}
        self.losses: dict[int, Loss] = {}
        self._left_at: dict[int, int] = {}
        self._clock = 0

    def join(self, rank: int, rounds: int) -> Seat:
        self.losses.pop(rank, None)
        self._clock += 1
        self.seats[rank] = Seat(rank, self._clock, self._left_at.get(rank, 0), rounds)
        return self.seats[rank]

    def leave(self, seat: Seat, failure: str | None) -> None:
        del self.seats[seat.rank]
        self.losses[seat.rank] = Loss(seat, failure)
        self._clock += 1
        self._left_at[seat.rank] = self._clock

    def loss_for(self, seat: Seat | None, rounds: int) -> Loss | None:
        """Return why this caller's round cannot be completed. Failures come first.

        A member that has just begun its next block waits for those that are between theirs.
        """
        if seat is not None and self.seats.get(seat.rank) is not seat:
            return Loss(seat, None)
        for loss in sorted(self.losses.values(), key=lambda loss: loss.failure is None):
            if loss.failure is not None:
                return loss
            if seat and (seat.left_before_at < loss.seat.joined_at or seat.rounds_before < rounds):
                return loss
        return None

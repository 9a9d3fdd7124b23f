"""Which requests make the next batch, and when."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar


class Waiting(Protocol):
    arrived: float


W = TypeVar("W", bound=Waiting)


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    linger: float
    """In seconds."""
    capacity: int | None
    concurrency: int
    reject_when_full: bool


def due_at(waiting: Collection[Waiting], limits: Limits, closed: bool) -> float:
    """Return when a batch of these requests, oldest first, should start."""
    if not waiting:
        return math.inf
    if closed or not limits.linger or len(waiting) >= limits.max_batch_size:
        return -math.inf
    return next(iter(waiting)).arrived + limits.linger


def choose(waiting: Collection[W], limits: Limits, closed: bool, now: float) -> list[W]:
    """Return the batch that should start now, which may be none."""
    if due_at(waiting, limits, closed) > now:
        return []
    return list(islice(waiting, limits.max_batch_size))

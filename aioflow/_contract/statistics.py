"""The snapshots that `statistics()` returns."""

from dataclasses import dataclass
from typing import TypeVar


@dataclass(frozen=True)
class Statistics:
    """A queue's state. A call counts as waiting until it has run again and moved its data."""

    size: int
    capacity: int | None
    closed: bool
    waiting_writers: int
    waiting_readers: int
    total_in: int
    total_out: int

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items())


@dataclass(frozen=True)
class KeyedStatistics(Statistics):
    """The state of a barrier or a broadcast group."""

    incomplete: int
    expired: int


@dataclass(frozen=True)
class MapStatistics(KeyedStatistics):
    """A staging map's state."""

    nbytes: int


@dataclass(frozen=True)
class BatcherStatistics(Statistics):
    """A batcher's state. `waiting_readers` counts the callers that await an answer."""

    batches: int
    mean_batch_size: float
    rejected: int


S = TypeVar("S", bound=Statistics, covariant=True)

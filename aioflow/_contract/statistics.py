"""The snapshots that `statistics()` returns."""

from dataclasses import KW_ONLY, dataclass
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
    _: KW_ONLY
    leased: int = 0
    dropped: int = 0
    dead: int = 0

    def __str__(self) -> str:
        shown = [
            (k, v) for k, v in vars(self).items() if v or k not in ("leased", "dropped", "dead")
        ]
        return ", ".join(f"{name}={value}" for name, value in shown)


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
    failed: int
    timed_out: int


S = TypeVar("S", bound=Statistics, covariant=True)

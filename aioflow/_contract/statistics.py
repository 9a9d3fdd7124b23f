"""The snapshots that `statistics()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Statistics:
    """A call counts as waiting until it has run again and moved its data."""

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
    incomplete: int
    expired: int


@dataclass(frozen=True)
class MapStatistics(KeyedStatistics):
    nbytes: int


@dataclass(frozen=True)
class BatcherStatistics(Statistics):
    batches: int
    mean_batch_size: float
    rejected: int

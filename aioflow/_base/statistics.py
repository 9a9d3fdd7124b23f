"""The snapshots that `statistics()` returns."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeVar

_HIDDEN_IF_ZERO = "leased", "dropped", "dead", "delayed"


@dataclass(frozen=True)
class Statistics:
    """A queue's state. A call counts as waiting until it has run again and moved its data."""

    size: int
    """How many elements, or complete keys, it holds."""
    capacity: int | None
    """Its limit, or `None`."""
    closed: bool
    """Whether it is closed."""
    waiting_writers: int
    """How many writes are waiting."""
    waiting_readers: int
    """How many reads are waiting."""
    total_in: int
    """Elements ever written, dropped ones included, or keys ever completed."""
    total_out: int
    """Elements or keys ever read."""
    _: KW_ONLY
    leased: int = 0
    """Elements that are borrowed now."""
    dropped: int = 0
    """Elements or parts ever dropped."""
    dead: int = 0
    """Dead letters ever made."""
    delayed: int = 0
    """Elements that wait for their time, or for a retry."""

    def __str__(self) -> str:
        shown = [(k, v) for k, v in vars(self).items() if v or k not in _HIDDEN_IF_ZERO]
        return ", ".join(f"{name}={value}" for name, value in shown)


@dataclass(frozen=True)
class KeyedStatistics(Statistics):
    """The state of a barrier or a broadcast group: `Statistics`, and these fields."""

    incomplete: int
    """Keys that lack a part, or a group's keys that are in use."""
    expired: int
    """Keys ever reported as expired."""


@dataclass(frozen=True)
class MapStatistics(KeyedStatistics):
    """A staging map's state: `KeyedStatistics`, and one more field."""

    nbytes: int
    """The bytes that count toward `memory_limit`."""


@dataclass(frozen=True)
class BatcherStatistics(Statistics):
    """A batcher's `Statistics`, whose `waiting_readers` are the callers that await an answer."""

    batches: int
    """Batches started."""
    mean_batch_size: float
    """Their mean number of requests."""
    rejected: int
    """Requests that raised `OverloadedError` because it was full."""
    failed: int
    """Requests that were answered with an exception."""
    timed_out: int
    """Requests whose `timeout_ms` ran out."""


S = TypeVar("S", bound=Statistics, covariant=True)

"""Which requests make the next batch. It is all pure, and `lanes` is its index."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar


class Weighed(Protocol):
    weight: float


W = TypeVar("W", bound=Weighed)


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_batch_weight: float
    linger: float
    """In seconds."""

    # A batcher's alone

    capacity: int | None = None
    concurrency: int = 1
    reject_when_full: bool = False

    def fills(self, count: int, weight: float) -> bool:
        return count >= self.max_batch_size or weight >= self.max_batch_weight

    def due_at(self, count: int, weight: float, oldest: float) -> float:
        """Return when the requests of one key should start: at once if they fill a batch."""
        if not self.linger or self.fills(count, weight):
            return -math.inf
        return oldest + self.linger


def choose(due_keys: Iterable[Iterable[W]], limits: Limits) -> list[W]:
    """Return the next batch, given the requests of the keys that are due, the most urgent first.

    It stops at the first request that does not fit. Passing over a heavy one could starve it.
    """
    requests = next(iter(due_keys), ())
    if limits.max_batch_weight == math.inf:
        return list(islice(requests, limits.max_batch_size))
    batch: list[W] = []
    weight = 0.0
    for request in requests:
        weight += request.weight
        if weight > limits.max_batch_weight:
            break
        batch.append(request)
        if len(batch) == limits.max_batch_size:
            break
    return batch

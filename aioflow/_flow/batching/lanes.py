"""The requests that wait for a batch, by key and by urgency. Every step is logarithmic.

The heaps may hold entries that are out of date. Those are skipped, and swept once they are many.
"""

import heapq
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar

from aioflow._flow.batching.choosing import Limits, choose


class Queued(Protocol):
    key: Hashable
    priority: float
    weight: float
    arrived: float
    serial: int


Q = TypeVar("Q", bound=Queued)


class _Lane(Generic[Q]):
    """The requests of one key."""

    def __init__(self) -> None:
        self.levels: dict[float, OrderedDict[Q, None]] = {}
        """By priority, and each oldest first."""
        self.priorities: list[float] = []
        self.by_age: OrderedDict[Q, None] | None = None
        """Made once lingering requests differ in priority. A single level is in that order."""
        self.count, self.weight = 0, 0.0
        self.stamp = 0
        """Marks its one entry in the heaps that is up to date."""
        self.is_due = False

    def most_urgent(self) -> Q:
        while self.priorities[0] not in self.levels:
            heapq.heappop(self.priorities)
        return next(iter(self.levels[self.priorities[0]]))

    def __iter__(self) -> Iterator[Q]:
        return itertools.chain.from_iterable(self._levels_in_order())

    def _levels_in_order(self) -> Iterator[OrderedDict[Q, None]]:
        """Walk the heap of priorities without changing it."""
        heap, last = self.priorities, None
        frontier = [(heap[0], 0)]
        while frontier:
            priority, place = heapq.heappop(frontier)
            if priority != last and priority in self.levels:
                yield self.levels[priority]
            last = priority
            for child in range(2 * place + 1, min(2 * place + 3, len(heap))):
                heapq.heappush(frontier, (heap[child], child))


class Lanes(Generic[Q]):
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lanes: dict[Hashable, _Lane[Q]] = defaultdict(_Lane)
        self._due: list[tuple[float, int, int, _Lane[Q]]] = []
        """By the priority and the age of each one's most urgent request."""
        self._lingering: list[tuple[float, int, int, _Lane[Q]]] = []
        """By when each is due."""
        self._stamps = itertools.count(1)
        self._now = -math.inf
        self.count = 0

    def add(self, request: Q) -> bool:
        """Return whether that may have changed when the next batch is due."""
        lane = self._lanes[request.key]
        level = lane.levels.get(request.priority)
        is_new_level = level is None
        if level is None:
            level = self._add_level(lane, request.priority)
        level[request] = None
        lane.count += 1
        lane.weight += request.weight
        self.count += 1
        if lane.by_age is not None:
            lane.by_age[request] = None
        if is_new_level or (not lane.is_due and self._limits.fills(lane.count, lane.weight)):
            self._index(lane)
            return True
        return False

    def _add_level(self, lane: _Lane[Q], priority: float) -> OrderedDict[Q, None]:
        if self._limits.linger and lane.levels and lane.by_age is None:
            [only_level] = lane.levels.values()
            lane.by_age = only_level.copy()
        level = lane.levels[priority] = OrderedDict()
        heapq.heappush(lane.priorities, priority)
        return level

    def remove(self, requests: list[Q]) -> None:
        """They must have one key."""
        key = requests[0].key
        lane = self._lanes[key]
        levels, by_age, weight = lane.levels, lane.by_age, lane.weight
        for request in requests:
            level = levels[request.priority]
            del level[request]
            if not level:
                del levels[request.priority]
            if by_age is not None:
                del by_age[request]
            weight -= request.weight
        lane.weight = weight
        lane.count -= len(requests)
        self.count -= len(requests)
        if len(lane.priorities) > 2 * len(lane.levels):
            lane.priorities = sorted(lane.levels)
        if lane.count:
            self._index(lane)
        else:
            lane.stamp = 0
            del self._lanes[key]
            self._sweep()

    def due_at(self) -> float:
        if self._first(self._due):
            return -math.inf
        return self._lingering[0][0] if self._first(self._lingering) else math.inf

    def advance(self, now: float) -> None:
        """Let lanes that have lingered until `now` be due. With infinity, all are, for good."""
        self._now = max(self._now, now)
        while (lane := self._first(self._lingering)) and self._lingering[0][0] <= self._now:
            self._index(lane)

    def next_batch(self) -> list[Q]:
        lane = self._first(self._due)
        return choose([lane] if lane else [], self._limits)

    def short_batch(self, key: Hashable) -> list[Q]:
        """Return the next batch of a key that has requests, though it may not be due."""
        return choose([self._lanes[key]], self._limits)

    def _index(self, lane: _Lane[Q]) -> None:
        lane.stamp = next(self._stamps)
        first = lane.most_urgent()
        oldest = next(iter(lane.by_age)) if lane.by_age else first
        due_at = self._limits.due_at(lane.count, lane.weight, oldest.arrived)
        lane.is_due = due_at <= self._now
        if lane.is_due:
            heapq.heappush(self._due, (first.priority, first.serial, lane.stamp, lane))
        else:
            heapq.heappush(self._lingering, (due_at, 0, lane.stamp, lane))
        self._sweep()

    def _first(self, heap: list[tuple[float, int, int, _Lane[Q]]]) -> _Lane[Q] | None:
        while heap and heap[0][2] != heap[0][3].stamp:
            heapq.heappop(heap)
        return heap[0][3] if heap else None

    def _sweep(self) -> None:
        if len(self._due) + len(self._lingering) > 2 * len(self._lanes):
            for heap in (self._due, self._lingering):
                heap[:] = sorted(entry for entry in heap if entry[2] == entry[3].stamp)

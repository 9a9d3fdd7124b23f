"""What `aioflow.metrics` reads: the statistics of whatever has a name, and observations.

A finaliser runs at any moment, in any thread, so nothing that it calls here waits for a lock.
"""

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from typing import Any, Protocol

from aioflow._base.names import Names
from aioflow._workers.forks import after_fork

Labels = tuple[str, ...]
Values = dict[str, float]
"""Numbers, by the fields of the statistics."""


class Measured(Protocol):
    names: Names

    def statistics(self) -> Any:
        """Return a dataclass of numbers. Any thread may ask, and it changes nothing."""


def labels_of(names: Names) -> Labels:
    """Both formats are UTF-8, which has no lone surrogates."""
    texts = names.kind, names.name or "", names.container
    return tuple(text.encode("utf-8", "backslashreplace").decode() for text in texts)


class Entry:
    """Has the exporters count an object, until the object's finaliser calls `close`."""

    _is_finalizing = staticmethod(sys.is_finalizing)  # by then, this module's names may be gone

    def __init__(self, measured: Measured) -> None:
        self.labels = labels_of(measured.names)
        _live[self] = weakref.ref(measured)

    def close(self, measured: Measured) -> None:
        if self._is_finalizing():
            return
        _live.pop(self, None)  # first, so that no exporter finds it alive after it has departed
        for reference in _all_sums.copy():
            if exported := reference():
                exported.depart(self, measured.statistics())


class _Escort:
    """A finaliser for an object that has none. Each holds the other, so they go together."""

    def __init__(self, measured: Measured) -> None:
        self._measured, self._entry = measured, Entry(measured)

    def __del__(self) -> None:
        self._entry.close(self._measured)


def measure(other: Measured) -> None:
    """Export the statistics of something that is not tracked. It must have a `__dict__`."""
    setattr(other, "_escort", _Escort(other))  # noqa: B010


class Sums:
    """One exporter's sums. A counter gains what each object adds, and outlives the objects."""

    def __init__(self, counters: Collection[str], gauges: Collection[str]) -> None:
        self._counters, self._gauges = counters, gauges
        self._totals: dict[Labels, Values] = {}
        self._counted: dict[Entry, Values] = {}
        """How much of each live object's counts is in the totals."""
        self._departed: deque[tuple[Entry, Any]] = deque()
        self.lock = threading.Lock()
        _all_sums.add(weakref.ref(self, _all_sums.discard))

    def read(self) -> dict[Labels, Values]:
        """Return the counters, and the gauges of the objects that are in use."""
        with self.lock:
            live = [(entry, each) for entry, ref in _live.copy().items() if (each := ref())]
            gauges: dict[Labels, Values] = {}
            for entry, each in live:
                statistics = each.statistics()
                self._count(entry, statistics)
                if not getattr(each, "deleted", False):
                    sums = gauges.setdefault(entry.labels, {})
                    for field, value in _values(statistics, self._gauges).items():
                        sums[field] = sums.get(field, 0) + value
            self._count_the_departed()
            return {labels: sums | gauges.get(labels, {}) for labels, sums in self._totals.items()}

    def depart(self, entry: Entry, statistics: object) -> None:
        """Take an object's last statistics. If it is busy, its next user counts them."""
        self._departed.append((entry, statistics))
        if self.lock.acquire(blocking=False):
            try:
                self._count_the_departed()
            finally:
                self.lock.release()

    def _count_the_departed(self) -> None:
        while self._departed:
            entry, statistics = self._departed.popleft()
            self._count(entry, statistics)
            del self._counted[entry]

    def _count(self, entry: Entry, statistics: object) -> None:
        totals = self._totals.setdefault(entry.labels, {})
        counted = self._counted.setdefault(entry, {})
        for field, value in _values(statistics, self._counters).items():
            gain = max(0, value - counted.get(field, 0))
            counted[field] = counted.get(field, 0) + gain
            totals[field] = totals.get(field, 0) + gain


def _values(statistics: object, fields: Collection[str]) -> Values:
    found = {field: getattr(statistics, field, None) for field in fields}
    return {field: value for field, value in found.items() if value is not None}


_live: dict[Entry, weakref.ref[Measured]] = {}
_all_sums: set[weakref.ref[Sums]] = set()
observers: list[Callable[[Names, str, float], None]] = []
"""Each gets every value of the histograms of named objects."""


def observe(names: Names, histogram: str, value: float) -> None:
    for observer in observers:
        observer(names, histogram, value)


def _after_fork() -> None:
    """The thread that held a lock is not in the child."""
    for reference in _all_sums.copy():
        if exported := reference():
            exported.lock = threading.Lock()


after_fork(_after_fork)

"""What `aioflow.metrics` reads, besides the tracked objects: other statistics, and observations."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from aioflow._contract.names import Names
from aioflow._waiting import tracking


class Measured(Protocol):
    names: Names

    def statistics(self) -> Any:
        """Return a dataclass of numbers. Any thread may ask, and it changes nothing."""


_others: weakref.WeakValueDictionary[int, Measured] = weakref.WeakValueDictionary()
observers: list[Callable[[Names, str, float], None]] = []
"""Each gets every value of the histograms of named objects."""


def measure(other: Measured) -> None:
    _others[id(other)] = other


def observe(names: Names, histogram: str, value: float) -> None:
    for observer in observers:
        observer(names, histogram, value)


def snapshots() -> list[tuple[Names, Any]]:
    """Return the statistics of everything that is alive and has a name."""
    named = [each for each in tracking.live() if each.names.name is not None]
    others = filter(None, [ref() for ref in _others.valuerefs()])
    return [
        *((each.names, each.look(each.statistics)) for each in named),
        *((each.names, each.statistics()) for each in others),
    ]

"""A weak list of this process's objects, for test reports. The plugin finds it by its name."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from aioflow._waiting.measuring import Entry
from aioflow._waiting.rules import Rules

_serials = itertools.count()
_live: weakref.WeakValueDictionary[int, Rules[Any]] = weakref.WeakValueDictionary()
_tracking = ContextVar("aioflow tracking", default=True)
recorders: list[list[Rules[Any]]] = []
"""Each list here is given every new object."""


def track(rules: Rules[Any]) -> None:
    if _tracking.get():
        _live[next(_serials)] = rules
        if rules.names.name is not None and rules.metrics_entry is None:
            rules.metrics_entry = Entry(rules)
        for recorder in recorders:
            recorder.append(rules)


@contextmanager
def untracked() -> Iterator[None]:
    """Keep the objects made in this block out of test reports: they are not the user's."""
    token = _tracking.set(False)
    try:
        yield
    finally:
        _tracking.reset(token)


def live() -> list[Rules[Any]]:
    """Return the objects that are still referenced, oldest first."""
    return [
        rules for ref in _live.valuerefs() if (rules := ref()) and not rules.deleted
    ]  # thread-safe

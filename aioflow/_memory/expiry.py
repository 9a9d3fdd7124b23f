"""`ttl_ms`, `on_expire` and `remember_ms`, for barriers and maps."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

from aioflow._objects.expiry import Expired, KeyOptions, report
from aioflow._waiting.deadlines import Deadlines, OnDue


class Expiry:
    def __init__(self, label: str, options: KeyOptions, on_due: OnDue, on_forgotten: OnDue) -> None:
        self._label, self._options = label, options
        ttl_ms, remember_ms = options["ttl_ms"], options["remember_ms"]
        self._ttl, self._remember = (ttl_ms or 0) / 1000, (remember_ms or 0) / 1000
        self._ends = None if ttl_ms is None else Deadlines(on_due)
        self.memory = None if remember_ms is None else Deadlines(on_forgotten)
        """The keys that have completed or expired lately, if repeated parts are to be dropped."""
        self.timers = [each for each in (self._ends, self.memory) if each is not None]
        self.total = 0

    def start(self, keys: Iterable[Hashable]) -> None:
        if self._ends is not None:
            self._ends.start(keys, self._ttl)

    def stop(self, keys: Iterable[Hashable]) -> None:
        if self._ends is not None:
            self._ends.stop(keys)

    def remember(self, keys: Sequence[Hashable]) -> None:
        if self.memory is not None:
            self.memory.start(keys, self._remember)

    def count(self, ended: list[Expired]) -> Callable[[], None]:
        """Count keys that have ended, and return the callback that reports them."""
        self.total += len(ended)
        return partial(report, self._label, self._options["on_expire"], ended)

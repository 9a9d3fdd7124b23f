"""`ttl_ms` and `on_expire`, for barriers and maps."""

from collections.abc import Hashable, Iterable

from aioflow._contract.expiry import Expired, OnExpire, check_ttl, report
from aioflow._waiting.deadlines import Deadlines, OnDue


class Expiry:
    def __init__(
        self, label: str, ttl_ms: float | None, on_expire: OnExpire | None, on_due: OnDue
    ) -> None:
        self._label = label
        self.ttl_ms = check_ttl(ttl_ms, on_expire)
        self.on_expire = on_expire
        self.timers = [] if self.ttl_ms is None else [Deadlines(self.ttl_ms / 1000, on_due)]
        self.total = 0

    def start(self, keys: Iterable[Hashable]) -> None:
        for deadlines in self.timers:
            deadlines.start(keys)

    def stop(self, keys: Iterable[Hashable]) -> None:
        for deadlines in self.timers:
            deadlines.stop(keys)

    def report(self, ended: list[Expired]) -> None:
        """The object must have settled, since `on_expire` may use it."""
        self.total += len(ended)
        report(self._label, self.on_expire, ended)

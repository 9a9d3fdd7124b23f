"""Keys that end after `ttl_ms`, for barriers and maps: their deadlines, timer and reports."""

import logging
import math
from asyncio import AbstractEventLoop, TimerHandle
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._local.primitive import Primitive
from aioflow._waiting.line import running_loop, wrong_thread

_log = logging.getLogger("aioflow")


@dataclass(frozen=True)
class Expired:
    """A key that ran out of time, or that a cancelling close dropped."""

    key: Any
    parts: dict[Any, Any]
    """The values that had arrived, by component name or position."""
    missing: tuple[Any, ...]
    """The components that had not."""


OnExpire = Callable[[Expired], object]


def check_ttl(ttl_ms: float | None, on_expire: OnExpire | None) -> float | None:
    """Check both settings, and return `ttl_ms`, or None if keys never expire."""
    arguments.callback("on_expire", on_expire)
    seconds = math.inf if ttl_ms is None else arguments.duration("ttl_ms", ttl_ms)
    if seconds == 0:
        raise InvalidArgumentError("ttl_ms=0 would end every key at once: use None for no limit")
    return None if ttl_ms is None or seconds == math.inf else float(ttl_ms)


def expired(key: Hashable, names: list[Any], parts: dict[int, Any]) -> Expired:
    """Return the report of a key whose parts are given by position."""
    missing = tuple(name for place, name in enumerate(names) if place not in parts)
    return Expired(key, {names[place]: parts[place] for place in sorted(parts)}, missing)


def report(label: str, on_expire: OnExpire | None, ended: Expired) -> None:
    if on_expire is None:
        key = arguments.brief(ended.key)
        _log.warning("%s dropped key %s, missing %s", label, key, list(ended.missing))
        return
    try:
        on_expire(ended)
    except Exception as error:
        loop = running_loop()
        message = f"on_expire of {label} raised"
        if loop is None:
            _log.exception(message)
        else:
            loop.call_exception_handler({"message": message, "exception": error})


class Expiring(Primitive):
    """All keys live equally long, so their order of arrival is their order of expiry.

    Deadlines are on the object's own clock, which is the loop's plus an offset. The offset
    carries the time that keys have left over to another loop, whose clock may be unrelated.
    """

    def _open_expiry(self, ttl_ms: float | None, on_expire: OnExpire | None) -> None:
        ttl_ms = self._settings["ttl_ms"] = check_ttl(ttl_ms, on_expire)
        self._ttl = None if ttl_ms is None else ttl_ms / 1000
        self._on_expire = on_expire
        self._expired = 0
        self._clock = _Clock()

    def _expire(self, keys: list[Hashable]) -> None:
        """End the keys whose time is up, and pass them to `_report`."""
        raise NotImplementedError

    def _adopt_callbacks(self, other: Any) -> None:
        self._on_expire = self._on_expire or other._on_expire

    def _guard(self) -> None:
        super()._guard()
        if self._ttl is not None and not self._follow_loop():
            raise wrong_thread(self._label)

    def _follow_loop(self) -> bool:
        """Move the timer to the running loop, unless it is armed on one in another thread."""
        clock = self._clock
        if self._ttl is None or (loop := running_loop()) is clock.loop:
            return True
        if clock.timer is not None and clock.loop is not None and clock.loop.is_running():
            return False
        if loop is not None:
            clock.disarm()
            clock.offset, clock.loop = clock.now() - loop.time(), loop
            self._arm()
        return True

    def _start_clocks(self, keys: Iterable[Hashable]) -> None:
        if self._ttl is not None:
            self._clock.deadlines.update(dict.fromkeys(keys, self._clock.now() + self._ttl))
            self._arm()

    def _stop_clocks(self, keys: Iterable[Hashable]) -> None:
        deadlines = self._clock.deadlines
        if deadlines:
            for key in keys:
                deadlines.pop(key, None)
            if not deadlines:
                self._clock.disarm()

    def _arm(self) -> None:
        clock = self._clock
        if clock.timer is None and clock.deadlines and clock.loop and not clock.loop.is_closed():
            due = next(iter(clock.deadlines.values()))
            # An empty context: no caller's variables should reach on_expire or stay alive.
            clock.timer = clock.loop.call_at(due - clock.offset, self._ring, due, context=Context())

    def _ring(self, due: float) -> None:
        clock = self._clock
        clock.timer = None
        now = max(due, clock.now())  # a loop may run a timer a little early
        keys = []
        while clock.deadlines and next(iter(clock.deadlines.values())) <= now:
            keys.append(clock.deadlines.popitem(last=False)[0])
        self._arm()
        self._expire(keys)

    def _report(self, ended: list[Expired]) -> None:
        """Settle first: `on_expire` may use the object."""
        self._expired += len(ended)
        self._settle()
        for each in ended:
            report(self._label, self._on_expire, each)


class _Clock:
    def __init__(self) -> None:
        self.deadlines: OrderedDict[Hashable, float] = OrderedDict()
        self.loop: AbstractEventLoop | None = None
        self.timer: TimerHandle | None = None
        self.offset = 0.0

    def now(self) -> float:
        return self.offset + (0 if self.loop is None else self.loop.time())

    def disarm(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None

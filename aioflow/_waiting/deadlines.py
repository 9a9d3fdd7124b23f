"""One timer for many keys that all live equally long."""

from asyncio import AbstractEventLoop
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextvars import Context
from typing import Any, Protocol
from weakref import WeakMethod

from aioflow._workers.portal import running_loop

OnDue = Callable[[list[Any]], None]


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """An event loop, or what a thread-safe object has in its place."""

    def time(self) -> float: ...
    def call_at(self, when: float, callback: Any, *args: Any, context: Context) -> Cancellable: ...
    def is_closed(self) -> bool: ...


class Deadlines:
    """Calls a method with the keys whose time is up. They end in their order of arrival.

    Deadlines are on the object's own clock, which is the loop's plus an offset. The offset
    carries the time that keys have left over to another loop, whose clock may be unrelated.
    """

    def __init__(self, seconds: float, on_due: OnDue) -> None:
        self._seconds = seconds
        self._on_due = WeakMethod(on_due)  # only an armed timer keeps the method's object alive
        self._due: OrderedDict[Hashable, float] = OrderedDict()
        self._loop: Clock | None = None
        self._timer: Cancellable | None = None
        self._offset = 0.0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._due

    def start(self, keys: Iterable[Hashable]) -> None:
        self._due.update(dict.fromkeys(keys, self._now() + self._seconds))
        self._arm()

    def stop(self, keys: Iterable[Hashable]) -> None:
        if self._due:
            for key in keys:
                self._due.pop(key, None)
            if not self._due:
                self._disarm()

    def use(self, clock: Clock) -> None:
        self._disarm()
        self._offset, self._loop = self._now() - clock.time(), clock
        self._arm()

    def follow_loop(self) -> bool:
        """Move the timer to the running loop, unless it is armed on one in another thread."""
        loop = running_loop()
        if loop is self._loop:
            return True
        if not isinstance(self._loop, AbstractEventLoop | None):
            return True  # it needs none
        if self._timer is not None and self._loop is not None and self._loop.is_running():
            return False
        if loop is not None:
            self.use(loop)
        return True

    def _now(self) -> float:
        return self._offset + (0 if self._loop is None else self._loop.time())

    def _arm(self) -> None:
        loop, on_due = self._loop, self._on_due()
        if self._timer is None and self._due and on_due and loop and not loop.is_closed():
            due = next(iter(self._due.values()))
            # An empty context: no caller's variables should reach a callback or stay alive.
            when = due - self._offset
            self._timer = loop.call_at(when, self._ring, due, on_due, context=Context())

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self, due: float, on_due: OnDue) -> None:
        self._timer = None
        now = max(due, self._now())  # a loop may run a timer a little early
        keys = []
        while self._due and next(iter(self._due.values())) <= now:
            keys.append(self._due.popitem(last=False)[0])
        self._arm()
        on_due(keys)

"""One timer for the deadlines of many keys."""

import heapq
import itertools
import math
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Hashable, Iterable
from contextvars import Context
from typing import Any, Protocol, TypeGuard
from weakref import WeakMethod

from aioflow._workers.portal import running_loop

OnDue = Callable[[list[Any]], None]
_Group = tuple[float, int, tuple[Hashable, ...]]
"""A deadline, a serial number, and the keys that were started together, running or not."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """An event loop, or what a thread-safe object has in its place."""

    def time(self) -> float: ...
    def call_at(self, when: float, callback: Any, *args: Any, context: Context) -> Cancellable: ...
    def is_closed(self) -> bool: ...


class _RequestedTimer:
    """Stands for a timer until its loop has set it, which another thread may not do."""

    def cancel(self) -> None:
        """The request stands, since setting the timer afresh does no harm."""


def _runs_in_another_thread(clock: Clock) -> TypeGuard[AbstractEventLoop]:
    is_running = isinstance(clock, AbstractEventLoop) and clock.is_running()
    return is_running and clock is not running_loop()


class Deadlines:
    """Calls a method with the keys whose time is up, in that order. Ties end in order of arrival.

    Deadlines are on the object's own clock, which is the loop's plus an offset. The offset
    carries the time that keys have left over to another loop, whose clock may be unrelated. With
    `waits_for_a_loop`, that clock stands still until it has one.
    """

    def __init__(self, on_due: OnDue, *, waits_for_a_loop: bool = True) -> None:
        self._waits_for_a_loop = waits_for_a_loop
        self._on_due = WeakMethod(on_due)  # only an armed timer keeps the method's object alive
        self._group_numbers: dict[Hashable, int] = {}
        """By key, for those that are running."""
        self._heap: list[_Group] = []
        self._numbers = itertools.count()
        self._started = 0
        """How many keys there have been since it was last tidied."""
        self._loop: Clock | None = None
        self._timer: Cancellable | None = None
        self._rings_at = self._offset = 0.0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._group_numbers

    def start(self, keys: Iterable[Hashable], seconds: float) -> None:
        """A key that is running starts again.

        Store the keys first: a loop in another thread may end them before this returns.
        """
        due, number, started = self._now() + seconds, next(self._numbers), tuple(keys)
        for key in started:
            self._group_numbers[key] = number
        self._started += len(started)
        will_end = bool(started) and seconds < math.inf
        if will_end:
            heapq.heappush(self._heap, (due, number, started))
        self._tidy()
        if will_end and (self._timer is None or due < self._rings_at):
            self._rearm()

    def stop(self, keys: Iterable[Hashable]) -> None:
        if self._group_numbers:
            for key in keys:
                self._group_numbers.pop(key, None)
            if self._group_numbers:
                self._tidy()
            else:
                self.stop_all()

    def stop_all(self) -> None:
        self._group_numbers.clear()
        self._heap.clear()
        self._started = 0
        self._disarm()

    def catch_up(self) -> None:
        """End the keys that are due, though the timer has had no chance to ring."""
        if self._heap and self._heap[0][0] <= self._now() and (on_due := self._on_due()):
            self._disarm()
            self._ring(-math.inf, on_due)

    def use(self, clock: Clock) -> None:
        self._disarm()
        self._offset = self._now() - clock.time() if self._heap else 0
        self._loop = clock
        self._arm()

    def is_stranded(self) -> bool:
        """Whether keys have deadlines that no running loop will end."""
        loop = self._loop
        is_stopped = loop is None or (isinstance(loop, AbstractEventLoop) and not loop.is_running())
        return is_stopped and bool(self._group_numbers)

    def follow_loop(self) -> bool:
        """Move the timer to the running loop, unless it is armed on one in another thread.

        In a thread with no loop, a clock that waits for a loop stays on the last. Others leave it.
        """
        loop = running_loop()
        if loop is self._loop:
            return True
        if not isinstance(self._loop, AbstractEventLoop | None):
            return True  # it needs none
        if self._loop is not None and self._loop.is_running():
            if self._timer is not None:
                return False
            if not self._waits_for_a_loop:
                self._loop = None  # so that the timer does not refuse this thread's next call
        if loop is not None:
            self.use(loop)
        return True

    def _now(self) -> float:
        if self._loop is None:
            return 0 if self._waits_for_a_loop else time.monotonic()
        return self._offset + self._loop.time()

    def _running(self, number: int, keys: Iterable[Hashable]) -> tuple[Hashable, ...]:
        number_of = self._group_numbers.get
        return tuple([key for key in keys if number_of(key) == number])

    def _tidy(self) -> None:
        """Once most keys have ended, give back their memory. A dict does not shrink by itself."""
        if self._started < 4 * len(self._group_numbers) + 64:
            return
        groups = [(due, number, self._running(number, keys)) for due, number, keys in self._heap]
        self._heap = sorted(group for group in groups if group[2])
        self._group_numbers = dict(self._group_numbers)
        self._started = len(self._group_numbers)

    def _arm(self) -> None:
        if self._timer is not None or not self._heap:
            return
        loop, on_due = self._loop, self._on_due()
        if on_due and loop and not loop.is_closed():
            due = self._rings_at = self._heap[0][0]
            # An empty context: no caller's variables should reach a callback or stay alive.
            when, context = due - self._offset, Context()
            try:
                if _runs_in_another_thread(loop):
                    self._timer = _RequestedTimer()
                    loop.call_soon_threadsafe(self._arm_as_requested, on_due, context=context)
                else:
                    self._timer = loop.call_at(when, self._ring, due, on_due, context=context)
            except RuntimeError:
                self._timer = None
                if not loop.is_closed():  # its thread may have closed it meanwhile
                    raise

    def _arm_as_requested(self, on_due: OnDue) -> None:
        """The request holds `on_due` to keep its object alive, as a timer does."""
        self._rearm()

    def _rearm(self) -> None:
        self._disarm()
        self._arm()

    def _disarm(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _ring(self, due: float, on_due: OnDue) -> None:
        self._timer = None
        now = max(due, self._now())  # a loop may run a timer a little early
        keys: dict[Hashable, None] = {}
        while self._heap and self._heap[0][0] <= now:
            _, number, started = heapq.heappop(self._heap)
            keys |= dict.fromkeys(self._running(number, started))
        self.stop(keys)
        self._arm()
        if keys:
            on_due(list(keys))

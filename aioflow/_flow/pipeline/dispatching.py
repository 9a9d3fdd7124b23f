"""Which item starts next, in a step with `serial_by` or `max_workers`.

Other steps give each item to their workers at once. Here it waits, holding no worker, until its key
is free and the step has fewer calls than it may make. So does a retry.

Invariants:
- An unfinished item is active, startable, pausing before a retry, or in the line of its key.
- A key is in `_lines` while one of its items is outside the line, or while it is held after one.
- Of the startable items, the oldest goes first.
"""

import asyncio
import heapq
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from aioflow._flow.pipeline.item import Item
from aioflow._workers.calls import call_on_the_loop

NO_KEY: Hashable = object()


class _Place(NamedTuple):
    serial: int
    item: Item
    key: Hashable


class Dispatcher:
    """Gives items to `start`. Each comes back through `finish` or `retry`.

    Args:
        reserves_a_worker: Whether an item can keep its worker until all older ones have finished.
            Then one is kept for the oldest, which would otherwise wait for ever.
    """

    def __init__(
        self, start: Callable[[Item], None], workers: int, reserves_a_worker: bool
    ) -> None:
        self._start, self._reserves_a_worker = start, reserves_a_worker
        self.workers = workers
        self.active: set[Item] = set()
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count()
        self._unfinished: OrderedDict[Item, _Place] = OrderedDict()
        self._startable: list[_Place] = []
        self._lines: dict[Hashable, deque[_Place]] = {}
        self._retrying: set[Item] = set()
        """Those without a key, from their failure to their next start. They keep new items out, or
        a server that is down would use up the retries of a whole window."""
        self._timers: dict[object, asyncio.TimerHandle] = {}
        self._is_halted = False

    @property
    def do_items_wait(self) -> bool:
        """Whether more workers would have something to do."""
        return bool(self._startable)

    def add(self, item: Item, key: Hashable) -> None:
        self._unfinished[item] = place = _Place(next(self._serials), item, key)
        if key in self._lines:
            self._lines[key].append(place)
            return
        if key is not NO_KEY:
            self._lines[key] = deque()
        self._make_startable(place)

    def finish(self, item: Item, pause: float, abandoned: list[Future[Any]]) -> None:
        """Its key is free after so many seconds, and once what it has left running has ended."""
        self.active.remove(item)
        key = self._unfinished.pop(item).key
        if key is not NO_KEY:
            self._after(pause, abandoned, partial(self._free, key))
        self._dispatch()

    def retry(self, item: Item, pause: float, abandoned: list[Future[Any]]) -> None:
        self.active.remove(item)
        place = self._unfinished[item]
        if place.key is NO_KEY:
            self._retrying.add(item)
            abandoned = []
        self._after(pause, abandoned, partial(self._make_startable, place))
        self._dispatch()

    def halt(self) -> None:
        self._is_halted = True
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _free(self, key: Hashable) -> None:
        if line := self._lines[key]:
            self._make_startable(line.popleft())
        else:
            del self._lines[key]

    def _make_startable(self, place: _Place) -> None:
        heapq.heappush(self._startable, place)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._startable and not self._is_halted and self._may_start(self._startable[0].item):
            item = heapq.heappop(self._startable).item
            self._retrying.discard(item)
            self.active.add(item)
            self._start(item)

    def _may_start(self, item: Item) -> bool:
        taken = len(self.active) + (0 if item in self._retrying else len(self._retrying))
        if self._reserves_a_worker:
            oldest = next(iter(self._unfinished))
            if item is oldest:
                return True
            taken += oldest not in self.active
        return taken < self.workers

    def _after(self, pause: float, abandoned: list[Future[Any]], then: Callable[[], None]) -> None:
        if self._is_halted:
            return
        if pause:
            token = object()

            def ring() -> None:
                del self._timers[token]
                self._after(0, abandoned, then)

            self._timers[token] = self._loop.call_later(pause, ring)
        elif abandoned:
            go_on = partial(self._after, 0, abandoned[1:], then)
            abandoned[0].add_done_callback(lambda _: call_on_the_loop(self._loop, go_on))
        else:
            then()

"""Waiting for the first of several sources, and taking from that one alone."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import DeadlineExceededError, InvalidArgumentError, OutOfRangeError
from aioflow._objects.reading import Poll, Readable
from aioflow._waiting.race import Race
from aioflow._waiting.seam import Caller, Operation
from aioflow._waiting.task_driver import this_thread

_NOTHING, _UNSURE = Poll.NOTHING, Poll.UNSURE


async def select(*sources: Any, timeout_ms: float | None = None) -> tuple[Any, Any]:
    """Wait for an element from any source, and return `(source, value)`.

    A source is a queue, subscription, barrier or map, read as by `await source`, or an
    `asyncio.Event`, whose value is None. Of those that are ready, the first named wins. Those that
    have ended are passed over.

    Raises:
        OutOfRangeError: Every source but the events has ended.
        BrokenError: A source was closed with an error.

    Cancellation:
        A call that is cancelled or times out takes nothing from any source.
    """
    timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
    check_sources("select", sources, takes_events=True)
    return _without_waiting(sources) or await first_of(list(sources), timeout)


def check_sources(call: str, sources: Sequence[Any], takes_events: bool) -> None:
    for kind in set(map(type, sources)):
        if not (issubclass(kind, Readable) or (takes_events and issubclass(kind, asyncio.Event))):
            source = next(each for each in sources if type(each) is kind)
            kinds = "queue, subscription, barrier or map" + ", or an asyncio.Event" * takes_events
            raise InvalidArgumentError(
                f"{call}: a source must be a {kinds}; got {arguments.brief(source)}"
            )
    if not sources:
        raise InvalidArgumentError(f"{call} needs at least one source")
    if len(set(sources)) < len(sources):
        raise InvalidArgumentError(f"{call}: the same source is given twice")


def start_of_a_read(source: Readable[Any] | asyncio.Event) -> Callable[[], Operation[Any]]:
    if isinstance(source, asyncio.Event):
        return partial(EventWait, source)
    storage = source._flow_storage
    if storage.is_thread_safe:
        return lambda: storage.for_any_task(storage.read_op())
    return storage.read_op


def _is_event(source: object) -> bool:
    return isinstance(source, asyncio.Event)


def _without_waiting(sources: Sequence[Any]) -> tuple[Any, Any] | None:
    """The fast path: take from a source that has an element, if those before surely have none."""
    driver = this_thread.driver
    if driver.budget:
        for source in sources:
            if isinstance(source, asyncio.Event):
                value = None if source.is_set() else _NOTHING
            else:
                value = source._flow_storage.poll()
            if value is _UNSURE:
                break
            if value is not _NOTHING:
                driver.budget -= 1
                return source, value
    return None


async def first_of(sources: list[Any], timeout: float | None) -> tuple[Any, Any]:
    """Return the first element. Sources that turn out to have ended are removed from the list."""
    deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
    while True:
        race = Race(list(map(start_of_a_read, sources)))
        outcome = await this_thread.driver.run(race, timeout)
        winner = outcome and (sources[outcome[0]], outcome[1])
        if race.ended:
            sources[:] = [each for place, each in enumerate(sources) if place not in race.ended]
        if winner:
            return winner
        if race.ended and all(map(_is_event, sources)):
            raise OutOfRangeError("select: every source has ended")
        if race.timed_out:
            raise DeadlineExceededError(f"select timed out over {arguments.brief(sources)}")
        if deadline is not None:
            timeout = max(0, deadline - asyncio.get_running_loop().time())


class EventWait:
    """An event has no callbacks, so this takes the first step of its `wait` by hand."""

    remote = False

    def __init__(self, event: asyncio.Event) -> None:
        self._event = event
        self._wait: Coroutine[Any, Any, Any] | None = None
        self._future: asyncio.Future[Any] | None = None
        self._late = False

    def enlist(self, caller: Caller) -> None:
        self._caller = caller
        if not self._event.is_set():
            self._wait = self._event.wait()
            self._future = future = self._wait.send(None)
            future.add_done_callback(self._wake)

    def _wake(self, _: object) -> None:
        if self._wait is not None:
            self._caller.wake()

    def succeeded(self) -> bool:
        return self._future is None or self._future.done()

    def ready(self) -> bool:
        return self._late or self.succeeded()

    def last_chance(self) -> None:
        if not self._late:
            self._late = True
            self._caller.wake()

    def commit(self) -> None:
        self.withdraw()
        if not self.succeeded():
            raise DeadlineExceededError

    def withdraw(self) -> None:
        if self._wait is not None:
            self._wait.close()
            self._wait = None

    def describe(self) -> str:
        return "an asyncio.Event"

"""Reading several sources in turn, until all have ended.

A step does not join the line of every source. The read of an idle queue *stands*: it keeps its
place in line from step to step. Between steps it *rests*: it does not count as waiting, and what
would wake it drops it from its line instead, so nothing is held for it. Its queue then goes back on
the list of sources that a step asks. A read stands only while it is alone in its line, so a step
never passes a call that began to wait before it.
"""

import math
import weakref
from asyncio import AbstractEventLoop, get_running_loop
from bisect import bisect_right, insort
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any

from aioflow._base.errors import OutOfRangeError
from aioflow._flow.select import check_sources, first_of, start_of_a_read
from aioflow._objects.reading import Poll
from aioflow._waiting.line import Line
from aioflow._waiting.race import Race, describe_all
from aioflow._waiting.seam import NOT_YET, Caller, Operation
from aioflow._waiting.task_driver import this_thread

_NOTHING, _UNSURE = Poll.NOTHING, Poll.UNSURE


def merge(*sources: Any) -> AsyncIterator[tuple[Any, Any]]:
    """Iterate over `(source, value)` until every source has ended. Ready ones take turns.

    Cancellation:
        It holds no element between steps, and can go on after a step was cancelled.
    """
    check_sources("merge", sources, takes_events=False)
    return Merge(sources)


class Turns:
    """Sources in the order of their turns. One that leaves for a while comes back to its place."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources = list(sources)
        self._places = {source: place for place, source in enumerate(sources)}
        self._next_place = 0

    def until_turn_of(self, source: object) -> int:
        return (self._places[source] - self._next_place) % len(self._places)

    def add(self, source: object) -> None:
        if self.sources:
            insort(self.sources, source, key=self.until_turn_of)
        else:
            self.sources.append(source)

    def add_all(self, sources: Iterable[Any]) -> None:
        self.sources += sources
        self.sources.sort(key=self.until_turn_of)

    def remove(self, source: object) -> None:
        sources = self.sources
        del sources[0 if sources[0] is source else self._count_up_to(source) - 1]

    def remove_all(self, sources: Iterable[Any]) -> None:
        if gone := set(sources):
            self.sources = [source for source in self.sources if source not in gone]

    def move_past(self, source: object) -> None:
        sources = self.sources
        if sources and sources[0] is source:
            sources.append(sources.pop(0))
        elif sources:
            after = self._count_up_to(source)
            self.sources = sources[after:] + sources[:after]
        self._next_place = self._places[source] + 1

    def _count_up_to(self, source: object) -> int:
        return bisect_right(self.sources, self.until_turn_of(source), key=self.until_turn_of)


class Merge(AsyncIterator[tuple[Any, Any]]):
    def __init__(self, sources: Sequence[Any]) -> None:
        self._to_ask = Turns(sources)
        """The sources that have not ended, and whose read does not stand."""
        self._standing = StandingReads(self._to_ask, None)
        self._is_waiting = False

    @property
    def sources(self) -> list[Any]:
        """Those that have not ended, in the order of their turns."""
        to_ask = self._to_ask
        return sorted([*to_ask.sources, *self._standing.reads], key=to_ask.until_turn_of)

    async def __anext__(self) -> tuple[Any, Any]:
        to_ask, driver = self._to_ask, this_thread.driver
        if driver.budget:
            driver.budget -= 1
        else:
            await driver.pause()
        if self._is_waiting:
            found: tuple[Any, Any] | None = await self._step_while_another_waits()
        else:
            found = self._without_waiting()
        while found is None:
            standing = self._standing_on_this_loop()
            if not (to_ask.sources or standing.reads):
                raise StopAsyncIteration
            standing.stand_all()
            self._is_waiting = True
            try:
                found = await (self._race() if to_ask.sources else driver.run(standing, None))
            finally:
                self._is_waiting = False
        to_ask.move_past(found[0])
        return found

    def _without_waiting(self) -> tuple[Any, Any] | None:
        """Take from the first source that has an element, and let the reads before it stand."""
        sources = self._to_ask.sources
        while sources:
            source = sources[0]
            value = source._flow_storage.poll()
            if value is not _NOTHING:
                return None if value is _UNSURE else (source, value)
            if len(sources) == 1 or not self._standing_on_this_loop().stand(source):
                break
        return None

    def _standing_on_this_loop(self) -> "StandingReads":
        """The reads from another loop rest for good, until their lines drop them."""
        if self._standing.loop is not (loop := get_running_loop()):
            self._to_ask.sources[:] = self.sources
            self._standing.reads.clear()
            self._standing = StandingReads(self._to_ask, loop)
        return self._standing

    async def _race(self) -> tuple[Any, Any] | None:
        asked = self._to_ask.sources.copy()
        race = _RaceInTurn(asked, self._standing)
        outcome = await this_thread.driver.run(race, None)
        self._to_ask.remove_all(asked[place] for place in race.ended)
        if outcome is None:
            return None
        place, result = outcome
        return (asked[place], result) if place < len(asked) else result

    async def _step_while_another_waits(self) -> tuple[Any, Any]:
        """The standing reads serve one step. That of a second task joins every line itself."""
        try:
            return await first_of(self.sources, None)
        except OutOfRangeError:
            raise StopAsyncIteration from None


class StandingReads:
    """An operation that commits one of them. It gives `(source, value)`, or None to look again."""

    remote = False

    def __init__(self, to_ask: Turns, loop: AbstractEventLoop | None) -> None:
        self._to_ask, self.loop = to_ask, loop
        self.reads: dict[Any, Operation[Any]] = {}
        self.caller: Caller | None = None
        """Set while a step waits."""
        self._woken: dict[Any, None] = {}
        """The sources whose reads leave when the step ends. They need not be ready."""
        self._shared_lines: set[Line[Any]] = set()
        """Those of several sources, as of two handles of one subscription. No read stands there."""
        self._must_look_again = False
        """Whether a source has gone back on the list since the step looked at that."""

    def stand_all(self) -> None:
        """Take off the list every source whose read can stand."""
        for source in self._to_ask.sources.copy():
            self.stand(source)
        self._must_look_again = False

    def stand(self, source: Any) -> bool:
        storage = source._flow_storage
        line = storage.line_to_stand_in()
        if line is None or line in self._shared_lines:
            return False
        if line.standing is not None and self._is_ours(line.standing.caller):
            self._shared_lines.add(line)
            line.end_standing()
            return False
        if line.count():
            return False
        read = storage.read_op()
        read.enlist(_Proxy(self, source, line))
        if read not in line.waiting:
            return False
        line.standing = self.reads[source] = read
        self._to_ask.remove(source)
        return True

    def _is_ours(self, caller: Caller) -> bool:
        return isinstance(caller, _Proxy) and caller.standing() is self

    def wake(self, source: object) -> bool:
        if self.caller is not None and self.caller.wake():
            self._woken[source] = None
            return True
        self._woken.pop(source, None)
        if self.reads.pop(source, None) is not None:
            self._to_ask.add(source)
            self._must_look_again = True
        return False

    def enlist(self, caller: Caller) -> Any:
        self.caller = caller
        return None if self._must_look_again else NOT_YET

    def ready(self) -> bool:
        for source in [*self._woken]:  # a look at one may run timers that wake others
            if self.reads[source].ready():
                return True
        return self._must_look_again

    def succeeded(self) -> bool:
        return any(self.reads[source].succeeded() for source in [*self._woken])

    def count_ahead(self, asked: list[Any]) -> int:
        """Return how many of these have their turn before any standing read that has an element."""
        until_turn_of = self._to_ask.until_turn_of
        turns = [until_turn_of(each) for each in [*self._woken] if self.reads[each].succeeded()]
        first = min(turns, default=math.inf)
        return sum(until_turn_of(each) < first for each in asked)

    def last_chance(self) -> None:
        """A step has no deadline."""

    def commit(self) -> tuple[Any, Any] | None:
        woken, to_ask = self._woken, self._to_ask
        try:
            for source in sorted(woken, key=to_ask.until_turn_of) if len(woken) > 1 else [*woken]:
                if self.reads[source].ready():
                    del woken[source]
                    to_ask.add(source)
                    try:
                        return source, self.reads.pop(source).commit()
                    except OutOfRangeError:
                        to_ask.remove(source)
            return None
        finally:
            self.withdraw()

    def withdraw(self) -> None:
        """Give up the reads that were woken. The others rest."""
        self.caller = None
        if self._woken:
            woken, self._woken = self._woken, {}
            self._to_ask.add_all(woken)
            for read in [self.reads.pop(source) for source in woken]:
                read.withdraw()

    def describe(self) -> str:
        return describe_all("merge", self.reads.values())


class _RaceInTurn(Race):
    """The standing reads are listed last, so that every store has answered before they can win.

    Of the sources that have an element by then, the one whose turn comes first wins.
    """

    def __init__(self, asked: list[Any], standing: StandingReads) -> None:
        super().__init__([*map(start_of_a_read, asked), lambda: standing])
        self._asked, self._standing = asked, standing

    def by_preference(self, running: list[Operation[Any]]) -> Iterable[tuple[int, Operation[Any]]]:
        order = list(enumerate(running))
        if running[-1] is self._standing:
            order.insert(self._standing.count_ahead(self._asked), order.pop())
        return order


class _Proxy(Caller):
    """The caller of one standing read. It keeps neither the merge nor the source alive."""

    __slots__ = ("_line", "_source", "loop", "standing")

    def __init__(self, standing: StandingReads, source: object, line: Line[Any]) -> None:
        self.standing, self._source = weakref.ref(standing), weakref.ref(source)
        self._line, self.loop = line, standing.loop

    def acts_for(self) -> Caller | None:
        standing = self.standing()
        return None if standing is None else standing.caller

    def wake(self) -> bool:
        line, standing = self._line, self.standing()
        if line.standing is not None and line.standing.caller is self:
            line.standing = None
        return standing is not None and standing.wake(self._source())

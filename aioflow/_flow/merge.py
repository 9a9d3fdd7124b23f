"""Reading several sources in turn, until all have ended.

A step does not join the line of every source. The read of an idle queue *stands*: it keeps its
place in line from step to step. Between steps it *rests*: it does not count as waiting, and what
would wake it drops it from its line instead, so nothing is held for it. Its queue then goes back on
the list of sources that a step asks. The same follows once another reader joins that line, so a
step never passes a call that began to wait before it.
"""

import weakref
from asyncio import AbstractEventLoop, get_running_loop
from bisect import bisect_right, insort
from collections.abc import AsyncIterator, Sequence
from typing import Any

from aioflow._base.errors import OutOfRangeError
from aioflow._flow.select import check_sources, first_of, start_of_a_read, without_waiting
from aioflow._waiting.line import Line
from aioflow._waiting.race import Race, describe_all
from aioflow._waiting.seam import NOT_YET, Caller, Operation
from aioflow._waiting.task_driver import this_thread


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

    def move_past(self, source: object) -> None:
        sources = self.sources
        if sources and sources[0] is source:
            sources.append(sources.pop(0))
        elif sources:
            after = bisect_right(sources, self.until_turn_of(source), key=self.until_turn_of)
            self.sources = sources[after:] + sources[:after]
        self._next_place = self._places[source] + 1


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
        to_ask = self._to_ask
        found = without_waiting(to_ask.sources)
        if found is None and self._is_waiting:
            found = await self._wait_beside()
        while found is None:
            standing = self._standing
            if standing.loop is not get_running_loop():
                standing = self._change_loop()
            if not (to_ask.sources or standing.reads):
                raise StopAsyncIteration
            standing.stand_where_possible()
            self._is_waiting = True
            try:
                if to_ask.sources:
                    found = await self._race()
                else:
                    found = await this_thread.driver.run(standing, None)
            finally:
                self._is_waiting = False
        to_ask.move_past(found[0])
        return found

    def _change_loop(self) -> "StandingReads":
        """The old reads rest for good, until their lines drop them."""
        self._to_ask.sources = self.sources
        self._standing.reads.clear()
        self._standing = StandingReads(self._to_ask, get_running_loop())
        return self._standing

    async def _race(self) -> tuple[Any, Any] | None:
        """The standing reads come last, or a busy queue would always beat a store's answer."""
        asked = self._to_ask.sources.copy()
        race = Race([*map(start_of_a_read, asked), lambda: self._standing])
        outcome = await this_thread.driver.run(race, None)
        if ended := {asked[place] for place in race.ended}:
            self._to_ask.sources = [each for each in self._to_ask.sources if each not in ended]
        if outcome is None:
            return None
        place, result = outcome
        return (asked[place], result) if place < len(asked) else result

    async def _wait_beside(self) -> tuple[Any, Any]:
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
        self._any_dropped = False
        """Whether a source has gone back on the list since the step looked at that."""

    def stand_where_possible(self) -> None:
        sources = self._to_ask.sources
        for source in sources.copy():
            if self._stand(source):
                sources.remove(source)
        self._any_dropped = False

    def _stand(self, source: Any) -> bool:
        storage = source._flow_storage
        if (line := storage.line_to_stand_in()) is None:
            return False
        read = storage.read_op()
        read.enlist(_Proxy(self, source, line))
        if read not in line.waiting:
            return False
        line.standing = self.reads[source] = read
        return True

    def wake(self, source: object) -> bool:
        if self.caller is not None and self.caller.wake():
            self._woken[source] = None
            return True
        self._woken.pop(source, None)
        if self.reads.pop(source, None) is not None:
            self._to_ask.add(source)
            self._any_dropped = True
        return False

    def enlist(self, caller: Caller) -> Any:
        self.caller = caller
        return None if self._any_dropped else NOT_YET

    def ready(self) -> bool:
        for source in self._woken:
            if self.reads[source].ready():
                return True
        return self._any_dropped

    def succeeded(self) -> bool:
        return any(self.reads[source].succeeded() for source in self._woken)

    def last_chance(self) -> None:
        """A step has no deadline."""

    def commit(self) -> tuple[Any, Any] | None:
        self.caller, woken, to_ask = None, self._woken, self._to_ask
        try:
            for source in sorted(woken, key=to_ask.until_turn_of) if len(woken) > 1 else [*woken]:
                if source in woken and self.reads[source].ready():
                    del woken[source]
                    to_ask.add(source)
                    try:
                        return source, self.reads.pop(source).commit()
                    except OutOfRangeError:
                        to_ask.sources.remove(source)
            return None
        finally:
            self.withdraw()

    def withdraw(self) -> None:
        """Give up the reads that were woken. The others rest."""
        self.caller = None
        while self._woken:
            source, _ = self._woken.popitem()
            self._to_ask.add(source)
            self.reads.pop(source).withdraw()

    def describe(self) -> str:
        return describe_all("merge", self.reads.values())


class _Proxy(Caller):
    """The caller of one standing read. It keeps neither the merge nor the source alive."""

    __slots__ = ("_line", "_source", "_standing", "loop")

    def __init__(self, standing: StandingReads, source: object, line: Line[Any]) -> None:
        self._standing, self._source = weakref.ref(standing), weakref.ref(source)
        self._line, self.loop = line, standing.loop

    def acts_for(self) -> Caller | None:
        standing = self._standing()
        return None if standing is None else standing.caller

    def wake(self) -> bool:
        line, standing = self._line, self._standing()
        if line.standing is not None and line.standing.caller is self:
            line.standing = None
        return standing is not None and standing.wake(self._source())

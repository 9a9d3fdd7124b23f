"""One operation made of several, of which at most one commits. `select` drives its reads so."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aioflow._base.errors import DeadlineExceededError, OutOfRangeError
from aioflow._waiting.seam import NOT_YET, Caller, Operation, RanDry


class Race:
    """Commits the first of its operations that succeeds, and gives its place and its result.

    It gives None if some have only `ended` or run `dry`, or a grant was revoked: then race again.
    """

    remote = False

    def __init__(self, starts: Sequence[Callable[[], Operation[Any]]]) -> None:
        self._starts = starts
        self._running: list[Operation[Any]] = []
        self.ended: set[int] = set()
        self.dry: set[int] = set()
        """The places of a pipeline's reads that raised `RanDry`."""
        self.timed_out = False

    def enlist(self, caller: Caller) -> None:
        for start in self._starts:
            self._running.append(operation := start())
            operation.enlist(caller)
            if operation.succeeded():
                break

    def ready(self) -> bool:
        """A server may yet say that an earlier one succeeded too, so it is asked to decide."""
        undecided: list[Operation[Any]] = []
        any_ready, all_ready = len(self._running) < len(self._starts), True
        for operation in self._running:
            if operation.succeeded():
                for earlier in undecided:
                    earlier.last_chance()
                return not undecided
            if operation.ready():
                any_ready = True
            else:
                all_ready = False
                if operation.remote:
                    undecided.append(operation)
        return all_ready if self.timed_out else any_ready

    def succeeded(self) -> bool:
        return self.ready() and any(operation.succeeded() for operation in self._running)

    def last_chance(self) -> None:
        self.timed_out = True
        for operation in self._running:
            operation.last_chance()

    def commit(self) -> tuple[int, Any] | None:
        outcome = None
        for place, operation in self.by_preference(self._running):
            if operation.ready():
                try:
                    result = operation.commit()
                except OutOfRangeError:
                    self.ended.add(place)
                except RanDry:
                    self.dry.add(place)
                except DeadlineExceededError:
                    pass
                else:
                    if result is not NOT_YET:
                        outcome = place, result
                        del self._running[place]
                    break
        self.withdraw()
        return outcome

    def by_preference(self, running: list[Operation[Any]]) -> Iterable[tuple[int, Operation[Any]]]:
        return enumerate(running)

    def withdraw(self) -> None:
        running, self._running = self._running, []
        for operation in running:
            operation.withdraw()

    def describe(self) -> str:
        return describe_all("select", self._running)


def describe_all(call: str, operations: Iterable[Operation[Any]]) -> str:
    each = (operation.describe().replace("\n", "\n  ") for operation in operations)
    return "\n  ".join([f"{call}() over", *each])

"""What travels through a run: items, and the markers between them."""

from typing import Protocol

from aioflow._workers.calls import Call


class RunsLoan(Protocol):
    """What the steps need of a `Loan`. An element that a checkpoint is to record is one too."""

    @property
    def failed_before(self) -> bool: ...

    def acknowledge(self) -> object: ...
    def put_back(self, failure: Exception | None = None) -> None: ...


Loans = tuple[RunsLoan, ...]


class Item(Call):
    """A value, and the borrowed elements that it was made from. A bare iterable lends none.

    It is also what a step gives its workers to call, and a `map` then replaces its value.
    """

    __slots__ = ("finished_in", "is_dropped", "loans")

    def __init__(self, value: object, loans: Loans = ()) -> None:
        self.value = value
        self.context = self.error = None  # as `Call.__init__`, which would double the cost
        self.is_awaitable = False
        self.loans = loans
        self.finished_in: object = None
        """The window of the last step that has finished with it."""
        self.is_dropped = False


class Marker(Item):
    """It keeps its place behind all that came before it, and no function is called on it."""


END = Marker("nothing follows")
FLUSH = Marker("the source waits for what the run holds, so pass on partial batches and buffers")
PARTIAL_FLUSH = Marker("the same for one closed source of several, so keep a remainder")
JOINED_FLUSH = Marker("the same for a `join` of one of several, so keep it but not its elements")
ISOLATE = Marker("an element must run alone, so pass on or give back all that is kept")

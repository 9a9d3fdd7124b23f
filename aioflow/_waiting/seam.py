"""The seam between what a call does and who waits for it.

asyncio can cancel a task after it was woken and before it runs. So waking a call only *reserves*
what it asked for, and the data moves in `commit`, which the caller runs itself, with no `await`
between that and its return.

Every waiting call is an `Operation`, whose steps never wait. A *driver* takes it through them:

    enlist, then wait until ready (with last_chance at the deadline), then commit;
    and withdraw, if anything is raised on the way.
"""

from asyncio import AbstractEventLoop
from collections.abc import Awaitable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from aioflow._base.errors import DeadlineExceededError

T = TypeVar("T", covariant=True)
NOT_YET: Any = object()
"""What a step gives in place of a result when the call must wait, or wait again."""


class Caller:
    """Whoever waits for an operation. Each driver has its own kind."""

    __slots__ = ()
    loop: AbstractEventLoop | None = None
    may_wait = True
    """If false, `last_chance` follows `enlist` at once, and enlisting must affect nobody else."""

    def wake(self) -> bool:
        """Have the driver look at the operation again. Return False if the caller has gone."""
        return True

    def has_gone(self) -> bool:
        """Whether it was cancelled, and has yet to run and withdraw."""
        return False

    def acts_for(self) -> "Caller | None":
        """Return the driver's own caller, or None for a `merge` that is between steps."""
        return self

    def out_of_time(self, call: str, state: str) -> Exception:
        return DeadlineExceededError(f"{call} timed out ({state})")


class Operation(Protocol[T]):
    remote: bool
    """Whether a server decides, so that not being ready may only mean that it has yet to say."""

    def enlist(self, caller: Caller) -> Any:
        """Join the line, or raise if the call is refused.

        If the caller may wait, returning `NOT_YET` saves it from asking whether this is `ready`.
        """

    def ready(self) -> bool:
        """Whether it is reserved or has failed. A grant can be revoked, so drivers loop."""

    def succeeded(self) -> bool:
        """Whether it is ready, and has not failed."""

    def last_chance(self) -> None:
        """At the deadline: accept less, or else fail. It may be repeated."""

    def commit(self) -> T:
        """Move the data and settle, or raise."""

    def withdraw(self) -> None:
        """Release what is reserved, and settle. It may be repeated."""

    def describe(self) -> str:
        """Say what the call waits for, and on what, for test reports."""


class Driver(Protocol):
    budget: int
    """While it is not 0, a call that need not wait may take one from it and skip `run`."""

    def run(self, operation: Operation[T], timeout: float | None) -> Awaitable[T]: ...

    def pause(self) -> Awaitable[None]:
        """Count a call that has nothing to do."""

    def time(self) -> float: ...


Phase = Literal["alone", "timed_out"]
"""A marked element runs alone; or its time is up, and others start beside it."""


class Loan(Protocol[T]):
    """What a borrowing operation gives. It must be acknowledged or put back, once."""

    @property
    def value(self) -> T: ...

    @property
    def failed_before(self) -> bool:
        """Whether it has used one of its queue's `max_attempts`."""

    @property
    def time_alone(self) -> float | None:
        """If its last holder died, and so it may kill this one: the seconds to run it alone for."""

    def time_left(self) -> float:
        """Return the seconds until its `max_hold` is over, and its elements go back."""

    async def set_phase(self, phase: Phase) -> None:
        """Say how far such an element has come, which decides what a crash costs it."""

    def acknowledge(self) -> Awaitable[object] | None:
        """Remove the elements for good. Of a stored lease, the result must be awaited.

        It raises `held_too_long` if they have gone back.
        """

    def put_back(self, failure: Exception | None = None) -> None:
        """Return the elements to their old places. With `failure`, that is a failed attempt."""


class LoanTerms(NamedTuple):
    """What a borrowing operation asks for. It gives a list of loans, which may be empty."""

    rows: int | None = None
    """With a number, one loan of a batch. Otherwise each loan is of one element."""
    linger: float | None = None
    most_loans: int = 1
    """It waits for one element, and takes more only as its share of those that are there."""
    is_lease: bool = False
    """A lease's elements keep their room in the source. Those that a pipeline holds do not."""
    flushes: bool = False
    """Whether it raises `RanDry` in place of waiting on a source that is closed or being joined."""
    delays_end: bool = True
    """Whether the readers of the closed source wait for it before they get the end."""
    max_hold: float | None = None
    """The seconds after which a lease's elements go back by themselves."""

    def describe(self) -> str:
        return (
            f"lease({self.rows or 1})"
            if self.is_lease
            else f"a pipeline's read of {self.rows or 1}"
        )


def held_too_long(label: str | None = None) -> DeadlineExceededError:
    """Without a label, this is the reason of the failed attempt. `holds.lua` has the same text."""
    text = "a lease was held for longer than its max_hold_ms"
    return DeadlineExceededError(f"{label}: {text}, and its elements went back" if label else text)


class RanDry(Exception):
    """The source's end, or a `join`, may be waiting for what the borrower holds."""

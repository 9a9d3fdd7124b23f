"""The calls that wait for one thing, and what is held for those that were woken.

Invariants:
- A waiter is in `waiting`, in `woken`, or in neither because it has failed or left.
- `held` is the sum of what the woken waiters hold.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from aioflow._base.closing import Closure
from aioflow._waiting.seam import Caller


class WaitingCall:
    """A call, as a line sees it. The defaults are on the class so that making one is cheap."""

    __slots__ = ()  # lets the commonest calls do without a dict
    caller: Caller
    """Set once it has enlisted."""
    want = 1
    held = 0
    error: "BaseException | Ending | None" = None

    def call(self) -> str:
        """Say what it wants, as in "dequeue_many(3)"."""
        raise NotImplementedError

    def refit(self, capacity: int) -> None:
        """Hear, while waiting, that the object has another capacity."""

    def take_error(self) -> BaseException:
        """Hand the error over, so that its traceback forms no cycle through this call."""
        error, self.error = self.error, None  # type: ignore[misc]
        assert error is not None
        return error.error_for(self) if isinstance(error, Ending) else error


class Ending:
    """The end of many reads at once. Each makes its own error as it runs, and soon drops it."""

    def __init__(self, closure: Closure, state: str = "") -> None:
        self._closure = copy.copy(closure)  # a later close must not change the outcome
        self._state = state and f" ({state})"

    def error_for(self, read: WaitingCall) -> BaseException:
        return self._closure.ended_read(read.call() + self._state)


M = TypeVar("M", bound=WaitingCall)


class Line(Generic[M]):
    """Keeps its waiters oldest first. Whatever concerns one waiter takes constant time."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[M, None] = OrderedDict()
        self.woken: dict[M, None] = {}
        self.held = 0
        self.standing: M | None = None
        """A waiter that stays between the steps of a `merge`, until it is woken or one joins."""

    def waiters(self) -> list[M]:
        resting = self.resting()
        return [waiter for waiter in (*self.woken, *self.waiting) if waiter is not resting]

    def count(self) -> int:
        return len(self.woken) + len(self.waiting) - (self.resting() is not None)

    def add(self, waiter: M) -> None:
        if self.standing is not None:
            self.end_standing()
        self.waiting[waiter] = None

    def grant(self, waiter: M, amount: int) -> bool:
        """Wake a waiter and hold `amount` for it. One whose caller has gone is dropped instead."""
        if not waiter.caller.wake():
            self.remove(waiter)
            return False
        del self.waiting[waiter]
        self.woken[waiter] = None
        waiter.held = amount
        self.held += amount
        return True

    def revoke(self, waiter: M) -> None:
        """Take back what a woken waiter holds. It waits again, at the front."""
        del self.woken[waiter]
        self.held -= waiter.held
        self.waiting[waiter] = None
        self.waiting.move_to_end(waiter, last=False)

    def remove(self, waiter: M) -> None:
        """Forget a waiter and release what it holds. It may have been removed already."""
        if waiter in self.woken:
            del self.woken[waiter]
            self.held -= waiter.held
        else:
            self.waiting.pop(waiter, None)

    def fail(self, waiter: M, error: BaseException | Ending) -> None:
        """End a call with an error, whether it is waiting or woken."""
        waiter.error = error
        waiter.caller.wake()
        self.remove(waiter)

    def resting(self) -> M | None:
        """Return the standing waiter, if nobody waits for it now."""
        standing = self.standing
        return standing if standing is not None and standing.caller.acts_for() is None else None

    def end_standing(self) -> None:
        """Drop the standing waiter if it rests. Otherwise it leaves when its step ends."""
        if (standing := self.standing) is not None and not standing.caller.wake():
            self.remove(standing)

    def fail_all(self, make_error: Callable[[], BaseException]) -> None:
        for waiter in self.waiters():
            self.fail(waiter, make_error())

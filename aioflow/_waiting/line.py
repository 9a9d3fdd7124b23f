"""Waiting, for every primitive: the futures, their order, their deadlines and their clean-up.

asyncio can cancel a task after it was woken and before it runs. So waking a call only *reserves*
what it asked for. The call moves the data itself once it runs, with no `await` between that and
its return.

Invariants:
- A waiter is in `Line.waiting`, in `Line.woken`, or in neither because it has failed or left.
- `Line.held` is the sum of what the woken waiters hold.
- Whoever changes a primitive calls `_settle` before it returns or suspends, or leaves that to
  a waiter that is already woken. So no waiter that could proceed is left waiting.
"""

import types
from asyncio import AbstractEventLoop, Future, InvalidStateError, get_running_loop
from collections import OrderedDict
from collections.abc import Callable, Generator
from threading import get_ident
from typing import Any, Generic, TypeVar

from aioflow._base.errors import DeadlineExceededError, WouldBlockError

BUDGET = 128
"""How many calls on one line may run without suspending before each must yield to the loop."""


class Waiter:
    """One call that is waiting. The defaults are on the class so that making one is cheap."""

    call = "call"
    want = 1
    held = 0
    future: Future[None] | None = None
    error: BaseException | None = None

    def describe(self) -> str:
        """Say what the call wants, for timeouts and test reports."""
        return self.call

    def take_error(self) -> BaseException:
        """Hand the error over, so that its traceback forms no cycle through this waiter."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def is_cancelled(self) -> bool:
        """Whether its task was cancelled and has yet to run and leave."""
        return self.future is not None and self.future.cancelled()


W = TypeVar("W", bound=Waiter)


class Line(Generic[W]):
    """The calls that wait for one thing, oldest first. Every method takes constant time."""

    def __init__(self, in_order: bool = False) -> None:
        self.in_order = in_order
        """Whether a call that joins behind another can change nothing by joining."""
        self.loop: AbstractEventLoop | None = None
        self.waiting: OrderedDict[W, None] = OrderedDict()
        self.woken: dict[W, None] = {}
        self.held = 0
        self.budget = BUDGET
        self.yielding = False

    def members(self) -> list[W]:
        return [*self.woken, *self.waiting]

    def count(self) -> int:
        return len(self.woken) + len(self.waiting)

    def add(self, waiter: W) -> None:
        self.waiting[waiter] = None

    def grant(self, waiter: W, amount: int) -> bool:
        """Wake a waiter and hold `amount` for it. One that was cancelled is dropped instead."""
        future = waiter.future
        if future is not None:
            try:
                future.set_result(None)
            except (InvalidStateError, RuntimeError) as error:
                # A future that is done may be from a revoked grant. RuntimeError: a closed loop.
                if future.cancelled() or isinstance(error, RuntimeError):
                    self.remove(waiter)
                    return False
        del self.waiting[waiter]
        self.woken[waiter] = None
        waiter.held = amount
        self.held += amount
        return True

    def revoke(self, waiter: W) -> None:
        """Take back what a woken waiter holds. It waits again, at the front."""
        del self.woken[waiter]
        self.held -= waiter.held
        self.waiting[waiter] = None
        self.waiting.move_to_end(waiter, last=False)

    def remove(self, waiter: W) -> None:
        """Forget a waiter and release what it holds. It may have been removed already."""
        if waiter in self.woken:
            del self.woken[waiter]
            self.held -= waiter.held
        else:
            self.waiting.pop(waiter, None)

    def fail(self, waiter: W, error: BaseException) -> None:
        """End a call with an error, whether it is waiting or woken."""
        if waiter in self.woken or self.grant(waiter, 0):
            waiter.error = error
            self.remove(waiter)

    def fail_all(self, make_error: Callable[[], BaseException]) -> None:
        for waiter in self.members():
            self.fail(waiter, make_error())

    @types.coroutine
    def pause(self) -> Generator[None, None, None]:
        """Count a call that need not wait, and let the loop turn if the budget is spent.

        Only the first call to yield refills the budget, so that they all keep their order.
        """
        if self.budget:
            self.budget -= 1
            return
        first, self.yielding = not self.yielding, True
        try:
            yield
        finally:
            if first:
                self.yielding, self.budget = False, BUDGET


def wrong_thread(label: str) -> RuntimeError:
    return RuntimeError(
        f"{label} is in use by an event loop in another thread, and is not thread-safe: call it "
        "through asyncio.run_coroutine_threadsafe or anyio.from_thread; nothing was changed"
    )


class Waitable:
    """An object with a line of writers and a line of readers. Subclasses decide who may go."""

    _label: str
    _writers: Line[Any]
    _readers: Line[Any]
    _thread = 0

    def _settle(self) -> None:
        """Wake, or fail, every waiter whose outcome is now known."""
        raise NotImplementedError

    def _serve(self, line: Line[Any]) -> None:
        """Do that for one line alone."""
        raise NotImplementedError

    def _last_chance(self, waiter: Any) -> None:
        """Let a waiter whose time is up settle for less."""

    def _state(self) -> str:
        raise NotImplementedError

    def _lines(self) -> tuple[Line[Any], ...]:
        """Return the lines that users' calls wait in."""
        return self._writers, self._readers

    def _guard(self) -> None:
        """Refuse to go on from a thread other than that of the waiters."""
        if self._thread != get_ident():
            if any(line.count() for line in (self._readers, *self._lines())):
                raise wrong_thread(self._label)
            self._thread = get_ident()

    async def _wait(
        self, line: Line[W], waiter: W, timeout: float | None, first: bool = False
    ) -> None:
        """Return once it is this call's turn, with what was held for it released.

        The caller must then move its data and call `_settle`, without suspending. A call that
        has only moved a part may wait again as the `first` in line.
        """
        if self._thread != get_ident():
            self._guard()
        waiting = line.waiting
        loop = deadline = None
        try:
            if waiting and line.in_order and not first and (timeout is None or timeout):
                waiting[waiter], loop = None, line.loop
            else:
                line.add(waiter)
                if first:
                    waiting.move_to_end(waiter, last=False)
                if timeout == 0:
                    self._decide_now(line, waiter, self._too_late)
                self._settle()
                if waiter not in waiting and waiter.error is None:
                    await line.pause()
            while waiter in waiting:  # more than once only if a grant was revoked
                if loop is None or not loop.is_running():
                    loop = line.loop = get_running_loop()  # a system call on Python 3.11
                future = waiter.future = Future(loop=loop)
                if timeout is None:
                    await future
                else:
                    deadline = loop.time() + timeout if deadline is None else deadline
                    timer = loop.call_at(deadline, self._time_out, line, waiter)
                    try:
                        await future
                    finally:
                        timer.cancel()
                if not line.yielding:
                    line.budget = BUDGET
            if waiter.error is not None:
                raise waiter.take_error()
        except BaseException:
            line.remove(waiter)
            self._settle()
            raise
        line.remove(waiter)

    def _without_waiting(self, line: Line[W], waiter: W) -> None:
        """As `_wait`, for the `_nowait` calls."""
        self._guard()
        line.add(waiter)
        self._decide_now(line, waiter, self._would_block)
        line.remove(waiter)
        if waiter.error is not None:
            raise waiter.take_error()

    def _decide_now(self, line: Line[W], waiter: W, refuse: Callable[[W], Exception]) -> None:
        self._last_chance(waiter)
        self._serve(line)
        if waiter in line.waiting:
            line.fail(waiter, refuse(waiter))

    def _time_out(self, line: Line[W], waiter: W) -> None:
        if waiter in line.waiting:
            self._decide_now(line, waiter, self._too_late)
            self._settle()

    def _too_late(self, waiter: Waiter) -> Exception:
        return DeadlineExceededError(
            f"{self._label}: {waiter.describe()} timed out ({self._state()})"
        )

    def _would_block(self, waiter: Waiter) -> Exception:
        return WouldBlockError(f"{self._label}: {waiter.describe()} would wait ({self._state()})")


def running_loop() -> AbstractEventLoop | None:
    try:
        return get_running_loop()
    except RuntimeError:
        return None

"""The base of every in-process object's rules, and of the operations that wait on them.

Rules are synchronous: they know lines and callers, and nothing of tasks. Whoever changes an object
calls `settle` before it returns or suspends, or leaves that to a call that is already woken. So
no call that could proceed is left waiting.
"""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, Generic, TypeVar

from aioflow._base.closing import Closure, deleted, reason_of
from aioflow._base.names import Names
from aioflow._base.statistics import S
from aioflow._waiting.deadlines import Deadlines
from aioflow._waiting.line import Line, WaitingCall
from aioflow._waiting.measuring import Entry
from aioflow._waiting.seam import NOT_YET, Caller
from aioflow._waiting.threads.lock import StepLock

T = TypeVar("T")


def wrong_thread(label: str) -> RuntimeError:
    return RuntimeError(
        f"{label} is in use by an event loop in another thread, and is not thread-safe: make it "
        "with thread_safe=True, or call it through asyncio.run_coroutine_threadsafe; nothing was "
        "changed"
    )


class Rules(Generic[S]):
    """An object's state, with a line of writers and one of readers. Subclasses say who may go."""

    deleted = False
    metrics_entry: Entry | None = None
    """Set if it is tracked and has a name."""

    def __init__(
        self, names: Names, max_size: int | None, writers: Line[Any], readers: Line[Any]
    ) -> None:
        self.names = names
        self.label = names.label
        self.max_size = max_size
        """Its capacity now, or None."""
        self.closure = Closure(names.label)
        self.writers, self.readers = writers, readers
        self.timers: Sequence[Deadlines] = ()
        self.lock: StepLock | None = None
        """Set if the object is thread-safe."""
        self.thread = 0
        self.loop: AbstractEventLoop | None = None
        """The loop of the calls that wait."""

    def settle(self) -> None:
        """Wake, or fail, every call whose outcome is now known."""
        raise NotImplementedError

    def serve(self, line: Line[Any]) -> None:
        """Do that for one line alone. `settle` must follow."""
        raise NotImplementedError

    def after_close(self) -> None:
        """Apply the object's own rules for a close, and settle."""
        self.settle()

    def leftovers(self) -> int:
        """Count the elements and incomplete keys that nobody has read."""
        raise NotImplementedError

    def statistics(self) -> S:
        raise NotImplementedError

    def exclusively(self, step: Callable[..., T], *args: object) -> T:
        return step(*args) if self.lock is None else self.lock.run(step, *args)

    def look(self, step: Callable[[], T]) -> T:
        """As `exclusively`, for a step that changes nothing."""
        return step() if self.lock is None else self.lock.look(step)

    def exclusively_soon(self, step: Callable[..., object], *args: object) -> None:
        """As `exclusively`, for a step that a signal handler or a finaliser may put off."""
        if self.lock is None:
            step(*args)
        else:
            self.lock.run_soon(step, *args)

    def call_back(self, callback: Callable[[], object]) -> None:
        """Run users' code, once the object has settled: now, or when its lock is released."""
        if self.lock is None:
            callback()
        else:
            self.lock.afterwards.append(callback)

    def close_nowait(self, cancel: bool, error: BaseException | None) -> None:
        reason_of(error)  # so that a close that is put off cannot fail
        self.exclusively_soon(self.close_in_step, cancel, error)

    def close_in_step(self, cancel: bool, error: BaseException | None) -> None:
        """Close as a part of another step."""
        if self.deleted:
            return
        self.guard()
        self.closure.close(cancel, error)
        if self.closure.cancelled:
            self.writers.fail_all(self.closure.cancelled_write)
        self.after_close()
        self.call_back(self.closure.tell_watchers)

    def counts(
        self, size: int, total_in: int, total_out: int
    ) -> tuple[int, int | None, bool, int, int, int, int]:
        """Return the fields of `Statistics`."""
        waiting = self.writers.count(), self.readers.count()
        return size, self.max_size, self.closure.closed, *waiting, total_in, total_out

    def state(self) -> str:
        return str(self.statistics())

    def waiters(self) -> list[WaitingCall]:
        return [*self.writers.waiters(), *self.readers.waiters()]

    def has_waiters(self) -> bool:
        return bool(self.writers.count() or self.readers.count())

    def guard(self) -> None:
        """Refuse to go on from a thread other than that of the waiters and the timers."""
        if self.deleted:
            raise deleted(self.label)
        if self.lock is not None:
            return
        if self.thread != get_ident():
            if self.has_waiters() or not self.follow_loop():
                raise wrong_thread(self.label)
            self.readers.end_standing()
            self.thread, self.loop = get_ident(), None
        if (self.timers or self.readers.standing) and not self.follow_loop():
            raise wrong_thread(self.label)

    def follow_loop(self) -> bool:
        """Move the timers to the running loop, and drop a read that stands for a stopped one.

        Return False if a timer is armed in another thread.
        """
        can_come = all(map(Deadlines.follow_loop, self.timers))
        standing = self.readers.standing
        if can_come and standing and (loop := standing.caller.loop) and not loop.is_running():
            self.readers.end_standing()  # so that its next step brings back any timer
        return can_come

    def run_in_own_thread(self, step: Callable[[], None]) -> None:
        """Take a step that must not be refused: now, or soon in the thread of the waiters."""
        loop = self.loop
        if self.lock is not None:
            self.lock.run_soon(step)
        elif self.thread != get_ident() and self.has_waiters() and loop and not loop.is_closed():
            loop.call_soon_threadsafe(self.run_in_own_thread, step)
        else:
            step()

    def __del__(self) -> None:
        if self.metrics_entry is not None:
            self.metrics_entry.close(self)

    def __repr__(self) -> str:
        return f"<{self.label}: {self.look(self.state)}>"


class Waiter(WaitingCall, Generic[T]):
    """An `Operation` that waits in one of an object's lines. Subclasses supply `move`."""

    __slots__ = ("caller", "line", "rules")
    rules: Rules[Any]
    line: Line[Any]
    remote = False
    can_be_put_off = False
    """Whether it is one write with no result, which a signal handler may leave for later."""

    def guard(self) -> None:
        self.rules.guard()

    def validate(self) -> None:
        """Refuse a call that can never succeed, and work out what it needs."""

    def move(self) -> T:
        """Move the data, with what was held for this call released, and settle."""
        raise NotImplementedError

    def go_ahead(self) -> Any:
        """The fast path under a lock: make the call if it need not wait, or else give `NOT_YET`."""
        return NOT_YET

    def enlist(self, caller: Caller) -> Any:
        rules = self.rules
        self.guard()
        self.validate()
        self.caller = caller
        self.line.add(self)
        if caller.may_wait:
            rules.loop = caller.loop
            rules.settle()

    def enlist_over_capacity(self, caller: Caller) -> None:
        """In place of `enlist`, for a write of one element that waits for nothing."""
        Waiter.enlist(self, caller)
        if not self.ready():
            self.line.grant(self, 1)
            self.rules.settle()

    def ready(self) -> bool:
        return self not in self.line.waiting

    def succeeded(self) -> bool:
        return self in self.line.woken

    def last_chance(self) -> None:
        rules, line = self.rules, self.line
        rules.serve(line)
        if self in line.waiting:
            line.fail(self, self.caller.out_of_time(f"{rules.label}: {self.call()}", rules.state()))
        rules.settle()

    def commit(self) -> T:
        if self.error is not None:
            raise self.take_error()
        self.line.remove(self)
        return self.move()

    def withdraw(self) -> None:
        if hasattr(self, "caller"):
            self.line.remove(self)
            self.rules.settle()

    def describe(self) -> str:
        return f"{self.call()} on {self.rules.label}\nwhich has {self.rules.state()}"

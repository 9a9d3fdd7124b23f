"""What a waiting task sleeps on, in place of an `asyncio.Future`.

A task may await any object that looks like a future (see `asyncio.isfuture`). This one holds the
task's own wake-up callback, so tasks that are woken together can share one callback of the loop's.
Scheduling those one by one is about half of the cost of a wait.
"""

from asyncio import AbstractEventLoop, Future
from collections import deque
from collections.abc import Callable
from contextvars import Context

from aioflow._waiting.place import Place
from aioflow._waiting.seam import Caller

Resume = Callable[[Future[None]], object]
"""A task's callback. It goes on with the outcome of the finished future that it is given."""


class Wakeups(Place):
    """The sleepers of one driver, on one loop, that were woken. They run in that order."""

    def __init__(self) -> None:
        super().__init__()
        self.success: Future[None] = Future(loop=self.loop)
        self.success.set_result(None)
        self.any_woken = False
        """Most are woken alone, so the first has a callback of the loop's to itself."""
        self.others: list[tuple[Context, Resume]] = []
        self._due: deque[tuple[Context, Resume]] = deque()
        """Those whose callback has begun, and that have yet to run."""

    def seal(self) -> None:
        """Let no sleeper that is woken later run before what is scheduled now."""
        self.others = []

    def resume_all(self, together: list[tuple[Context, Resume]]) -> None:
        if together is self.others:
            self.seal()
        self._due.extend(together)
        self._resume_due()

    def _resume_due(self) -> None:
        """One task must not strand the rest, so another callback stands ready to run them.

        It is needed if a task raises `SystemExit` or `KeyboardInterrupt`, or runs the loop from
        within, as nest_asyncio allows.
        """
        due, success = self._due, self.success
        if len(due) > 1:
            self.loop.call_soon(self._resume_due)
        while due:
            context, resume = due.popleft()
            context.run(resume, success)


class Sleeper(Caller):
    """The driver sets its attributes, which is faster than a constructor."""

    __slots__ = (
        "_asyncio_future_blocking",
        "_context",
        "_loop",
        "gone",
        "loop",
        "may_wait",
        "resume",
        "wakeups",
    )
    loop: AbstractEventLoop
    wakeups: Wakeups
    resume: Resume | None
    """Set for as long as the task sleeps."""
    gone: bool

    def wake(self) -> bool:
        resume, wakeups = self.resume, self.wakeups
        if resume is None:
            return not self.gone
        self.resume = None
        if wakeups.others:
            wakeups.others.append((self._context, resume))
            return True
        try:
            if wakeups.any_woken:
                self.loop.call_soon(wakeups.resume_all, wakeups.others)
                wakeups.others.append((self._context, resume))
            else:
                self.loop.call_soon(resume, wakeups.success, context=self._context)
                wakeups.any_woken = True
        except RuntimeError:  # its loop is closed
            self.gone = True
            return False
        return True

    def has_gone(self) -> bool:
        return self.gone

    # What a task asks of the future that it awaits

    _asyncio_future_blocking: bool
    _loop: AbstractEventLoop

    def add_done_callback(self, resume: Resume, *, context: Context) -> None:
        self.resume = resume
        self._context = context

    def cancel(self, msg: object = None) -> bool:
        resume, self.resume = self.resume, None
        if resume is not None:
            self.gone = True
            cancelled: Future[None] = Future(loop=self.loop)
            cancelled.cancel(msg)
            self.loop.call_soon(resume, cancelled, context=self._context)
        return resume is not None

    def done(self) -> bool:
        return self.resume is None

    def cancelled(self) -> bool:
        return self.gone

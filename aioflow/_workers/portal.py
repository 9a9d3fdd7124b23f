"""Calling into an event loop from other threads, and a private loop for plain programs."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aioflow._workers.calls import call_on_the_loop, resolve
from aioflow._workers.errands import Errand, ThreadErrand
from aioflow._workers.outside import hold_virtual_time
from aioflow._workers.threads import Thread

R = TypeVar("R")
Start = Callable[[], Awaitable[R]]
_LOOP_CHECK_SECONDS = 0.5


def running_loop() -> asyncio.AbstractEventLoop | None:
    """asyncio exports this form too, which saves an exception when there is none."""
    return asyncio._get_running_loop()  # noqa: SLF001


def would_block_a_loop(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} would have to wait, and so stop this thread's event loop: await the "
        "object's own method in place of .blocking, or call it from another thread"
    )


class Portal:
    """Runs each call as a task of another thread's loop. `ended` makes the error for too late."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        ended: Callable[[], Exception],
        may_block_a_loop: bool,
    ) -> None:
        self.loop, self.ended = loop, ended
        self._may_block_a_loop = may_block_a_loop
        self.process = os.getpid()

    def call(
        self, start: Start[R], what: str = "this call", check: Callable[[], None] | None = None
    ) -> R:
        """Await `start()` on the loop, and wait for it.

        `check` is called now and then. If it raises, the call is given up with that error.
        """
        self.check_caller(what)
        return _TaskErrand(self, start, check).run()

    async def call_from_a_task(self, start: Start[R]) -> R:
        """The same for a task of another loop. A result that is made outranks a cancellation."""
        return await _AwaitedErrand(self, start).run_in_a_task()

    def check_caller(self, what: str) -> None:
        here = running_loop()
        if here is self.loop or (here is not None and not self._may_block_a_loop):
            raise would_block_a_loop(what)
        if self.process != os.getpid():
            raise RuntimeError("this block began before a fork: enter a new one in the child")

    def post(self, callback: Callable[[], None]) -> None:
        try:
            self.loop.call_soon_threadsafe(callback)
        except RuntimeError:
            raise self.ended() from None

    def check_loop(self) -> None:
        """Raise if a call that waits can never end."""
        if self.loop.is_closed():
            raise self.ended()


class _TaskErrand(Errand[R]):
    """Its outcome is kept as a value, so that no exception changes type or stops the loop."""

    def __init__(self, portal: Portal, start: Start[R], check: Callable[[], None] | None) -> None:
        super().__init__()
        self._portal, self._start, self._check = portal, start, check
        self._task: asyncio.Task[None] | None = None

    def send(self) -> None:
        self._portal.post(self._begin)

    def recall(self) -> None:
        self._portal.post(self._cancel)

    def check(self) -> None:
        self._portal.check_loop()
        if self._check is not None:
            self._check()

    def _begin(self) -> None:
        self._task = asyncio.create_task(self._await(), name="aioflow blocking call")
        self._task.add_done_callback(self._finished)

    async def _await(self) -> None:
        try:
            self.result = await self._start()
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            self.error = error

    def _cancel(self) -> None:
        if self._task is None:  # it was never sent
            self.error = self._portal.ended()
            self.finish()
        else:
            self._task.cancel()

    def _finished(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self.error = self._portal.ended()
        elif self.error is None:
            self.error = task.exception()
        self.finish()


class _AwaitedErrand(_TaskErrand[R]):
    def __init__(self, portal: Portal, start: Start[R]) -> None:
        super().__init__(portal, start, check=None)
        self.loop = asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self.loop.create_future()
        hold_virtual_time(self)

    def is_waiting_outside(self) -> bool:
        return not self._done.done()

    def finish(self) -> None:
        call_on_the_loop(self.loop, resolve, self._done)

    async def run_in_a_task(self) -> R:
        self.send()
        try:
            await self._until_done()
        except asyncio.CancelledError:
            call_on_the_loop(self._portal.loop, self._cancel)
            await self._until_done()
            if self.error is not None:
                raise
        if self.error is not None:
            raise self._take_error()
        return self.result

    async def _until_done(self) -> None:
        while not self._done.done():
            await asyncio.wait([self._done], timeout=_LOOP_CHECK_SECONDS)
            if not self._done.done():
                self.check()


class PrivateLoop(Portal):
    """A loop in a thread of its own. Whoever calls `start` calls `stop`, even if that raised."""

    def __init__(self, name: str, ended: Callable[[], Exception]) -> None:
        self.ended, self._may_block_a_loop, self.process = ended, True, os.getpid()
        self._thread = Thread(name)
        self._stop: asyncio.Future[None] | None = None

    def start(self) -> None:
        ThreadErrand(self._thread, self._make_loop).run()

    def _make_loop(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._stop = self.loop.create_future()
        self._thread.post(self._serve)

    def _serve(self) -> None:
        assert self._stop is not None
        with asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._stop.done():
                try:
                    self.loop.run_until_complete(self._stop)
                except BaseException:  # such as a SystemExit in a task that a user's code started
                    logging.getLogger("aioflow").exception("a task tried to stop a private loop")

    def stop(self) -> None:
        """End the loop and its thread, and wait for that. It may be repeated."""
        if self._stop is not None:
            call_on_the_loop(self.loop, resolve, self._stop)
        self._thread.stop()
        self._thread.join()

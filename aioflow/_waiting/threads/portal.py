"""Calling into an event loop from other threads, and a private loop for plain programs."""

import _thread
import asyncio
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from aioflow._waiting.deadlines import running_loop
from aioflow._waiting.threads.blocking import Runner
from aioflow._waiting.threads.drivers import LONGEST_SLEEP, would_block_a_loop
from aioflow._waiting.threads.timer import Timer, start_timer

R = TypeVar("R")
_LOOK_SECONDS = min(0.5, LONGEST_SLEEP)
"""How often a waiting thread checks that the loop has not been closed under it."""


class _Errand:
    """One call, as a task. Its outcome is kept as a value, so that no exception changes type."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        self._work = work
        self.done = threading.Event()
        self.result: Any = None
        self.error: BaseException | None = None
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._run(), name="aioflow blocking call")
        self._task.add_done_callback(self._finished)

    async def _run(self) -> None:
        try:
            self.result = await self._work()
        except Exception as error:
            self.error = error

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.error = self.error or (
            asyncio.CancelledError() if task.cancelled() else task.exception()
        )
        self.done.set()

    def cancel(self) -> None:
        if self._task is None:  # its start was never scheduled
            self.error = asyncio.CancelledError()
            self.done.set()
        else:
            self._task.cancel()


class Portal(Runner):
    """Runs each call as a task of another thread's loop. `ended` makes the error for too late."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        ended: Callable[[], Exception],
        may_block_a_loop: bool,
    ) -> None:
        super().__init__(may_block_a_loop)
        self.loop, self._ended = loop, ended
        self.process = os.getpid()

    def call(self, method: Callable[..., Awaitable[R]], *args: Any, **options: Any) -> R:
        here = running_loop()
        if here is self.loop or (here is not None and not self.may_block_a_loop):
            raise would_block_a_loop(f"{method.__name__}()")
        if self.process != os.getpid():
            raise RuntimeError("this block began before a fork: enter a new one in the child")
        errand = _Errand(lambda: method(*args, **options))
        try:
            self._post(errand.start)
            self._wait_for(errand)
        except BaseException as interruption:
            if not self._happened_anyway(errand) or not isinstance(interruption, KeyboardInterrupt):
                raise
            _interrupt_again_soon()
        error, errand.error = errand.error, None
        if error is not None:
            raise self._ended() if isinstance(error, asyncio.CancelledError) else error
        result: R = errand.result
        return result

    def home(self, target: Any) -> tuple[Any, Runner]:
        return target, self

    def _post(self, callback: Callable[[], None]) -> None:
        try:
            self.loop.call_soon_threadsafe(callback)
        except RuntimeError:
            raise self._ended() from None

    def _wait_for(self, errand: _Errand) -> None:
        while not errand.done.wait(_LOOK_SECONDS):
            if self.loop.is_closed() and not errand.done.is_set():
                raise self._ended()

    def _happened_anyway(self, errand: _Errand) -> bool:
        """Cancel an interrupted call, and wait until it has left."""
        if self.loop.is_closed():
            return False
        self._post(errand.cancel)
        self._wait_for(errand)
        return errand.error is None


def _interrupt_again_soon() -> None:
    """A call that has happened must return, so its Ctrl-C comes just after."""

    def interrupt() -> None:
        main = threading.main_thread().ident
        if main is not None and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main, signal.SIGINT)
        else:
            _thread.interrupt_main()

    start_timer(time.monotonic() + 0.001, Timer(interrupt))


class PrivateLoop(Portal):
    """A loop in a thread of its own, which never keeps the process alive."""

    def __init__(self, name: str, ended: Callable[[], Exception]) -> None:
        super().__init__(asyncio.new_event_loop(), ended, may_block_a_loop=True)
        self._stop = self.loop.create_future()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        async def until_stopped() -> None:
            await self._stop

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(until_stopped())

    def stop(self) -> None:
        if self.process == os.getpid() and not self.loop.is_closed():
            self._post(lambda: self._stop.set_result(None))
            self._thread.join()

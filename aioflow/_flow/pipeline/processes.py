"""A worker's own process, from loky. One each, so that a death or a timeout costs one item."""

import asyncio
import contextlib
import functools
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from multiprocessing import resource_tracker
from typing import Any

from aioflow._base.errors import InvalidArgumentError
from aioflow._base.extras import library
from aioflow._flow.daemon_pool import DaemonPool
from aioflow._flow.pipeline.lanes import GRACE_SECONDS, Function, Lane, finish_in
from aioflow._flow.pipeline.report import Stopwatch
from aioflow._flow.user_function import call_for_a_future


def pickled(label: str, fn: Function) -> bytes:
    library("loky", "process")
    dumps = library("cloudpickle", "process").dumps
    try:
        data: bytes = dumps(fn)
    except Exception as error:
        raise _cannot_send(label, error) from error
    return data


def _cannot_send(label: str, error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"{label}: its function cannot be sent to a process: {error!r}")


class ProcessLane(Lane):
    """Serves one function, which is sent once."""

    def __init__(self, stopwatch: Stopwatch, label: str, fn: Function) -> None:
        super().__init__(stopwatch)
        self._label, self._fn = label, fn
        self._pool: Any = None
        self._usable = False

    async def prepare(self) -> None:
        if self._usable:
            return
        await self.close()
        self._pool = library("loky", "process").ProcessPoolExecutor(max_workers=1)
        data = pickled(self._label, self._fn)
        with _deaf_to_ctrl_c():
            installed = self._submit(_install, data, os.getpid())
        try:
            await installed
        except Exception as error:
            raise _cannot_send(self._label, error) from error
        self._usable = True

    async def call(self, fn: Function, argument: Any) -> Any:
        try:
            return await self.wait_for(self._submit(_call_installed, argument))
        except (asyncio.CancelledError, BrokenExecutor):
            self._usable = False
            raise

    def _submit(self, *call: Any) -> asyncio.Future[Any]:
        """The result is shielded, since loky fails on a future that was cancelled."""
        future = asyncio.wrap_future(self._pool.submit(*call))
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return asyncio.shield(future)

    async def close(self) -> None:
        if self._pool is not None:
            stop = functools.partial(_shut_down, self._pool, kill=not self._usable)
            await finish_in(DaemonPool(1, f"aioflow {self._label}"), stop, None)
            self._pool = None


def _shut_down(pool: Any, kill: bool) -> None:
    """loky tells the thread that feeds its queue to end, and does not wait for it."""
    feeder = getattr(getattr(pool, "_call_queue", None), "_thread", None)
    pool.shutdown(kill_workers=kill)
    if feeder is not None:
        feeder.join(GRACE_SECONDS)


@contextlib.contextmanager
def _deaf_to_ctrl_c() -> Iterator[None]:
    """A child inherits the mask, so it prints no traceback even while it is starting."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # loky would start it, and that lifts the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


# In the child

_installed: list[Function] = []


def _install(data: bytes, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _installed.append(pickle.loads(data))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _call_installed(argument: Any) -> Any:
    return call_for_a_future(_installed[0], argument)

"""Worker threads that never keep the process alive, as those of `ThreadPoolExecutor` would."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

T = TypeVar("T")
_END: Any = object()


class DaemonPool(Executor):
    """Starts a thread for each call until it has `workers`. Use it from one thread."""

    def __init__(self, workers: int, name: str) -> None:
        self._workers, self._name = workers, name
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, fn, args))
        if len(self._threads) < self._workers:
            self._threads.append(threading.Thread(target=self._work, name=self._name, daemon=True))
            self._threads[-1].start()
        return future

    def _work(self) -> None:
        while self._run(self._jobs.get()):
            pass

    def _run(self, job: Any) -> bool:
        if job is None:
            return False
        future, fn, args = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(fn(*args))
            except BaseException as error:
                future.set_exception(error)
        return True

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads if wait else ():
            thread.join()


class IteratedInAThread(AsyncIterator[T]):
    """Reads an iterable that may block. One thread makes, reads and closes its iterator."""

    def __init__(self, make: Callable[[], Iterable[T]], name: str) -> None:
        self._make, self._pool = make, DaemonPool(1, name)
        self._iterator: Iterator[T] | None = None
        self._is_stepping = False

    async def __anext__(self) -> T:
        self._is_stepping = True
        item: T = await asyncio.get_running_loop().run_in_executor(self._pool, self._step)
        self._is_stepping = False
        if item is _END:
            raise StopAsyncIteration
        return item

    def _step(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._make())
        return next(self._iterator, _END)

    async def aclose(self) -> None:
        """A step that was interrupted cannot be stopped. The close follows it, unawaited."""
        if self._is_stepping:
            self._pool.submit(self._close)
            self._pool.shutdown(wait=False)
            return
        try:
            await asyncio.get_running_loop().run_in_executor(self._pool, self._close)
        finally:
            self._pool.shutdown(wait=False)

    def _close(self) -> None:
        getattr(self._iterator, "close", lambda: None)()

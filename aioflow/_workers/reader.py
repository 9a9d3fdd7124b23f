"""Reading an iterable of either kind through a worker: a source, a `flat_map`'s result, a stream.

Each read is a call in a backlog. So a thread reads as far ahead as it was asked to, with no trip to
the loop for each value.
"""

import functools
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable
from contextvars import Context
from itertools import islice
from typing import Any

import numpy as np

from aioflow._workers.calls import Backlog, Bell, Call
from aioflow._workers.cancelling import run_uncancelled
from aioflow._workers.worker import Worker

_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
NEVER_BLOCK = {list, tuple, range, set, frozenset, dict, deque, str, bytes, np.ndarray, *_VIEWS}
_NO_MORE = object()


@functools.singledispatch
def as_iterable(value: Any) -> Any:
    """Return what to iterate over for a value. `Pipeline` adds its own way."""
    return value


class Reader:
    """Call `ask` and `collect` on the loop, while the worker's task awaits `run`, and then `close`.

    A plain iterable that may block is opened, read and closed where the worker's calls run.
    """

    def __init__(
        self,
        iterable: Iterable[Any] | AsyncIterable[Any],
        worker: Worker,
        context: Context,
        bell: Bell | None = None,
    ) -> None:
        self._iterable, self._worker, self._context = iterable, worker, context
        self._iterator: Any = None
        self._is_async = isinstance(iterable, AsyncIterable)
        self._is_container = type(iterable) in NEVER_BLOCK
        self._is_exhausted = False
        self._values: list[Any] = []
        self._error: Exception | None = None
        step = self._async_step if self._is_async else self._step
        self._backlog = Backlog(step, bell, awaits=self._is_async)

    def ask(self, count: int) -> None:
        """Let it read so many more values."""
        backlog = self._backlog
        if backlog.is_closed:
            return
        if self._is_container:
            self._read_container(count)
        else:
            backlog.waiting.extend([Call(None, self._context) for _ in range(count)])
            backlog.wake_workers()

    def collect(self) -> list[Any]:
        """Return the values that were read since the last time."""
        values, self._values, done = self._values, [], self._backlog.done
        while done:
            if (value := done.popleft().result) is not _NO_MORE:
                values.append(value)
        return values

    async def read_one(self, spent: float = 0) -> None:
        """Read one value now, with `spent` seconds of the timeout gone."""
        if self._is_container:
            self._read_container(1)
            return
        value = await self._worker.call(
            self._backlog.fn,
            None,
            context=self._context,
            awaits=self._is_async,
            spent=spent,
            on_the_loop=self._is_async,
        )
        if value is not _NO_MORE:
            self._values.append(value)

    async def run(self) -> None:
        """Read what is asked for, until the end, an error or `stop`."""
        worker, backlog = self._worker, self._backlog
        work = worker.work_on_the_loop if self._is_async else worker.work
        while not self._is_exhausted and await backlog.wait():
            await worker.prepare()
            if (failed := await work(backlog)) is not None:
                await worker.finish(failed)
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self._backlog.close()

    async def close(self, timeout: float | None = None) -> None:
        """Close a generator, uncancelled but for `timeout`. A file is its owner's to close."""
        self.stop()
        if isinstance(self._iterator, AsyncGenerator):
            await run_uncancelled(self._iterator.aclose(), self._context, timeout)
        elif not (self._is_async or self._is_container or self._is_exhausted):
            self._worker.clean_up(functools.partial(self._context.run, self._close_generator))

    def _read_container(self, count: int) -> None:
        wanted = len(self._values) + count
        try:
            if self._iterator is None:
                self._iterator = iter(self._iterable)  # type: ignore[arg-type]
            self._values.extend(islice(self._iterator, count))
        except Exception as error:  # such as a dict that has changed size
            self._error = error
        if len(self._values) < wanted:
            self._is_exhausted = True
            self.stop()

    # The calls, which run in the worker

    def _step(self, _: None) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._iterable)  # type: ignore[arg-type]
        value = _NO_MORE if self._is_exhausted else next(self._iterator, _NO_MORE)
        if value is _NO_MORE:
            self._end()
        return value

    async def _async_step(self, _: None) -> Any:
        if self._iterator is None:
            self._iterator = aiter(self._iterable)  # type: ignore[arg-type]
        try:
            return await anext(self._iterator)
        except StopAsyncIteration:
            self._end()
            return _NO_MORE

    def _end(self) -> None:
        self._is_exhausted = self._backlog.is_closed = True
        self._backlog.waiting.clear()

    def _close_generator(self) -> None:
        if isinstance(self._iterator, Generator):
            self._iterator.close()

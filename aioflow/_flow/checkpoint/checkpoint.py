"""One run's use of its checkpoint. The loop asks, and a thread does all the work on the file."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from aioflow._flow.checkpoint.file import CheckpointFile
from aioflow._flow.checkpoint.keys import StoredKey
from aioflow._sqlite.location import Location
from aioflow._workers.calls import call_on_the_loop
from aioflow._workers.cancelling import wait_until_done
from aioflow._workers.outside import hold_virtual_time
from aioflow._workers.threads import Thread

T = TypeVar("T")
_WRITE_EVERY_SECONDS = 0.025
_MOST_UNWRITTEN = 4096
"""Beyond this the source waits, so that neither memory nor a record's delay grows."""


class _WritingThread(Thread):
    """It keeps its own time, since the user's code may block the loop."""

    def __init__(self, write: Callable[[], None]) -> None:
        super().__init__("aioflow checkpoint")
        self.is_pinned = True
        self._write, self._due = write, 0.0

    def time_to_wait(self) -> float:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _WRITE_EVERY_SECONDS
            self._write()
        return max(0, self._due - time.monotonic())


class Checkpoint:
    """Call `open`, set the two callbacks, and in the end call `close` whatever has happened."""

    on_written: Callable[[], None]
    on_failure: Callable[[BaseException], None]
    has_records: bool
    """Whether there are any from earlier runs."""

    def __init__(self, location: Location) -> None:
        self.loop = asyncio.get_running_loop()
        self._location = location
        self._file: CheckpointFile | None = None
        self._thread = _WritingThread(self._write)
        self._finished: deque[StoredKey] = deque()
        self._unwritten = self._unanswered = 0
        self._has_failed = self._is_closing = False
        hold_virtual_time(self)

    async def open(self) -> None:
        self.has_records = await self._in_the_thread(self._open)

    def find(self, keys: Sequence[StoredKey]) -> asyncio.Future[set[int]]:
        """Give the places of the keys that an earlier run has recorded."""
        assert self._file is not None
        return self._in_the_thread(partial(self._file.find, keys))

    def record(self, key: StoredKey) -> None:
        self._unwritten += 1
        self._finished.append(key)

    @property
    def is_behind(self) -> bool:
        return self._unwritten > _MOST_UNWRITTEN

    def is_waiting_outside(self) -> bool:
        return bool(self._unanswered) or self.is_behind

    async def close(self) -> None:
        """Write what is left. A cancellation is put off until that is done."""
        self._is_closing = True
        closed = self._in_the_thread(self._close)
        self._thread.stop()
        cancellation = await wait_until_done([closed])
        self._thread.join()
        self._unwritten = 0
        closed.result()
        if cancellation is not None:
            raise cancellation

    def _in_the_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self.loop.create_future()

        def job() -> None:
            try:
                call_on_the_loop(self.loop, answer, future.set_result, work())
            except Exception as error:
                call_on_the_loop(self.loop, answer, future.set_exception, error)

        def answer(give: Callable[[Any], None], outcome: object) -> None:
            self._unanswered -= 1
            if not future.cancelled():
                give(outcome)

        self._thread.post(job)
        self._unanswered += 1
        return future

    def _note_written(self, count: int) -> None:
        self._unwritten -= count
        self.on_written()

    # In the thread

    def _open(self) -> bool:
        self._file = CheckpointFile(self._location)
        return self._file.open(is_cancelled=lambda: self._is_closing)

    def _write(self) -> None:
        if self._file is None or self._has_failed or not self._finished:
            return
        keys = [self._finished.popleft() for _ in range(len(self._finished))]
        try:
            self._file.record(keys)
        except Exception as error:
            self._has_failed = True
            call_on_the_loop(self.loop, self.on_failure, error)
        else:
            call_on_the_loop(self.loop, self._note_written, len(keys))

    def _close(self) -> None:
        self._write()
        file, self._file = self._file, None
        if file is not None:
            file.close()

"""What every in-process storage adds to its rules: drivers, `writer` blocks, and its end."""

from typing import Any, TypeVar

from aioflow._base.closing import deleted
from aioflow._base.statistics import S
from aioflow._objects.front import Storage, different_count
from aioflow._objects.settings import Settings
from aioflow._waiting.deadlines import Deadlines
from aioflow._waiting.line import Line
from aioflow._waiting.rules import Rules
from aioflow._waiting.seam import Driver, Operation
from aioflow._waiting.task_driver import TaskDriver
from aioflow._waiting.threads.drivers import Locked, SharedTaskDriver
from aioflow._waiting.threads.lock import StepLock

T = TypeVar("T")


class MemoryStorage(Rules[S], Storage[S]):
    is_remote = False

    def __init__(self, settings: Settings[Any], writers: Line[Any], readers: Line[Any]) -> None:
        super().__init__(settings.names, settings.shared.get("capacity"), writers, readers)
        self.settings = settings
        self._writers_expected = 0
        self._writers_finished: set[object] = set()

    def use_lock(self, lock: StepLock | None) -> None:
        """Make the new object thread-safe, unless `lock` is None."""
        self.lock, self.is_thread_safe = lock, lock is not None
        if lock is not None:
            for deadlines in self.timers:
                deadlines.use(lock)

    def drivers(self) -> tuple[Driver, Driver]:
        if self.lock is None:
            return TaskDriver(), TaskDriver()
        return SharedTaskDriver(self.lock), SharedTaskDriver(self.lock)

    def for_any_task(self, operation: Operation[T]) -> Operation[T]:
        return operation if self.lock is None else Locked(operation, self.lock)

    async def close(self, cancel: bool, error: BaseException | None) -> None:
        self.close_nowait(cancel, error)

    async def snapshot(self) -> S:
        return self.snapshot_nowait()

    def snapshot_nowait(self) -> S:
        if self.deleted:
            raise deleted(self.label)
        # A look, which may come from any thread, must not take timers from a loop in use.
        if any(map(Deadlines.is_stranded, self.timers)) and not self.has_waiters():
            self.follow_loop()
        return self.look(self.statistics)

    def state(self) -> str:
        unfinished = self._writers_expected - len(self._writers_finished)
        return super().state() + (f", unfinished_writers={unfinished}" if unfinished else "")

    # `writer` blocks

    async def begin_writer(self, of: int) -> None:
        self.exclusively(self._begin_writer, of)

    async def finish_writer(self, name: str | None) -> None:
        self.exclusively_soon(self._finish_writer, name)

    def _begin_writer(self, of: int) -> None:
        self.guard()
        if self._writers_expected not in (0, of):
            raise different_count(self.label, self._writers_expected, of)
        self._writers_expected = of

    def _finish_writer(self, name: str | None) -> None:
        self.guard()
        if not self.closure.closed:
            self._writers_finished.add(object() if name is None else name)
            if len(self._writers_finished) == self._writers_expected:
                self.close_in_step(cancel=False, error=None)

    # What a back end does to it

    def apply_capacity(self, capacity: int | None) -> None:
        """Take on another capacity, and settle. Nothing is dropped."""
        raise NotImplementedError

    def resize(self, capacity: int | None) -> None:
        self.guard()
        self.apply_capacity(capacity)
        self.max_size = capacity

    def reset(self) -> None:
        self.close_nowait(cancel=True, error=None)

    def delete(self) -> None:
        """Fail every call, now and later. No thread is this one's, so each must pass `guard`."""
        self.guard()
        for line in (self.writers, self.readers):
            line.fail_all(lambda: deleted(self.label))
        self.closure.reason = deleted(self.label).reason
        self.close_in_step(cancel=True, error=None)
        self.deleted, self.thread = True, 0

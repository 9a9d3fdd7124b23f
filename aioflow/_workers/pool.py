"""The one place that decides where a function runs."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Literal

from aioflow._base import arguments
from aioflow._base.extras import library
from aioflow._workers.calls import Function
from aioflow._workers.executor_worker import ExecutorWorker
from aioflow._workers.resources import TakesResource
from aioflow._workers.thread_worker import ThreadWorker
from aioflow._workers.worker import Worker, WorkerSettings

Where = Literal["inline", "process"] | Executor | None


def needs_the_loop(fn: Function) -> bool:
    return arguments.is_async(fn) or arguments.is_async_generator(fn)


def check_sendable(label: str, fn: Function, setup: Callable[[], object] | None) -> None:
    """Refuse a function that no process could be given."""
    library("cloudpickle", "process")
    from aioflow._workers.process.worker import pickled_functions

    pickled_functions(label, fn, setup)


class Pool:
    """Makes the workers of one step, source or batcher.

    Args:
        functions: How many functions each of the `settings.workers` runs side by side.
        run: How often this step has run before, for the random streams of its processes.
    """

    def __init__(
        self, settings: WorkerSettings, where: Where = None, functions: int = 1, run: int = 0
    ) -> None:
        if where == "process":
            from aioflow._workers.process.worker import SharedGate

            settings = dataclasses.replace(settings, gate=SharedGate(settings.workers * functions))
        self.settings, self._where, self._run = settings, where, run
        self._made = 0

    def make_worker(self, fn: Function | TakesResource, on_the_loop: bool) -> Worker:
        """Return a worker for `fn`. With `on_the_loop`, it is async, or wraps what is."""
        number, self._made = self._made, self._made + 1
        if isinstance(self._where, Executor):
            return ExecutorWorker(self.settings, self._where)
        if self._where == "process":
            from aioflow._workers.process.worker import ProcessWorker

            return ProcessWorker(self.settings, fn, number, stream=(self._run, number))
        if self._where == "inline" or on_the_loop:
            return Worker(self.settings)
        return ThreadWorker(self.settings)

    def halt(self) -> None:
        """Start no further call."""
        self.settings.gate.shut(self)

    def close(self) -> None:
        """Call this once all its workers are closed."""
        self.settings.gate.close()

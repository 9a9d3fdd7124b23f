"""Several workers that act as one: each calls its own function on the same argument."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from aioflow._workers.calls import Function, resolve
from aioflow._workers.resources import TakesResource
from aioflow._workers.worker import Worker, WorkerSettings


class BranchWorker(Worker):
    """The first error comes out at once, and interrupts the others. `recover` waits for them."""

    def __init__(
        self, settings: WorkerSettings, members: dict[Any, tuple[Worker, Function | TakesResource]]
    ) -> None:
        super().__init__(settings)
        self._members = members
        self._workers = [worker for worker, _ in members.values()]
        self._tasks: dict[asyncio.Task[None], Worker] = {}

    async def call_all(self, argument: Any) -> dict[Any, Any]:
        results = dict.fromkeys(self._members)
        errors: list[BaseException] = []
        is_decided, left = self.loop.create_future(), len(results)

        async def call(key: Any, worker: Worker, fn: Function | TakesResource) -> None:
            nonlocal left
            worker.is_timeout_fatal = self.is_timeout_fatal
            try:
                results[key] = await worker.call(fn, argument)
                left -= 1
            except BaseException as error:
                if errors:
                    worker.open_gate()
                else:
                    errors.append(error)
                    self._interrupt_members()
            if errors or not left:
                resolve(is_decided)

        self._tasks = {
            worker.start(call(key, worker, fn), f"{self.settings.label} branch"): worker
            for key, (worker, fn) in self._members.items()
        }
        await self.wait_for_ours(is_decided)
        if errors:
            raise errors[0]
        return results

    def _interrupt_members(self) -> None:
        for task, worker in self._tasks.items():
            if not task.done() and task is not asyncio.current_task():
                worker.interrupt()

    async def _wait_for_tasks(self) -> None:
        if running := [task for task in self._tasks if not task.done()]:
            await asyncio.wait(running)

    async def _with_each(self, method: Callable[[Worker], Any]) -> None:
        """Await a method of each member, in this task."""
        for worker in self._workers:
            worker.adopt_current_task()
            await method(worker)

    async def prepare(self) -> None:
        self.open_gate()
        await self._with_each(lambda worker: worker.prepare())

    async def recover(self) -> None:
        await self._wait_for_tasks()
        await self._with_each(lambda worker: worker.recover())

    def open_gate(self) -> None:
        super().open_gate()
        for worker in self._workers:
            worker.open_gate()

    def take_abandoned(self) -> list[Future[Any]]:
        return [running for worker in self._workers for running in worker.take_abandoned()]

    def stop(self) -> None:
        super().stop()
        for worker in self._workers:
            worker.stop()

    async def close(self) -> None:
        await super().close()
        await self._wait_for_tasks()
        await asyncio.gather(*(worker.close() for worker in self._workers))

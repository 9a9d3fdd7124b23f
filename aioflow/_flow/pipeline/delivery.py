"""Writing a run's items to a sink, and noticing when someone closes that."""

import asyncio
import contextvars
from typing import Any, Protocol

from aioflow._base import arguments
from aioflow._base.closing import Closure
from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.pipeline.borrowing import lenders_of
from aioflow._flow.pipeline.consumer import TaskConsumer
from aioflow._flow.pipeline.item import END
from aioflow._objects.blocking import runner_of
from aioflow._objects.front import is_replaced, storage_of, writers_sources
from aioflow._objects.queue import ORIGINAL_ENQUEUE, WritesInBulk
from aioflow._objects.topic import ORIGINAL_PUBLISH
from aioflow._workers.calls import call_on_the_loop
from aioflow._workers.cancelling import Canceller
from aioflow._workers.portal import running_loop

_MOST_AT_ONCE = 1000


class _Queue(Protocol):
    async def enqueue(self, value: Any, /) -> None: ...


class _Topic(Protocol):
    async def publish(self, value: Any, /) -> None: ...


Sink = _Queue | _Topic


def check_sink(sink: object) -> None:
    if sink is not None and not (hasattr(sink, "enqueue") or hasattr(sink, "publish")):
        raise InvalidArgumentError(
            f"sink must be a queue, a topic or None; got {arguments.brief(sink)}"
        )
    if runner_of(sink):
        raise InvalidArgumentError(
            f"sink must be the async queue or topic; got {arguments.brief(sink)}"
        )


class Delivery:
    """With `bears_a_plain_close`, that ends the run only once there is something more to write."""

    def __init__(
        self,
        consumer: TaskConsumer,
        source: object,
        sink: Sink | None,
        *,
        bears_a_plain_close: bool = False,
    ) -> None:
        self._consumer, self._engine, self._sink = consumer, consumer.engine, sink
        self._bears_a_plain_close = bears_a_plain_close
        self._storage = storage_of(sink)
        self._sources = [lender._flow_storage for lender in lenders_of(source)]
        self._closure = Closure("") if self._storage is None else self._storage.closure
        self._being_written = 0

    async def run(self) -> None:
        engine, canceller, task = self._engine, Canceller(), asyncio.current_task()
        assert task is not None
        canceller.attach(task)
        cancellations = task.cancelling()

        def check() -> None:
            if engine.failure is None:
                self._check_sink()
            else:
                canceller.stop()

        self._closure.watchers.append(self._check_sink)
        try:
            engine.watchers.append(check)
            self._check_sink()
            await canceller.run(self._write_all(), contextvars.copy_context())
        except asyncio.CancelledError:
            if not canceller.has_cancelled or task.cancelling() > cancellations:
                raise
        finally:
            self._closure.watchers.remove(self._check_sink)
            self._sources.clear()  # a task that a write has started may keep the context
        if engine.failure is not None:
            raise engine.failure

    async def _write_all(self) -> None:
        sink: Any = self._sink
        writers_sources.set(self._sources)
        is_queue = hasattr(sink, "enqueue")
        write = ORIGINAL_ENQUEUE if is_queue else ORIGINAL_PUBLISH
        if isinstance(self._storage, WritesInBulk) and not is_replaced(sink, write):
            return await self._write_in_bulk(self._storage)
        while (item := await self._consumer.next()) is not END:
            if sink is not None:
                self._being_written = 1
                await (sink.enqueue(item.value) if is_queue else sink.publish(item.value))
                self._being_written = 0

    async def _write_in_bulk(self, sink: WritesInBulk) -> None:
        """What does not fit is sent again, so a full sink is offered little at a time."""
        most = _MOST_AT_ONCE
        while (item := await self._consumer.next()) is not END:
            values = [item.value, *self._consumer.following(most - 1)]
            self._being_written = len(values)
            written = await sink.enqueue_some(values)
            self._being_written = 0
            self._consumer.consume_following(written - 1)
            most = min(_MOST_AT_ONCE, 2 * (most if written == len(values) else written))

    def _has_more_to_write(self) -> bool:
        read, written = self._consumer.source.tally.done, self._consumer.tally.done
        return read > written + self._being_written

    def _check_sink(self) -> None:
        closure, engine = self._closure, self._engine
        if not closure.closed or self._check_sink not in closure.watchers:
            return
        if running_loop() is not engine.loop:
            call_on_the_loop(engine.loop, self._check_sink)
        elif closure.reason or not self._bears_a_plain_close or self._has_more_to_write():
            cut_short = self._being_written and closure.cancelled
            engine.fail(closure.cancelled_write() if cut_short else closure.refused_write())

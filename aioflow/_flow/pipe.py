"""A worker stage between two queues that carries the end, or the failure, to both."""

import contextlib
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import BrokenError
from aioflow._flow.merge import Merge
from aioflow._flow.pipeline.borrowing import counts_attempts, origin_of
from aioflow._flow.pipeline.consumer import TaskConsumer
from aioflow._flow.pipeline.delivery import Delivery, Sink, check_sink
from aioflow._flow.pipeline.run import start_run
from aioflow._flow.pipeline.source import SourceOptions, check_source, source_stage
from aioflow._flow.pipeline.steps import CallStep
from aioflow._objects.front import storage_of
from aioflow._workers.functions import for_one_result


async def pipe(
    source: Iterable[Any] | AsyncIterable[Any],
    fn: Callable[[Any], Any],
    sink: Sink | None = None,
    *,
    workers: int = 1,
    ordered: bool = False,
    close_sink: bool = True,
    close_source: bool = True,
) -> None:
    """Feed each item of `source` through `fn` into `sink`, and close `sink` at the end.

    `fn` is async, or plain and run in a worker thread. At most `2 * workers` items are held at
    a time. If `source` fails, the items already read are finished first. An end that has a
    `shared_name`, or whose flag is false, is never closed.

    Raises:
        Exception: Whatever `source`, `fn` or `sink` raised, as itself. Both ends are then closed
            with that error, so both neighbours wake.
        ClosedError: Someone else closed `sink`, and there is an item left to write.
        BrokenError: Someone else closed `sink` with an error.

    Cancellation:
        Both ends are closed with the cancellation as their error. The items held go back to a
        queue, a subscription or a barrier; those from any other source are lost.
    """
    workers = arguments.count("workers", workers, least=1)
    check_source(source)
    check_sink(sink)

    def consumes_failed_item(item: Any) -> bool:
        return not counts_attempts(item[0] if isinstance(source, Merge) else source)

    step = CallStep(
        "pipe",
        "map",
        {None: for_one_result(fn)},
        workers,
        2 * workers,
        ordered,
        notes_errors=False,
        consumes_failed_item=consumes_failed_item,
        waits_for_threads=False,
        allows_from_thread=True,
    )
    options = SourceOptions(
        # Two pipes on one queue could deadlock if each delayed the other's end, so only
        # `max_attempts` makes them do that.
        delays_end=False,
        reads_on_the_loop=True,
        closes_generator=False,
        most_unconsumed=2 * workers,
    )
    downstream: list[Any] = [sink] if close_sink and _is_ours_alone(sink) else []
    origin = origin_of(source)
    upstream = [origin] if close_source and _is_ours_alone(origin) else []

    consumer = start_run(lambda engine: source_stage(engine, source, options), [step], TaskConsumer)
    try:
        await Delivery(consumer, source, sink, bears_a_plain_close=True).run()
    except BaseException as error:
        consumer.leave(error)
        # Passing the first cause on gives every stage of a chain the same one.
        cause = error.__cause__ if isinstance(error, BrokenError) else None
        for end in (*downstream, *upstream):
            _close(end, error if cause is None else cause)
        raise
    else:
        consumer.leave(None)
        for end in downstream:
            _close(end, None)
    finally:
        await consumer.engine.close()


def _is_ours_alone(end: object) -> bool:
    storage = storage_of(end)
    return storage is not None and not storage.settings.names.is_shared


def _close(end: Any, error: BaseException | None) -> None:
    if not end._flow_storage.is_remote:
        end.close_nowait(error=error)
        return
    with contextlib.suppress(RuntimeError):  # it has not begun, or belongs to another loop
        end._flow_storage.close_nowait(False, error)

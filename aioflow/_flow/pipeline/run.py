"""Putting a run together, and the objects through which users read it."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TypeVar

from aioflow._flow.pipeline.batching import ChoosingBatchStage, CountingBatchStage, UnbatchStage
from aioflow._flow.pipeline.calling import CallStage
from aioflow._flow.pipeline.consumer import TaskConsumer, ThreadConsumer
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.flattening import FlatMapStage
from aioflow._flow.pipeline.item import END
from aioflow._flow.pipeline.report import Report
from aioflow._flow.pipeline.shuffling import ShuffleStage
from aioflow._flow.pipeline.source import Source
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import (
    BatchStep,
    ShuffleStep,
    Step,
    UnbatchStep,
)
from aioflow._workers.calls import call_on_the_loop
from aioflow._workers.portal import Portal

T = TypeVar("T", covariant=True)
C = TypeVar("C", TaskConsumer, ThreadConsumer)


def start_run(
    make_source: Callable[[Engine], Source], steps: Sequence[Step], consumer: type[C]
) -> C:
    """Put a run together, start it, and return its consumer."""
    engine = Engine()
    first = make_source(engine)
    stages: list[Stage] = [first]
    for step in steps:
        stages.append(_stage(engine, step, stages[-1]))
    first.first_step = stages[1] if steps else None
    engine.stages += stages
    engine.consumer = last = consumer(engine, first, stages[-1])
    engine.start()
    return last


def _stage(engine: Engine, step: Step, upstream: Stage) -> Stage:
    if isinstance(step, ShuffleStep):
        return ShuffleStage(engine, step, upstream)
    if isinstance(step, UnbatchStep):
        return UnbatchStage(engine, step, upstream)
    if isinstance(step, BatchStep):
        kind = ChoosingBatchStage if step.criteria.is_any_given else CountingBatchStage
        return kind(engine, step, upstream)
    return (FlatMapStage if step.kind == "flat_map" else CallStage)(engine, step, upstream)


class _Controls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        source = engine.stages[0]
        assert isinstance(source, Source)
        self._source = source

    def drain(self) -> None:
        """Stop reading the source. What the run holds still comes out, and then it ends.

        It returns at once, and any thread or signal handler may call it.
        """
        call_on_the_loop(self._engine.loop, self._source.drain)

    def report(self) -> Report:
        """Return the counts and timings so far. It also works after the block."""
        return self._engine.report()


class Run(_Controls, AsyncIterator[T]):
    """A running pipeline, for `async for` in one task."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        assert isinstance(engine.consumer, TaskConsumer)
        self._consumer = engine.consumer

    async def __anext__(self) -> T:
        try:
            item = await self._consumer.next()
        except StopAsyncIteration as error:
            raise RuntimeError("a step raised StopAsyncIteration") from error
        if item is END:
            raise StopAsyncIteration
        value: T = item.value
        return value


class BlockingRun(_Controls, Iterator[T]):
    """A running pipeline, for a plain `for` in one thread."""

    def __init__(self, engine: Engine, run: ThreadConsumer, runner: Portal) -> None:
        super().__init__(engine)
        self._consumer, self._portal = run, runner

    def __next__(self) -> T:
        try:
            value: T = self._consumer.next_value(self._portal)
        except StopAsyncIteration as error:
            raise RuntimeError("a step raised StopAsyncIteration") from error
        return value

"""`open`: the block around a run, in its async and its plain form."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Generic, TypeVar

from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.pipeline.borrowing import origin_of
from aioflow._flow.pipeline.calling import CallStage
from aioflow._flow.pipeline.consumer import TaskConsumer, ThreadConsumer
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.flattening import FlatMapStage
from aioflow._flow.pipeline.grouping import BatchStage, ShuffleStage
from aioflow._flow.pipeline.item import END
from aioflow._flow.pipeline.progress import Progress
from aioflow._flow.pipeline.report import Report
from aioflow._flow.pipeline.source import Source, SourceOptions, source_stage
from aioflow._flow.pipeline.stage import Stage
from aioflow._flow.pipeline.steps import BatchStep, CallStep, ShuffleStep, Step
from aioflow._flow.select import Merge
from aioflow._objects.blocking import unblocked
from aioflow._objects.front import storage_of
from aioflow._waiting.measuring import measure
from aioflow._workers.blocks import LoopBlock, PlainWith, PrivateLoopBlock
from aioflow._workers.calls import call_on_the_loop
from aioflow._workers.portal import Portal, PrivateLoop

T = TypeVar("T", covariant=True)
C = TypeVar("C", TaskConsumer, ThreadConsumer)


def start_run(
    source: object, options: SourceOptions, steps: Sequence[Step], consumer: type[C]
) -> C:
    """Put a run together, start it, and return its consumer."""
    engine = Engine()
    first = source_stage(engine, source, options)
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
    if isinstance(step, BatchStep):
        return BatchStage(engine, step, upstream)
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


class _Running(Generic[C]):
    """The async block around a run."""

    consumer: C

    def __init__(self, start: Callable[[], C], progress: Progress | None) -> None:
        self._start: Callable[[], C] = start
        self._progress = progress

    async def __aenter__(self) -> C:
        self.consumer = self._start()
        tallies = self.consumer.engine.tallies()
        for tally in tallies[1:-1]:
            measure(tally)
        if self._progress is not None:
            try:
                self._progress.start(tallies)
            except BaseException as error:
                self._progress = None
                await self.__aexit__(type(error), error, None)
                raise
        return self.consumer

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.consumer.leave(error)
            if self._progress is not None:
                self._progress.close()
        finally:
            await self.consumer.engine.close()


class Opening(PlainWith, Generic[T]):
    """Starts a run at the start of an `async with` or a plain `with`, and ends it at the end."""

    consumer: TaskConsumer

    def __init__(self, source: object, steps: Sequence[Step], progress: bool) -> None:
        self._source, self._home = unblocked(source)
        self._steps, self._shows_progress = steps, progress
        self._is_used = False
        self.needs_a_plain_with = self._home is not None

    def _running(self, consumer: type[C], is_in_another_thread: bool) -> _Running[C]:
        if self._is_used:
            raise RuntimeError("open() is for one block: call it again")
        self._is_used = True
        source, steps = self._source, self._steps
        keeps_items = not all(isinstance(step, CallStep) for step in steps)
        options = SourceOptions(flushes=keeps_items, is_in_another_thread=is_in_another_thread)
        progress = Progress(source, steps) if self._shows_progress else None
        return _Running(lambda: start_run(source, options, steps, consumer), progress)

    async def __aenter__(self) -> Run[T]:
        if self.needs_a_plain_with:
            raise InvalidArgumentError(
                "the source is from a plain `with connect()`, so use a plain `for` or `with`"
            )
        self._async_block = self._running(TaskConsumer, is_in_another_thread=False)
        self.consumer = await self._async_block.__aenter__()
        return Run(self.consumer.engine)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._async_block.__aexit__(kind, error, traceback)

    def __enter__(self) -> BlockingRun[T]:
        if self._home is None:
            _require_thread_safe(origin_of(self._source))
            releases = any(getattr(step, "on_error", None) == "release" for step in self._steps)
            if releases and isinstance(self._source, Merge):  # then it must borrow from them all
                for source in self._source.sources:
                    _require_thread_safe(source)
        running = self._running(ThreadConsumer, is_in_another_thread=self._home is None)
        if self._home is None:
            loop = PrivateLoop("aioflow pipeline", _block_has_ended)
            block: LoopBlock[ThreadConsumer] = PrivateLoopBlock(running, loop, ends_at_exit=True)
        else:
            block = LoopBlock(running, self._home, ends_at_exit=True)
        self._block = block
        consumer = block.enter()
        return BlockingRun(consumer.engine, consumer, block.portal)


def _require_thread_safe(origin: object) -> None:
    storage = storage_of(origin)
    if storage is not None and not storage.is_thread_safe:
        label = storage.settings.label
        raise InvalidArgumentError(
            f"a plain `for` or `with` reads {label} from another thread: "
            "use `async with pipeline.open()`, or make the source with thread_safe=True (on Redis "
            "or SQLite, from a plain `with connect()`)"
        )


def _block_has_ended() -> Exception:
    return RuntimeError("the pipeline's `with` block has ended")

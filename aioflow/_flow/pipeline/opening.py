"""`open`: the block around a run, in its async and its plain form."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.merge import Merge
from aioflow._flow.pipeline.borrowing import origin_of
from aioflow._flow.pipeline.consumer import TaskConsumer, ThreadConsumer
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.progress import Progress
from aioflow._flow.pipeline.resuming import CheckpointSettings, ResumingSource
from aioflow._flow.pipeline.run import BlockingRun, C, Run, start_run
from aioflow._flow.pipeline.source import Source, SourceOptions, source_stage
from aioflow._flow.pipeline.steps import (
    BatchStep,
    ShuffleStep,
    Step,
    label_of,
    releases,
)
from aioflow._objects.blocking import unblocked
from aioflow._objects.front import storage_of
from aioflow._waiting.measuring import measure
from aioflow._workers.blocks import LoopBlock, PlainWith, PrivateLoopBlock
from aioflow._workers.portal import PrivateLoop

if TYPE_CHECKING:
    from aioflow._flow.checkpoint.checkpoint import Checkpoint

T = TypeVar("T", covariant=True)


class Plan(NamedTuple):
    """All that a run is made of."""

    source: object
    steps: Sequence[Step]
    checkpoint: CheckpointSettings | None
    shows_progress: bool
    until_empty: bool


class _Running(Generic[C]):
    """The async block around a run."""

    consumer: C

    def __init__(self, plan: Plan, consumer: type[C], is_in_another_thread: bool) -> None:
        self._plan = plan
        self._consumer_type: type[C] = consumer
        self._options = SourceOptions(
            flushes=any(isinstance(step, ShuffleStep | BatchStep) for step in plan.steps),
            is_in_another_thread=is_in_another_thread,
            until_empty=plan.until_empty,
        )
        self._progress = Progress(plan.source, plan.steps) if plan.shows_progress else None
        self._checkpoint: Checkpoint | None = None

    async def __aenter__(self) -> C:
        try:
            if self._plan.checkpoint is not None:
                self._checkpoint = self._plan.checkpoint.new_checkpoint()
                await self._checkpoint.open()
            self.consumer = start_run(self._make_source, self._plan.steps, self._consumer_type)
        except BaseException:
            await self._close_checkpoint()
            raise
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

    def _make_source(self, engine: Engine) -> Source:
        source, settings = self._plan.source, self._plan.checkpoint
        if self._checkpoint is None or settings is None:
            return source_stage(engine, source, self._options)
        return ResumingSource(engine, source, self._options, self._checkpoint, settings.key)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            await self._end(error)
        except BaseException as interruption:
            self.consumer.report_unheard(interruption)
            raise
        self.consumer.report_unheard(error)

    async def _end(self, error: BaseException | None) -> None:
        try:
            self.consumer.leave(error)
            if self._progress is not None:
                self._progress.close()
        finally:
            try:
                await self.consumer.engine.close()
            finally:
                await self._close_checkpoint()

    async def _close_checkpoint(self) -> None:
        if self._checkpoint is not None:
            await self._checkpoint.close()


class Opening(PlainWith, Generic[T]):
    """Starts a run at the start of an `async with` or a plain `with`, and ends it at the end."""

    consumer: TaskConsumer

    def __init__(self, plan: Plan) -> None:
        self.source, self._home = unblocked(plan.source)
        self._plan = plan._replace(source=self.source)
        self._is_used = False
        if plan.until_empty:
            _require_an_end(self.source, plan.steps)

    def _running(self, consumer: type[C], is_in_another_thread: bool) -> _Running[C]:
        if self._is_used:
            raise RuntimeError("open() is for one block: call it again")
        self._is_used = True
        return _Running(self._plan, consumer, is_in_another_thread)

    async def __aenter__(self) -> Run[T]:
        if self._home is not None:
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
            _require_thread_safe(origin_of(self.source))
            if isinstance(self.source, Merge) and any(map(releases, self._plan.steps)):
                for source in self.source.sources:  # it must then borrow from them all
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


def _require_an_end(source: object, steps: Sequence[Step]) -> None:
    """Refuse `until_empty` where the source might never be empty, or data would be cut."""
    queue = origin_of(source)
    storage = storage_of(queue)
    if storage is None or not hasattr(queue, "join"):
        raise InvalidArgumentError(
            f"until_empty needs a source that has join(), as a queue does; got {brief(source)}"
        )
    if storage.settings.shared.get("min_after_dequeue") and not storage.closure.closed:
        raise InvalidArgumentError(
            f"until_empty would never end: {storage.settings.label} keeps min_after_dequeue "
            "elements until it is closed"
        )
    for step in steps:
        if isinstance(step, BatchStep) and step.drop_remainder:
            raise InvalidArgumentError(
                f"{label_of(step.name)}: until_empty passes on a partial batch whenever the "
                "source runs dry, and drop_remainder would drop them all"
            )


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

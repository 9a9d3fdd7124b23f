"""`Pipeline`: the description of a source and its steps."""

import copy
import itertools
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, Unpack, overload

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.checkpoint.keys import Key
from aioflow._flow.pipeline import checking, steps
from aioflow._flow.pipeline.borrowing import counts_attempts, lenders_of
from aioflow._flow.pipeline.delivery import Delivery, Sink, check_sink
from aioflow._flow.pipeline.flattening import BorrowedResults
from aioflow._flow.pipeline.opening import Opening, Plan
from aioflow._flow.pipeline.report import Report
from aioflow._flow.pipeline.resuming import check_checkpoint
from aioflow._flow.pipeline.source import check_source
from aioflow._flow.pipeline.steps import OnError, Options, Seed
from aioflow._flow.pipeline.unblocking import read_at_home
from aioflow._objects.blocking import unblocked
from aioflow._workers.errands import put_off_ctrl_c
from aioflow._workers.reader import as_iterable

T = TypeVar("T", covariant=True)
R = TypeVar("R")
K = TypeVar("K")
S = TypeVar("S")
_Opens = AbstractAsyncContextManager[S] | AbstractContextManager[S] | Awaitable[S]


class _Indexed(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


class Pipeline(Generic[T]):
    """A source and concurrent steps. Each method returns a new pipeline; each use runs it afresh.

    From a queue, a subscription or a barrier, a run loses nothing: an element is only borrowed
    until all that was made from it has been taken, skipped or filtered out.

    `map`, `filter`, `flat_map` and `branch` take these options:

    - `workers=1`: how many calls run at once.
    - `max_workers=None`: start with `workers`, and tune that between 1 and this, by the errors that
      `retry_on` accepts.
    - `ordered=True`: whether results keep the order of the items.
    - `serial_by=None`: a function of an item. Items with equal keys run one at a time, in order.
    - `window=None`: how many items the step may hold; by default 4 for each worker.
    - `executor=None`: async functions run on the loop, and plain ones in threads. "inline",
      "process" or an `Executor` put a plain one elsewhere.
    - `retries=0`, `timeout_ms=None`, `rate_per_s=None`: more tries, a limit for each try, and how
      many may start in a second.
    - `retry_on=None`: the exception classes to retry, or a function of the error that says so.
    - `retry_after_ms=None`: the pause before a retry; or a function of the error that gives the
      server's, which the whole step then waits out.
    - `on_error="raise"`: or "skip", "release", exception classes to skip, or a function of
      `(item, error)`.
    - `name=None`: for reports and metrics; by default the function's.

    The first three also take `setup`. Each worker calls that once, enters or awaits what it gives,
    and then calls `fn(resource, item)`.

    Args:
        source: An iterable of either kind, a data set with `__len__` and `__getitem__`, or an
            object to borrow from.
        checkpoint: A file in which to record an iterable's finished elements, so that later runs
            pass over them.
        checkpoint_key: A function that gives an element's key: a `str`, `bytes`, an integer or a
            path. By default the element is its own key.
    """

    def __init__(
        self,
        source: Iterable[T] | AsyncIterable[T] | _Indexed[T],
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_key: Callable[[T], Key] | None = None,
    ) -> None:
        check_source(source)
        if isinstance(source, Pipeline):
            raise InvalidArgumentError("source is a Pipeline: add the steps to that one")
        self._source = source
        self._checkpoint = check_checkpoint(source, checkpoint, checkpoint_key)
        self._steps: tuple[steps.Step, ...] = ()

    @overload
    def map(
        self, fn: Callable[[T], Awaitable[R]], *, setup: None = None, **options: Unpack[Options[T]]
    ) -> "Pipeline[R]": ...
    @overload
    def map(
        self, fn: Callable[[T], R], *, setup: None = None, **options: Unpack[Options[T]]
    ) -> "Pipeline[R]": ...
    @overload
    def map(
        self,
        fn: Callable[[S, T], Awaitable[R]],
        *,
        setup: Callable[[], _Opens[S]],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def map(
        self,
        fn: Callable[[S, T], R],
        *,
        setup: Callable[[], _Opens[S]],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def map(
        self,
        fn: Callable[[S, T], Awaitable[R]],
        *,
        setup: Callable[[], S],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def map(
        self, fn: Callable[[S, T], R], *, setup: Callable[[], S], **options: Unpack[Options[T]]
    ) -> "Pipeline[R]": ...
    def map(
        self,
        fn: Callable[..., Any],
        *,
        setup: Callable[[], object] | None = None,
        **options: Unpack[Options[T]],
    ) -> "Pipeline[Any]":
        """Give `fn(item)` for each item."""
        return self._call("map", {None: fn}, checking.default_name(fn), setup, options)

    @overload
    def filter(
        self, fn: Callable[[T], object], *, setup: None = None, **options: Unpack[Options[T]]
    ) -> "Pipeline[T]": ...
    @overload
    def filter(
        self,
        fn: Callable[[S, T], object],
        *,
        setup: Callable[[], _Opens[S]],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[T]": ...
    @overload
    def filter(
        self, fn: Callable[[S, T], object], *, setup: Callable[[], S], **options: Unpack[Options[T]]
    ) -> "Pipeline[T]": ...
    def filter(
        self,
        fn: Callable[..., Any],
        *,
        setup: Callable[[], object] | None = None,
        **options: Unpack[Options[T]],
    ) -> "Pipeline[Any]":
        """Keep the items for which `fn(item)` is true."""
        return self._call("filter", {None: fn}, checking.default_name(fn), setup, options)

    @overload
    def flat_map(
        self,
        fn: Callable[[T], Awaitable[Iterable[R]]],
        *,
        setup: None = None,
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[T], AsyncIterable[R]],
        *,
        setup: None = None,
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self, fn: Callable[[T], Iterable[R]], *, setup: None = None, **options: Unpack[Options[T]]
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[S, T], Awaitable[Iterable[R]]],
        *,
        setup: Callable[[], _Opens[S]],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[S, T], AsyncIterable[R]],
        *,
        setup: Callable[[], _Opens[S]],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[S, T], Iterable[R]],
        *,
        setup: Callable[[], _Opens[S]],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[S, T], Awaitable[Iterable[R]]],
        *,
        setup: Callable[[], S],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[S, T], AsyncIterable[R]],
        *,
        setup: Callable[[], S],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self,
        fn: Callable[[S, T], Iterable[R]],
        *,
        setup: Callable[[], S],
        **options: Unpack[Options[T]],
    ) -> "Pipeline[R]": ...
    def flat_map(
        self,
        fn: Callable[..., Any],
        *,
        setup: Callable[[], object] | None = None,
        **options: Unpack[Options[T]],
    ) -> "Pipeline[Any]":
        """Give each value of `fn(item)`: an iterable, or a generator of either kind."""
        return self._call("flat_map", {None: fn}, checking.default_name(fn), setup, options)

    def branch(
        self, functions: Mapping[K, Callable[[T], Any]], **options: Unpack[Options[T]]
    ) -> "Pipeline[dict[K, Any]]":
        """Run all the functions on each item at once, and give a dict of their results."""
        return self._call("branch", checking.branches(functions), "branch", None, options)

    def shuffle(self, buffer_size: int, seed: Seed = None) -> "Pipeline[T]":
        """Keep up to `buffer_size` items, and give one of them at random.

        An integer `seed` gives each run the same order. A `numpy.random.Generator` goes on from run
        to run.
        """
        return self._then(checking.shuffle_step(self._unused("shuffle"), buffer_size, seed))

    @overload
    def batch(
        self,
        n: int,
        *,
        linger_ms: float | None = None,
        dtypes: None = None,
        drop_remainder: bool = False,
        weight: Callable[[T], float] | None = None,
        max_batch_weight: float | None = None,
        key: Callable[[T], Hashable] | None = None,
        on_error: OnError = "raise",
    ) -> "Pipeline[list[T]]": ...
    @overload
    def batch(
        self,
        n: int,
        *,
        linger_ms: float | None = None,
        dtypes: object,
        shapes: Any = None,
        drop_remainder: bool = False,
        weight: Callable[[Any], float] | None = None,
        max_batch_weight: float | None = None,
        key: Callable[[Any], Hashable] | None = None,
        on_error: OnError = "raise",
    ) -> "Pipeline[Any]": ...
    def batch(
        self,
        n: int,
        *,
        linger_ms: float | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        drop_remainder: bool = False,
        weight: Callable[[Any], float] | None = None,
        max_batch_weight: float | None = None,
        key: Callable[[Any], Hashable] | None = None,
        on_error: OnError = "raise",
    ) -> "Pipeline[Any]":
        """Give lists of `n` items or, with `dtypes`, arrays that are checked and padded.

        Args:
            n: The most items in one batch.
            linger_ms: Accept fewer once the first has waited this long.
            dtypes: The type of an item, if a batch is to be arrays.
            shapes: The shape of each component. `None` dimensions are padded.
            drop_remainder: Whether to drop a last batch that is too short.
            weight: A function that gives the cost of an item, such as its number of tokens.
            max_batch_weight: The most that the weights in one batch may add up to.
            key: A function of an item. Only items with equal keys share a batch.
            on_error: As for `map`, for an item that is too heavy or does not fit `dtypes`.
        """
        step = checking.batch_step(
            self._unused("batch"),
            n,
            linger_ms=linger_ms,
            dtypes=dtypes,
            shapes=shapes,
            drop_remainder=drop_remainder,
            weight=weight,
            max_batch_weight=max_batch_weight,
            key=key,
            on_error=on_error,
        )
        return self._then(step)

    @overload
    def unbatch(self: "Pipeline[list[R]]") -> "Pipeline[R]": ...
    @overload
    def unbatch(self) -> "Pipeline[Any]": ...
    def unbatch(self) -> "Pipeline[Any]":
        """Give the rows of each item: a list, array or data frame, or a tuple or dict of those."""
        return self._then(steps.UnbatchStep(self._unused("unbatch")))

    def open(self, *, progress: bool = False, until_empty: bool = False) -> Opening[T]:
        """Return a block, for `async with` or `with`, that gives a run to iterate over.

        An item is taken once the loop asks for the next, or the block ends without an error. With
        `until_empty`, the run ends once its queue is empty and nothing of it is borrowed or
        delayed.

        Cancellation:
            However the block ends, the workers stop and the elements not yet taken go back.
        """
        return Opening(Plan(self._source, self._steps, self._checkpoint, progress, until_empty))

    async def run(
        self, sink: Sink | None = None, *, progress: bool = False, until_empty: bool = False
    ) -> Report:
        """Run to the end of the source, writing each item to `sink`. It closes neither.

        `sink` is a queue or a topic. If it is the source too, the writes never wait for room.
        `until_empty` is as for `open`.

        Raises:
            Exception: Whatever a step, the source or `sink` raised, as itself.
            ClosedError: Someone closed `sink`.
            BackendError: The checkpoint is locked, corrupt or another program's file.

        Cancellation:
            The elements whose results are not in `sink` go back to the source.
        """
        check_sink(sink)
        new_options = {"until_empty": True} if until_empty else {}  # an override may lack it
        opening = self.open(progress=progress, **new_options)
        async with opening as run:
            await Delivery(opening.consumer, opening.source, sink).run()
        return run.report()

    def __iter__(self) -> Iterator[T]:
        is_left_early = False
        try:
            with self.open() as run:
                try:
                    yield from run
                except GeneratorExit:
                    is_left_early = True
                    raise
        except KeyboardInterrupt:
            if not is_left_early:
                raise
            put_off_ctrl_c()  # after a `break` this is a finaliser, whose errors Python ignores

    if not TYPE_CHECKING:

        def __aiter__(self):
            raise TypeError("use `async with pipeline.open() as run`, and `async for` over `run`")

    def __repr__(self) -> str:
        names = [arguments.brief(self._source), *(step.name for step in self._steps)]
        return f"<Pipeline: {' -> '.join(names)}>"

    def _call(
        self,
        kind: steps.Kind,
        functions: dict[Any, Any],
        name: str,
        setup: Callable[[], object] | None,
        options: Options[Any],
    ) -> "Pipeline[Any]":
        if (given := options.get("name")) is not None:
            name = arguments.text(f"{steps.label_of(name)}: name", given)
        return self._then(checking.call_step(self._unused(name), kind, functions, setup, options))

    def _unused(self, name: str) -> str:
        taken = {"source", "consumer", *(step.name for step in self._steps)}
        numbered = (f"{name} {number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)

    def _then(self, step: steps.Step) -> "Pipeline[Any]":
        if steps.releases(step) and not counts_attempts(unblocked(self._source)[0]):
            raise InvalidArgumentError(
                f'{steps.label_of(step.name)}: on_error="release" needs a source with '
                "max_attempts, or a bad item would come back for ever"
            )
        longer = copy.copy(self)
        vars(longer).update(_steps=(*self._steps, step))
        return longer


@as_iterable.register(Pipeline)
def _run_of(pipeline: Pipeline[T]) -> AsyncIterable[T]:
    """For a `flat_map` whose function returns a pipeline."""

    async def results(source: object) -> AsyncIterator[T]:
        over_source = copy.copy(pipeline)
        vars(over_source).update(_source=source)
        async with over_source.open() as run:
            async for result in run:
                yield result

    if pipeline._checkpoint is not None:  # noqa: SLF001
        raise InvalidArgumentError(
            "fn gave a pipeline with a checkpoint, which would record elements as soon as this "
            "step had read them ahead: put the checkpoint on the outer pipeline"
        )
    source, home = unblocked(pipeline._source)  # noqa: SLF001
    run = read_at_home(home, results(source))
    return BorrowedResults(run) if lenders_of(source) else run

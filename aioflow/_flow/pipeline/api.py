"""`Pipeline`: the description of a source and its steps."""

import copy
import itertools
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, Unpack, overload

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.pipeline import steps
from aioflow._flow.pipeline.borrowing import counts_attempts
from aioflow._flow.pipeline.delivery import Delivery, Sink, check_sink
from aioflow._flow.pipeline.report import Report
from aioflow._flow.pipeline.run import Opening
from aioflow._flow.pipeline.source import check_source
from aioflow._flow.pipeline.steps import Options
from aioflow._objects.blocking import unblocked
from aioflow._workers.errands import put_off_ctrl_c
from aioflow._workers.reader import as_iterable

T = TypeVar("T", covariant=True)
R = TypeVar("R")
K = TypeVar("K")


class _Indexed(Protocol[T]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


class Pipeline(Generic[T]):
    """A source and concurrent steps. Each method returns a new pipeline; each use runs it afresh.

    From a queue, a subscription or a barrier, a run loses nothing: an element is only borrowed
    until all that was made from it has been taken, skipped or filtered out.

    `map`, `filter`, `flat_map` and `branch` take these options:

    - `workers=1`: how many calls run at once.
    - `ordered=True`: whether results keep the order of the items.
    - `window=None`: how many items the step may hold; by default 4 for each worker.
    - `executor=None`: async functions run on the loop, and plain ones in threads. "inline",
      "process" or an `Executor` put a plain one elsewhere.
    - `retries=0`, `timeout_ms=None`, `rate_per_s=None`: more tries, a limit for each try, and how
      many may start in a second.
    - `on_error="raise"`: or "skip", "release", exception classes to skip, or a function of
      `(item, error)`.
    - `name=None`: for reports and metrics; by default the function's.
    """

    def __init__(self, source: Iterable[T] | AsyncIterable[T] | _Indexed[T]) -> None:
        check_source(source)
        if isinstance(source, Pipeline):
            raise InvalidArgumentError("source is a Pipeline: add the steps to that one")
        self._source = source
        self._steps: tuple[steps.Step, ...] = ()

    @overload
    def map(self, fn: Callable[[T], Awaitable[R]], **options: Unpack[Options]) -> "Pipeline[R]": ...
    @overload
    def map(self, fn: Callable[[T], R], **options: Unpack[Options]) -> "Pipeline[R]": ...
    def map(self, fn: Callable[[T], Any], **options: Unpack[Options]) -> "Pipeline[Any]":
        """Give `fn(item)` for each item."""
        return self._call("map", {None: fn}, steps.default_name(fn), options)

    def filter(self, fn: Callable[[T], object], **options: Unpack[Options]) -> "Pipeline[T]":
        """Keep the items for which `fn(item)` is true."""
        return self._call("filter", {None: fn}, steps.default_name(fn), options)

    @overload
    def flat_map(
        self, fn: Callable[[T], Awaitable[Iterable[R]]], **options: Unpack[Options]
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self, fn: Callable[[T], AsyncIterable[R]], **options: Unpack[Options]
    ) -> "Pipeline[R]": ...
    @overload
    def flat_map(
        self, fn: Callable[[T], Iterable[R]], **options: Unpack[Options]
    ) -> "Pipeline[R]": ...
    def flat_map(self, fn: Callable[[T], Any], **options: Unpack[Options]) -> "Pipeline[Any]":
        """Give each value of `fn(item)`: an iterable, or a generator of either kind."""
        return self._call("flat_map", {None: fn}, steps.default_name(fn), options)

    def branch(
        self, functions: Mapping[K, Callable[[T], Any]], **options: Unpack[Options]
    ) -> "Pipeline[dict[K, Any]]":
        """Run all the functions on each item at once, and give a dict of their results."""
        return self._call("branch", steps.branches(functions), "branch", options)

    def shuffle(self, buffer_size: int, seed: int | None = None) -> "Pipeline[T]":
        """Keep up to `buffer_size` items, and give one of them at random."""
        return self._then(steps.shuffle_step(self._unused("shuffle"), buffer_size, seed))

    @overload
    def batch(
        self,
        n: int,
        *,
        linger_ms: float | None = None,
        dtypes: None = None,
        drop_remainder: bool = False,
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
    ) -> "Pipeline[Any]": ...
    def batch(
        self,
        n: int,
        *,
        linger_ms: float | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        drop_remainder: bool = False,
    ) -> "Pipeline[Any]":
        """Give lists of `n` items or, with `dtypes`, arrays that are checked and padded.

        With `linger_ms`, accept fewer once the first has waited that long.
        """
        name = self._unused("batch")
        return self._then(steps.batch_step(name, n, linger_ms, dtypes, shapes, drop_remainder))

    def open(self, *, progress: bool = False) -> Opening[T]:
        """Return a block, for `async with` or `with`, that gives a run to iterate over.

        An item is taken once the loop asks for the next, or the block ends without an error.

        Cancellation:
            However the block ends, the workers stop and the elements not yet taken go back.
        """
        return Opening(self._source, self._steps, progress)

    async def run(self, sink: Sink | None = None, *, progress: bool = False) -> Report:
        """Run to the end of the source, writing each item to `sink`. It closes neither.

        Raises:
            Exception: Whatever a step, the source or `sink` raised, as itself.
            ClosedError: Someone closed `sink`.

        Cancellation:
            The elements whose results are not in `sink` go back to the source.
        """
        check_sink(sink)
        opening = self.open(progress=progress)
        async with opening as run:
            await Delivery(opening.consumer, sink).run()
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
        self, kind: steps.Kind, functions: dict[Any, Any], name: str, options: Options
    ) -> "Pipeline[Any]":
        if (given := options.get("name")) is not None:
            name = arguments.text(f"{steps.label_of(name)}: name", given)
        step = steps.call_step(self._unused(name), kind, functions, options)
        if step.on_error == "release" and not counts_attempts(unblocked(self._source)[0]):
            raise InvalidArgumentError(
                f'{steps.label_of(step.name)}: on_error="release" needs a source with '
                "max_attempts, or a bad item would come back for ever"
            )
        return self._then(step)

    def _unused(self, name: str) -> str:
        taken = {"source", "consumer", *(step.name for step in self._steps)}
        numbered = (f"{name} {number}" for number in itertools.count(2))
        return next(each for each in itertools.chain([name], numbered) if each not in taken)

    def _then(self, step: steps.Step) -> "Pipeline[Any]":
        longer = copy.copy(self)
        vars(longer).update(_steps=(*self._steps, step))
        return longer


@as_iterable.register(Pipeline)
def _run_of(pipeline: Pipeline[T]) -> Iterable[T] | AsyncIterator[T]:
    """For a `flat_map` whose function returns a pipeline."""

    async def results() -> AsyncIterator[T]:
        async with opening as run:
            async for result in run:
                yield result

    opening = pipeline.open()
    return iter(pipeline) if opening.needs_a_plain_with else results()

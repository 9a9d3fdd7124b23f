"""The steps of a pipeline as descriptions."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar

import numpy as np

from aioflow._base.arguments import brief
from aioflow._elements.schema import Schema
from aioflow._flow.batching.criteria import Criteria
from aioflow._objects.reading import Readable
from aioflow._workers.calls import Function
from aioflow._workers.functions import call_for_a_list, call_for_truth
from aioflow._workers.pool import Where
from aioflow._workers.reader import as_iterable
from aioflow._workers.resources import TakesResource
from aioflow._workers.tracing import call_under_parent

T = TypeVar("T")
Kind = Literal["map", "filter", "flat_map", "branch"]
Errors = type[BaseException] | tuple[type[BaseException], ...]
OnError = Literal["raise", "skip", "release"] | Errors | Callable[[Any, Exception], object]
RetryOn = Errors | Callable[[Any], object] | None
RetryAfter = Callable[[Any], float | None] | float | None
Seed: TypeAlias = "int | np.random.Generator | None"  # numpy imports its `random` on first use


class Options(TypedDict, Generic[T], total=False):
    workers: int
    max_workers: int | None
    serial_by: Callable[[T], Hashable] | None
    ordered: bool
    window: int | None
    executor: Where
    retries: int
    retry_on: RetryOn
    retry_after_ms: RetryAfter
    timeout_ms: float | None
    rate_per_s: float | None
    on_error: OnError
    name: str | None


class RunCounter:
    _count = 0

    def next(self) -> int:
        """Return how many runs there were before this one."""
        self._count += 1
        return self._count - 1


@dataclass(frozen=True)
class CallStep:
    name: str
    kind: Kind
    functions: dict[Any, Function]
    """A branch's by their keys, or the only one."""
    workers: int
    window: int
    ordered: bool
    executor: Where = None
    retries: int = 0
    timeout: float | None = None
    interval: float = 0
    """The least time between two starts."""
    on_error: OnError = "raise"
    """Exception classes are always in a tuple, here and in `retry_on`."""
    setup: Callable[[], object] | None = None
    retry_on: tuple[type[BaseException], ...] | Callable[[Exception], object] = (Exception,)
    retry_pause: float | None = None
    """`retry_after_ms` if that is a number, in seconds."""
    retry_after: Callable[[Exception], object] | None = None
    """`retry_after_ms` if that is a function."""
    serial_by: Callable[[Any], Hashable] | None = None
    max_workers: int | None = None
    runs: RunCounter = field(default_factory=RunCounter)

    # What `pipe` does in its own way

    notes_errors: bool = True
    """Whether an error that ends the run gets a note with the step and the item."""
    consumes_failed_item: Callable[[Any], bool] | None = None
    """Takes the value whose error ends the run. Says whether it leaves its source all the same."""
    waits_for_threads: bool = True
    allows_from_thread: bool = False

    @property
    def first_workers(self) -> int:
        """How many calls it may make at once when it starts."""
        return min(self.workers, self.window)

    @property
    def most_workers(self) -> int:
        return min(self.max_workers or self.workers, self.window)


@dataclass(frozen=True)
class ShuffleStep:
    name: str
    size: int
    seed: Seed


@dataclass(frozen=True)
class BatchStep:
    name: str
    size: int
    linger: float | None
    schema: Schema
    drop_remainder: bool
    criteria: Criteria
    on_error: OnError


@dataclass(frozen=True)
class UnbatchStep:
    name: str


Step = CallStep | ShuffleStep | BatchStep | UnbatchStep


def releases(step: Step) -> bool:
    return isinstance(step, CallStep | BatchStep) and step.on_error == "release"


def label_of(name: str) -> str:
    return f"step {brief(name)}"


def _call_for_results(fn: Callable[..., Any], *values: Any) -> Any:
    """A queue is to be read to its end. As an awaitable, it would give one element."""
    results = as_iterable(fn(*values))  # here, since after a fork that may have to connect
    return aiter(results) if isinstance(results, Readable) else results


def as_called(step: CallStep, fn: Function, is_traced: bool) -> Function | TakesResource:
    """Return what a step's workers call for a user's function."""
    called: Callable[..., Any] = fn
    if step.kind == "filter":
        called = functools.partial(call_for_truth, fn)
    elif step.kind == "flat_map" and step.executor not in (None, "inline"):
        called = functools.partial(call_for_a_list, fn)
    elif step.kind == "flat_map":
        called = functools.partial(_call_for_results, fn)
    if is_traced:
        called = functools.partial(call_under_parent, called)
    return called if step.setup is None else TakesResource(called)

"""The steps of a pipeline as descriptions, with their settings checked."""

import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.schema import Schema
from aioflow._workers.calls import Function
from aioflow._workers.functions import call_for_a_list, call_for_truth
from aioflow._workers.pool import Where, check_sendable, needs_the_loop

Kind = Literal["map", "filter", "flat_map", "branch"]
Errors = type[BaseException] | tuple[type[BaseException], ...]
OnError = Literal["raise", "skip", "release"] | Errors | Callable[[Any, Exception], object]


class Options(TypedDict, total=False):
    workers: int
    ordered: bool
    window: int | None
    executor: Where
    retries: int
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
    """Exception classes are always in a tuple here."""
    runs: RunCounter = field(default_factory=RunCounter)

    # What `pipe` does in its own way

    notes_errors: bool = True
    """Whether an error that ends the run gets a note with the step and the item."""
    consumes_failed_item: Callable[[Any], bool] | None = None
    """Takes the value whose error ends the run. Says whether it leaves its source all the same."""
    waits_for_threads: bool = True
    allows_from_thread: bool = False

    def raises(self, kind: type[BaseException]) -> bool:
        """Whether such an error ends the run, with no handler to ask."""
        policy = self.on_error
        return not issubclass(kind, policy) if isinstance(policy, tuple) else policy == "raise"


@dataclass(frozen=True)
class ShuffleStep:
    name: str
    size: int
    seed: int | None


@dataclass(frozen=True)
class BatchStep:
    name: str
    size: int
    linger: float | None
    schema: Schema
    drop_remainder: bool


Step = CallStep | ShuffleStep | BatchStep


def label_of(name: str) -> str:
    return f"step {brief(name)}"


def default_name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def call_step(name: str, kind: Kind, functions: dict[Any, Function], options: Options) -> CallStep:
    label = label_of(name)
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{label}: {kind}() has no option {min(unknown)!r}")
    workers = arguments.count(f"{label}: workers", options.get("workers", 1), least=1)
    window, timeout_ms = options.get("window"), options.get("timeout_ms")
    try:
        timeout = arguments.timeout(timeout_ms)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{label}: {error}") from None
    executor = _executor(label, options.get("executor"))
    for fn in functions.values():
        _check_function(label, kind, fn, executor)
    return CallStep(
        name,
        kind,
        functions,
        workers,
        4 * workers if window is None else arguments.count(f"{label}: window", window, least=1),
        bool(options.get("ordered", True)),
        executor,
        arguments.count(f"{label}: retries", options.get("retries", 0)),
        timeout,
        _interval(label, options.get("rate_per_s")),
        _on_error(label, options.get("on_error", "raise")),
    )


def _executor(label: str, executor: object) -> Any:
    words = None, "inline", "process"
    if isinstance(executor, Executor) or (isinstance(executor, str | None) and executor in words):
        return executor
    raise InvalidArgumentError(
        f"{label}: executor must be an Executor or in {words}; got {brief(executor)}"
    )


def _on_error(label: str, policy: object) -> Any:
    words = "raise", "skip", "release"
    classes = policy if isinstance(policy, tuple) else (policy,)
    if all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        return classes
    if callable(policy) or (isinstance(policy, str) and policy in words):
        return policy
    raise InvalidArgumentError(
        f"{label}: on_error must be a function, an exception class, a tuple of those classes, "
        f"or in {words}; got {brief(policy)}"
    )


def _interval(label: str, rate: object) -> float:
    per_second = math.inf if rate is None else arguments.amount(f"{label}: rate_per_s", rate)
    if not per_second:
        raise InvalidArgumentError(f"{label}: rate_per_s must be above 0, or None for no limit")
    return 1 / per_second


def _check_function(label: str, kind: Kind, fn: Function, executor: Where) -> None:
    if not callable(fn):
        raise InvalidArgumentError(f"{label}: fn must be callable; got {brief(fn)}")
    if kind != "flat_map" and arguments.is_async_generator(fn):
        raise InvalidArgumentError(f"{label}: an async generator needs flat_map, not {kind}")
    if executor in (None, "inline"):
        return
    if needs_the_loop(fn):
        raise InvalidArgumentError(f"{label}: an async function runs on the loop, in no executor")
    if executor == "process":
        check_sendable(label, fn)


def as_called(step: CallStep, fn: Function) -> Function:
    """Return what a step's workers call for a user's function."""
    if step.kind == "filter":
        return functools.partial(call_for_truth, fn)
    if step.kind == "flat_map" and step.executor not in (None, "inline"):
        return functools.partial(call_for_a_list, fn)
    return fn


def branches(functions: object) -> dict[Any, Function]:
    if not isinstance(functions, Mapping) or not functions:
        raise InvalidArgumentError(
            f"branch() takes a dict of one or more functions; got {brief(functions)}"
        )
    return dict(functions)


def shuffle_step(name: str, buffer_size: int, seed: int | None) -> ShuffleStep:
    label = label_of(name)
    size = arguments.count(f"{label}: buffer_size", buffer_size, least=1)
    return ShuffleStep(
        name, size, None if seed is None else arguments.integer(f"{label}: seed", seed)
    )


def batch_step(
    name: str, n: int, linger_ms: float | None, dtypes: object, shapes: object, drop_remainder: bool
) -> BatchStep:
    label = label_of(name)
    size = arguments.count(f"{label}: n", n, least=1)
    linger = math.inf if linger_ms is None else arguments.duration(f"{label}: linger_ms", linger_ms)
    if drop_remainder and linger_ms is not None:
        raise InvalidArgumentError(
            f"{label}: linger_ms makes short batches, and drop_remainder would drop them all"
        )
    schema = Schema(label, dtypes, shapes, ragged=True)
    if schema.typed:
        schema.require_shapes(cure="")
    return BatchStep(
        name, size, None if linger == math.inf else linger, schema, bool(drop_remainder)
    )

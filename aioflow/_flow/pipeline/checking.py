"""Making a step's description of its arguments. Whatever is bad is refused, naming the step."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.schema import Schema
from aioflow._flow.batching.criteria import Criteria
from aioflow._flow.pipeline.steps import (
    BatchStep,
    CallStep,
    Kind,
    OnError,
    Options,
    Seed,
    ShuffleStep,
    label_of,
)
from aioflow._workers.calls import Function
from aioflow._workers.pool import Where, check_sendable, needs_the_loop
from aioflow._workers.resources import needs_an_async_fn


def _without_arguments(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def default_name(fn: object) -> str:
    fn = _without_arguments(fn)
    return str(getattr(fn, "__name__", type(fn).__name__))


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put the step's name before the text of a refusal."""
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{label_of(name)}: {error}") from None


def call_step(
    name: str,
    kind: Kind,
    functions: dict[Any, Function],
    setup: Callable[[], object] | None,
    options: Options[Any],
) -> CallStep:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{label_of(name)}: {kind}() has no option {min(unknown)!r}")
    with naming(name):
        workers = arguments.positive("workers", options.get("workers", 1))
        max_workers = _max_workers(options, workers)
        window, retry_after = options.get("window"), options.get("retry_after_ms")
        step = CallStep(
            name,
            kind,
            functions,
            workers,
            4 * (max_workers or workers)
            if window is None
            else arguments.positive("window", window),
            ordered=bool(options.get("ordered", True)),
            executor=_executor(options.get("executor")),
            retries=arguments.count("retries", options.get("retries", 0)),
            timeout=arguments.timeout(options.get("timeout_ms")),
            interval=_interval(options.get("rate_per_s")),
            on_error=_on_error(options.get("on_error", "raise")),
            setup=setup,
            retry_on=_retry_on(options.get("retry_on")),
            retry_pause=_retry_pause(retry_after),
            retry_after=retry_after if callable(retry_after) else None,
            serial_by=options.get("serial_by"),
            max_workers=max_workers,
        )
        _check_serial_by(step)
        for fn in functions.values():
            _check_function(kind, fn, step.executor)
            if setup is not None:
                _check_setup(setup, fn, step.executor)
    if step.executor == "process":
        for fn in functions.values():
            check_sendable(label_of(name), fn, setup)
    return step


def _max_workers(options: Options[Any], workers: int) -> int | None:
    if (given := options.get("max_workers")) is None:
        return None
    if (most := arguments.positive("max_workers", given)) < workers:
        raise InvalidArgumentError(f"max_workers must be at least workers={workers}; got {most}")
    if options.get("retry_on") is None:
        raise InvalidArgumentError(
            "max_workers needs retry_on, to say which errors mean an overload; otherwise any "
            "error would slow the step down"
        )
    return most


def _executor(executor: object) -> Any:
    words = None, "inline", "process"
    if isinstance(executor, Executor) or (isinstance(executor, str | None) and executor in words):
        return executor
    raise InvalidArgumentError(f"executor must be an Executor or in {words}; got {brief(executor)}")


def _exception_classes(value: object) -> tuple[type[BaseException], ...] | None:
    classes: tuple[Any, ...] = value if isinstance(value, tuple) else (value,)
    are_all = all(isinstance(each, type) and issubclass(each, BaseException) for each in classes)
    return classes if are_all else None


def _on_error(policy: object) -> Any:
    words = "raise", "skip", "release"
    if (classes := _exception_classes(policy)) is not None:
        return classes
    if callable(policy) or (isinstance(policy, str) and policy in words):
        return policy
    raise InvalidArgumentError(
        "on_error must be a function, an exception class, a tuple of those classes, "
        f"or in {words}; got {brief(policy)}"
    )


def _retry_on(policy: object) -> Any:
    if (classes := _exception_classes(Exception if policy is None else policy)) is not None:
        return classes
    if callable(policy) and not isinstance(policy, type):
        return arguments.callback("retry_on", policy)
    raise InvalidArgumentError(
        "retry_on must be an exception class, a tuple of those classes, or a function of the "
        f"error; got {brief(policy)}"
    )


def _retry_pause(retry_after_ms: object) -> float | None:
    if retry_after_ms is None or callable(retry_after_ms):
        arguments.callback("retry_after_ms", retry_after_ms)
        return None
    return arguments.finite_amount("retry_after_ms", retry_after_ms) / 1000


def _interval(rate: object) -> float:
    per_second = math.inf if rate is None else arguments.amount("rate_per_s", rate)
    if not per_second:
        raise InvalidArgumentError("rate_per_s must be above 0, or None for no limit")
    return 1 / per_second


def _check_serial_by(step: CallStep) -> None:
    arguments.callback("serial_by", step.serial_by)
    if step.serial_by is not None and step.on_error == "release":
        raise InvalidArgumentError(
            'serial_by cannot keep its order with on_error="release": later items would go past '
            "the one that went back. Use retries"
        )


def _check_function(kind: Kind, fn: Function, executor: Where) -> None:
    if not callable(fn):
        raise InvalidArgumentError(f"fn must be callable; got {brief(fn)}")
    if kind != "flat_map" and arguments.is_async_generator(fn):
        raise InvalidArgumentError(f"an async generator needs flat_map, not {kind}")
    if executor not in (None, "inline") and needs_the_loop(fn):
        raise InvalidArgumentError("an async function runs on the loop, in no executor")


def _check_setup(setup: Callable[[], object], fn: Function, executor: Where) -> None:
    if not callable(setup):
        raise InvalidArgumentError(
            f"setup must be a function or a class, which each worker calls; got {brief(setup)}"
        )
    if arguments.is_generator(setup):
        raise InvalidArgumentError(
            "setup is a generator: decorate it with contextlib.contextmanager, or with "
            "asynccontextmanager if it is async"
        )
    if isinstance(executor, Executor):
        raise InvalidArgumentError(
            "setup needs aioflow's own workers; an Executor may run each call anywhere, so use "
            "its initializer"
        )
    if _is_async_setup(setup) and not needs_the_loop(fn):
        raise InvalidArgumentError(needs_an_async_fn(setup))


def _is_async_setup(setup: Callable[[], object]) -> bool:
    """Say what shows without a call."""
    maker = _without_arguments(setup)
    if isinstance(maker, type):
        return hasattr(maker, "__aenter__") and not hasattr(maker, "__enter__")
    return arguments.is_async(maker) or arguments.is_async_generator(inspect.unwrap(maker))


def branches(functions: object) -> dict[Any, Function]:
    if not isinstance(functions, Mapping) or not functions:
        raise InvalidArgumentError(
            f"branch() takes a dict of one or more functions; got {brief(functions)}"
        )
    return dict(functions)


def shuffle_step(name: str, buffer_size: int, seed: Seed) -> ShuffleStep:
    with naming(name):
        size = arguments.positive("buffer_size", buffer_size)
        if seed is not None and not isinstance(seed, np.random.Generator):
            seed = arguments.integer("seed, unless it is a numpy.random.Generator,", seed)
    return ShuffleStep(name, size, seed)


def batch_step(
    name: str,
    n: int,
    *,
    linger_ms: float | None,
    dtypes: object,
    shapes: object,
    drop_remainder: bool,
    weight: Callable[[Any], float] | None,
    max_batch_weight: float | None,
    key: Callable[[Any], Hashable] | None,
    on_error: OnError,
) -> BatchStep:
    with naming(name):
        size = arguments.positive("n", n)
        linger = math.inf if linger_ms is None else arguments.duration("linger_ms", linger_ms)
        criteria, on_error = Criteria(weight, max_batch_weight, key), _on_error(on_error)
        for option, value in {"linger_ms": linger_ms, "weight": weight, "key": key}.items():
            if drop_remainder and value is not None:
                raise InvalidArgumentError(
                    f"{option} makes short batches, and drop_remainder would drop them all"
                )
    schema = Schema(label_of(name), dtypes, shapes, ragged=True)
    if schema.typed:
        schema.require_shapes(cure="")
    return BatchStep(
        name,
        size,
        None if linger == math.inf else linger,
        schema,
        bool(drop_remainder),
        criteria,
        on_error,
    )

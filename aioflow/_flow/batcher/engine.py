"""A batcher without its block: its checked settings, its requests, and running `fn` on them."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import Any, TypedDict

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.names import Names
from aioflow._elements.schema import Schema
from aioflow._flow.batcher.requests import Request, Requests
from aioflow._flow.batcher.results import is_the_batchs_own, unwrapped, with_own_errors
from aioflow._flow.batcher.streams import StreamRequest, run_streams
from aioflow._flow.batcher.workers import Workers
from aioflow._flow.batching.choosing import Limits
from aioflow._flow.batching.criteria import Criteria
from aioflow._flow.batching.splitting import split
from aioflow._waiting.task_driver import TaskDriver
from aioflow._waiting.tracking import track
from aioflow._workers import tracing
from aioflow._workers.functions import for_one_result
from aioflow._workers.pool import Pool
from aioflow._workers.worker import Abandoned, CannotWork, Worker, WorkerSettings

_NO_SPAN = nullcontext()


class Settings(TypedDict, total=False):
    """Those that say nothing of a batch's type."""

    linger_ms: float
    batch_timeout_ms: float | None
    capacity: int | None
    concurrency: int
    reject_when_full: bool
    isolate_errors: bool
    weight: Callable[[Any], float] | None
    max_batch_weight: float | None
    key: Callable[[Any], Hashable] | None
    name: str | None


class Setup:
    def __init__(
        self,
        fn: Any,
        *,
        max_batch_size: int,
        linger_ms: float = 0,
        capacity: int | None = 1024,
        concurrency: int = 1,
        dtypes: Any = None,
        shapes: Any = None,
        reject_when_full: bool = False,
        isolate_errors: bool = False,
        weight: Callable[[Any], float] | None = None,
        max_batch_weight: float | None = None,
        key: Callable[[Any], Hashable] | None = None,
        batch_timeout_ms: float | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(fn):
            raise InvalidArgumentError(f"fn must be callable; got {arguments.brief(fn)}")
        self.names = Names("Batcher", name)
        self.streams = arguments.is_generator(fn)
        self.is_async = arguments.is_async(fn) or arguments.is_async_generator(fn)
        if self.streams and isolate_errors:
            raise InvalidArgumentError("isolate_errors would run a generator's steps twice")
        self.criteria = Criteria(weight, max_batch_weight, key)
        self.limits = Limits(
            max_batch_size=arguments.count("max_batch_size", max_batch_size, least=1),
            max_batch_weight=self.criteria.max_batch_weight,
            linger=arguments.duration("linger_ms", linger_ms),
            capacity=arguments.limit("capacity", capacity),
            concurrency=arguments.count("concurrency", concurrency, least=1),
            reject_when_full=reject_when_full,
        )
        self.schema = Schema(self.names.label, dtypes, shapes, ragged=True)
        self.schema.require_shapes("with None for the dimensions to pad")
        self.isolate_errors = isolate_errors
        self.timeout = arguments.time_limit("batch_timeout_ms", batch_timeout_ms)


class Engine:
    workers: Workers

    def __init__(self, setup: Setup, fn: Callable[[Any], Any], *, has_block: bool) -> None:
        self._has_block = has_block
        self._setup, self._fn = setup, fn if setup.streams else for_one_result(fn)
        self.requests = Requests(setup.names, setup.limits)
        self.driver = TaskDriver()
        self._abandoned = Abandoned(cure="give the function a timeout of its own")
        self.takes_bare_values = not (
            setup.schema.typed or setup.criteria.is_any_given or setup.streams
        )
        """Whether a request at the default priority needs no look at its value."""
        track(self.requests)

    def start(self) -> None:
        """Begin on the running loop."""
        setup = self._setup
        compute = self._stream if setup.streams else self._compute
        self.workers = Workers(self.requests, compute, self._make_worker)

    def _make_worker(self) -> Worker:
        """Each has a pool of its own, since one batch's failure holds no other back."""
        settings = WorkerSettings(
            self.requests.label,
            Context(),
            workers=self._setup.limits.concurrency,
            timeout=self._setup.timeout,
            abandoned=self._abandoned,
            waits_for_threads=False,
            shares_threads=not self._has_block,
            allows_from_thread=True,
        )
        return Pool(settings).make_worker(self._fn, on_the_loop=self._setup.is_async)

    def request(self, value: Any, priority: float, streams: bool = False) -> Request:
        setup, label = self._setup, self.requests.label
        if streams != setup.streams:
            cure = (
                "is a generator: use stream()" if setup.streams else "is no generator: use submit()"
            )
            raise InvalidArgumentError(f"{label}: fn {cure}")
        request = (StreamRequest if streams else Request)(self.requests, setup.schema.own(value))
        request.priority = arguments.real("priority", priority)
        if setup.criteria.is_any_given:
            request.key = setup.criteria.key_of(label, request.value)
            request.weight = setup.criteria.weight_of(label, request.value)
        return request

    def _stack(self, batch: list[Request]) -> Any:
        return self._setup.schema.stack([request.value for request in batch])

    def _span(self, batch: list[Request]) -> AbstractContextManager[tracing.Span | None]:
        if tracing.tracer is None:
            return _NO_SPAN
        callers_spans = [getattr(request, "callers_span", None) for request in batch]
        return tracing.tracer.start_batch(self._setup.names.name, callers_spans)

    async def _stream(self, worker: Worker, batch: list[Request]) -> None:
        def start(_: None) -> Any:
            return self._fn(self._stack(batch))

        with self._span(batch) as span:
            context = Context() if span is None else span.new_context()
            error = await run_streams(self.requests, batch, worker, start, context)
            if span is not None and error is not None:
                span.fail(error)

    async def _compute(self, worker: Worker, batch: list[Request]) -> None:
        timeouts_before = worker.timeouts
        try:
            with self._span(batch) as span:
                context = None if span is None else span.new_context()
                output = await worker.call(self._fn, self._stack(batch), context=context)
                results = split(f"{self.requests.label}: fn", output, len(batch))
        except BaseException as error:
            if not is_the_batchs_own(error):
                raise
            is_out_of_time = worker.timeouts > timeouts_before or isinstance(error, CannotWork)
            splits = self._setup.isolate_errors and len(batch) > 1 and not is_out_of_time
            results = [] if splits else [unwrapped(error)] * len(batch)
        if results:
            self.requests.answer(batch, with_own_errors(results))
            return
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if wanted := [request for request in half if request.is_wanted()]:
                await self._compute(worker, wanted)

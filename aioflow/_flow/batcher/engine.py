"""A batcher without its block: its checked settings, its requests, and running `fn` on them."""

from collections.abc import Callable, Hashable
from contextvars import Context
from typing import Any, TypedDict

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.names import Names
from aioflow._elements.schema import Schema
from aioflow._flow.batcher.requests import Request, Requests
from aioflow._flow.batcher.results import is_the_batchs_own, with_own_errors
from aioflow._flow.batcher.streams import StreamRequest, run_streams
from aioflow._flow.batcher.workers import Workers
from aioflow._flow.batching.choosing import Limits
from aioflow._flow.batching.criteria import Criteria
from aioflow._flow.batching.splitting import split
from aioflow._waiting.task_driver import TaskDriver
from aioflow._waiting.tracking import track
from aioflow._workers.functions import for_one_result
from aioflow._workers.pool import Pool
from aioflow._workers.worker import Worker, WorkerSettings


class Settings(TypedDict, total=False):
    """Those that say nothing of a batch's type."""

    linger_ms: float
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


class Engine:
    workers: Workers

    def __init__(self, setup: Setup, fn: Callable[[Any], Any], *, has_block: bool) -> None:
        self._has_block = has_block
        self._setup, self._fn = setup, fn if setup.streams else for_one_result(fn)
        self.requests = Requests(setup.names, setup.limits)
        self.driver = TaskDriver()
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

    async def _stream(self, worker: Worker, batch: list[Request]) -> None:
        await run_streams(self.requests, batch, worker, lambda _: self._fn(self._stack(batch)))

    async def _compute(self, worker: Worker, batch: list[Request]) -> None:
        try:
            output = await worker.call(self._fn, self._stack(batch))
            results = split(f"{self.requests.label}: fn", output, len(batch))
        except BaseException as error:
            if not is_the_batchs_own(error):
                raise
            results = [] if self._setup.isolate_errors and len(batch) > 1 else [error] * len(batch)
        if results:
            self.requests.answer(batch, with_own_errors(results))
            return
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if wanted := [request for request in half if request.is_wanted()]:
                await self._compute(worker, wanted)

"""OpenTelemetry spans around calls of users' functions. A process imports this: keep it light."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from typing import Any, Self

from aioflow._base.closing import reason_of
from aioflow._base.extras import library


def opentelemetry(module: str) -> Any:
    return library(f"opentelemetry.{module}", "opentelemetry")


class Parent:
    """What a call's own spans are children of. It can be sent to another process."""

    def __init__(self, context: object) -> None:
        self._context = context

    def adopt_spans(self) -> None:
        """Call this in the call's own `Context`, which ends with it."""
        opentelemetry("context").attach(self._context)

    def __reduce__(self) -> tuple[Callable[..., "Parent"], tuple[object, ...]]:
        span = opentelemetry("trace").get_current_span(self._context).get_span_context()
        return _parent_from, (span, dict(opentelemetry("baggage").get_all(self._context)))


def _parent_from(span_context: object, baggage: Mapping[str, object]) -> Parent:
    trace = opentelemetry("trace")
    context = trace.set_span_in_context(trace.NonRecordingSpan(span_context))
    for name, value in baggage.items():
        context = opentelemetry("baggage").set_baggage(name, value, context)
    return Parent(context)


def call_under_parent(fn: Callable[..., Any], *values: Any) -> Any:
    """The last of the values is a `Parent` and the real one."""
    *others, (parent, value) = values
    parent.adopt_spans()
    return fn(*others, value)


class Span:
    """A block, at whose end the span ends. Only an `Exception` marks it as failed."""

    def __init__(self, span: Any) -> None:
        self._span = span
        self.as_parent = Parent(opentelemetry("trace").set_span_in_context(span))

    def new_context(self) -> Context:
        """Return one for a call, with no other variable."""
        context = Context()
        context.run(self.as_parent.adopt_spans)
        return context

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):  # its `__str__` may fail
            self._span.record_exception(error)
        self._span.set_status(opentelemetry("trace").StatusCode.ERROR, reason_of(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.fail(error)
        self._span.end()


class Tracer:
    def __init__(self, provider: Any) -> None:
        self._trace = opentelemetry("trace")
        self.provider = self._trace.get_tracer_provider() if provider is None else provider
        self._tracer = self.provider.get_tracer("aioflow")

    def callers_span(self) -> object | None:
        span_context = self._trace.get_current_span().get_span_context()
        return span_context if span_context.is_valid else None

    def start_batch(self, name: str | None, callers_spans: Iterable[object | None]) -> Span:
        """It begins a trace of its own, since its callers are in many."""
        spans = list(callers_spans)
        distinct = {id(each): each for each in spans if each is not None}
        attributes = {"aioflow.name": name or "", "aioflow.batch.size": len(spans)}
        links = list(map(self._trace.Link, distinct.values()))
        title = "batch" if name is None else f"batch {name}"
        return Span(self._tracer.start_span(title, attributes=attributes, links=links))

    def start_try(self, step: str, number: int) -> Span:
        """It is a child of the current span."""
        attributes = {"aioflow.name": step, "aioflow.step.try": number}
        return Span(self._tracer.start_span(f"step {step}", attributes=attributes))


tracer: Tracer | None = None
"""Set by `register_tracing`."""

"""Passing the spans that a process's function opens to the parent's exporters."""

import sys
from collections.abc import Callable
from typing import Any

from aioflow._workers import tracing
from aioflow._workers.tracing import opentelemetry

Fields = dict[str, Any]
_PLAIN_FIELDS = "name", "context", "parent", "kind", "status", "start_time", "end_time"


def can_be_handled() -> bool:
    """Whether this process traces, and with the SDK, whose tracers have a processor."""
    tracer = tracing.tracer
    return tracer is not None and hasattr(tracer.provider.get_tracer("aioflow"), "span_processor")


def scope_of_a_tracer(thing: Any) -> tuple[object, ...] | None:
    """Return what it was got with, if it is the SDK's or a proxy. Neither shows that in public."""
    trace = sys.modules.get("opentelemetry.trace")
    if not issubclass(type(thing), getattr(trace, "Tracer", ())):
        return None
    scope = getattr(getattr(thing, "_tracer", thing), "_instrumentation_scope", None)
    return scope and (scope.name, scope.version)


def global_tracer(name: str, version: str | None) -> object:
    return opentelemetry("trace").get_tracer(name, version)


def forward(send: Callable[[Fields], None]) -> None:
    """Call this after the function's modules are imported, since they may set a provider too."""
    trace = opentelemetry("trace")
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        sdk = opentelemetry("sdk.trace")
        provider, sender = sdk.TracerProvider(), sdk.SpanProcessor()
        sender.on_end = lambda span: send(_fields_of(span))
        provider.add_span_processor(sender)
        trace.set_tracer_provider(provider)


def _fields_of(span: Any) -> Fields:
    """The SDK's mappings have locks, which cannot be pickled."""
    scope = span.instrumentation_scope
    return {
        **{name: getattr(span, name) for name in _PLAIN_FIELDS},
        "scope": (scope.name, scope.version, scope.schema_url),
        "attributes": dict(span.attributes),
        "events": [(e.name, dict(e.attributes or {}), e.timestamp) for e in span.events],
        "links": [(link.context, dict(link.attributes or {})) for link in span.links],
    }


def handle(fields: Fields) -> None:
    assert tracing.tracer is not None
    tracer = tracing.tracer.provider.get_tracer("aioflow")
    scopes = opentelemetry("sdk.util.instrumentation")
    fields["instrumentation_scope"] = scopes.InstrumentationScope(*fields.pop("scope"))
    trace, sdk = opentelemetry("trace"), opentelemetry("sdk.trace")
    fields["events"] = [sdk.Event(*each) for each in fields["events"]]
    fields["links"] = [trace.Link(*each) for each in fields["links"]]
    span = sdk.ReadableSpan(**fields, resource=tracer.resource)
    tracer.span_processor.on_end(span)

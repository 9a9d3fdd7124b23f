"""Functions that open spans, in a module that a process can import."""

import asyncio
import os
import time

from opentelemetry import baggage, trace

tracer = trace.get_tracer("the user's", "1.2")


def plain(*values):
    with tracer.start_as_current_span("outer", attributes={"value": values[-1]}) as outer:
        outer.add_event("baggage", {"tenant": str(baggage.get_baggage("tenant"))})
        tracer.start_span("inner", links=[trace.Link(outer.get_span_context())]).end()
    return values[-1]


async def asynchronous(*values):
    await asyncio.sleep(0)
    return plain(*values)


def generator(value):
    yield 0
    yield plain(value)


def misbehave(how):
    if how == "die":
        os._exit(3)
    if how == "hang":
        time.sleep(2)
    raise KeyError(how)

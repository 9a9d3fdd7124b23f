"""Spans around batches and steps, read back through the SDK's in-memory exporter."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import traced_functions
from helpers import cancel, everything
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from traced_functions import asynchronous, generator, misbehave, plain

import aioflow
from aioflow import Batcher, Pipeline

pytestmark = pytest.mark.real_time
FAILED = trace.StatusCode.ERROR


class Traces:
    def __init__(self):
        self._exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = self.provider.get_tracer("the user's", "1.2")

    def named(self, name):
        return [span for span in self._exporter.get_finished_spans() if span.name == name]

    def children(self, parent):
        spans, wanted = self._exporter.get_finished_spans(), parent.get_span_context()
        return [span for span in spans if span.parent == wanted]


@pytest.fixture
def traces(monkeypatch):
    traces = Traces()
    monkeypatch.setattr("aioflow._workers.tracing.tracer", None)  # so that it is put back
    monkeypatch.setattr(traced_functions, "tracer", traces.tracer)
    aioflow.metrics.register_tracing(traces.provider)
    return traces


@pytest.mark.parametrize("has_setup", [False, True])
@pytest.mark.parametrize("where", ["async", "thread", "inline", "process", "executor"])
async def test_a_steps_spans_lie_between_the_runs_and_the_functions(traces, where, has_setup):
    with ThreadPoolExecutor() as pool, traces.tracer.start_as_current_span("job") as job:
        token = context.attach(baggage.set_baggage("tenant", "ours"))
        executor = {"inline": "inline", "process": "process", "executor": pool}.get(where)
        fn = asynchronous if where == "async" else plain
        setup = {"setup": dict} if has_setup and where != "executor" else {}
        pipeline = Pipeline(range(3)).map(fn, executor=executor, name="work", **setup)
        assert await everything(pipeline) == [0, 1, 2]
        context.detach(token)
    steps = traces.children(job)
    assert [(each.name, dict(each.attributes)) for each in steps] == [
        ("step work", {"aioflow.name": "work", "aioflow.step.try": 1})
    ] * 3
    for value, step in enumerate(steps):
        [outer] = traces.children(step)
        [inner] = traces.children(outer)
        assert outer.attributes["value"] == value and inner.links[0].context == outer.context
        assert outer.events[0].attributes["tenant"] == "ours"
        assert step.start_time <= outer.start_time <= outer.end_time <= step.end_time
        assert (inner.instrumentation_scope.version, inner.resource) == ("1.2", step.resource)
        assert inner.to_json()


@pytest.mark.parametrize("kind", ["filter", "flat_map", "branch", "pipe"])
async def test_every_kind_of_step_is_traced(traces, kind):
    if kind == "pipe":
        await aioflow.pipe([1], plain)
    else:
        fn = {"filter": asynchronous, "flat_map": generator, "branch": {0: plain, 1: asynchronous}}
        assert await everything(getattr(Pipeline([1]), kind)(fn[kind], name=kind))
    [step] = traces.named(f"step {kind}")
    assert [each.name for each in traces.children(step)] == ["outer"] * (1 + (kind == "branch"))


@pytest.mark.parametrize(
    ("how", "executor", "error"),
    [
        ("raise", None, "KeyError"),
        ("hang", None, "DeadlineExceededError"),
        ("raise", "process", "KeyError"),
        ("hang", "process", "DeadlineExceededError"),
        ("die", "process", "TerminatedWorkerError"),
    ],
)
async def test_each_try_has_a_span_with_its_error(traces, how, executor, error):
    options = {"retries": 1, "timeout_ms": 300 if how == "hang" else None, "on_error": "skip"}
    assert await everything(Pipeline([how]).map(misbehave, executor=executor, **options)) == []
    tries = traces.named("step misbehave")
    assert [each.attributes["aioflow.step.try"] for each in tries] == [1, 2]
    for each in tries:
        assert each.status.status_code is FAILED and each.status.description.startswith(error)
        assert [event.name for event in each.events] == ["exception"]


async def test_an_error_that_cannot_be_shown_comes_out_as_itself(traces):
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    def fail(_):
        raise Unprintable

    with pytest.raises(Unprintable):
        await Pipeline([1]).map(fail, name="fail").run()
    assert [each.status.description for each in traces.named("step fail")] == ["Unprintable"]


async def test_a_cancelled_try_ends_without_an_error(traces):
    has_begun = asyncio.Event()

    async def wait(_):
        has_begun.set()
        await asyncio.Event().wait()

    run = asyncio.create_task(Pipeline([1]).map(wait, name="wait").run())
    await has_begun.wait()
    await cancel(run)
    [step] = traces.named("step wait")
    assert step.status.is_unset


def plain_batch(values):
    return [plain(value) for value in values]


async def async_batch(values):
    return plain_batch(values)


def stream_batch(values):
    yield values
    yield plain_batch(values)


@pytest.mark.parametrize("fn", [plain_batch, async_batch, stream_batch])
async def test_a_batch_is_linked_to_its_callers(traces, fn):
    async def call(value):
        if fn is not stream_batch:
            return await batcher.submit(value)
        async with batcher.stream(value) as chunks:
            return [chunk async for chunk in chunks][-1]

    async def request(*values):
        with traces.tracer.start_as_current_span("request"):
            return await asyncio.gather(*map(call, values))

    with traces.tracer.start_as_current_span("start-up"):
        batcher = await Batcher(fn, max_batch_size=4, linger_ms=30_000, name="model").__aenter__()
    assert await asyncio.gather(request(1, 2), request(3), call(4)) == [[1, 2], [3], 4]
    await batcher.__aexit__(None, None, None)
    [batch] = traces.named("batch model")
    assert batch.parent is None and batch.attributes["aioflow.batch.size"] == 4
    linked = sorted(link.context.span_id for link in batch.links)
    assert linked == sorted(each.context.span_id for each in traces.named("request"))
    assert len(traces.children(batch)) == 4 and batch.status.is_unset


def test_a_threads_call_is_linked_too(traces):
    decorated = aioflow.batch(max_batch_size=1, name="model")(plain_batch)
    with (
        Batcher(plain_batch, max_batch_size=1, name="model") as batcher,
        traces.tracer.start_as_current_span("request") as request,
    ):
        assert (batcher.submit(1), decorated.blocking(2)) == (1, 2)
    links = [[link.context for link in each.links] for each in traces.named("batch model")]
    assert links == [[request.get_span_context()]] * 2


@pytest.mark.parametrize("streams", [False, True])
async def test_a_batch_that_times_out_is_marked(traces, streams):
    async def hang(values):
        await asyncio.Event().wait()

    async def hang_in_a_step(values):
        yield await hang(values)

    fn = hang_in_a_step if streams else hang
    async with Batcher(fn, max_batch_size=1, batch_timeout_ms=10) as batcher:
        with pytest.raises(aioflow.DeadlineExceededError):
            if streams:
                async with batcher.stream(1) as chunks:
                    await anext(chunks)
            await batcher.submit(1)
    assert [each.status.status_code for each in traces.named("batch")] == [FAILED]


PROGRAM = """
import sys, aioflow, aioflow.metrics
assert list(aioflow.Pipeline([1]).map(str)) == ["1"] and "opentelemetry" not in sys.modules
aioflow.metrics.register_tracing()

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

def work(value):
    early.start_span("own").end()
    late.start_span("too").end()

early = trace.get_tracer("user")
provider, exporter = TracerProvider(), ConsoleSpanExporter(formatter=lambda s: s.name + ",")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
late = trace.get_tracer("user")
work(0)
list(aioflow.Pipeline([1]).map(work, executor="process"))
"""


def test_the_global_provider_may_be_set_later():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("own,too,own,too,step work,", "")

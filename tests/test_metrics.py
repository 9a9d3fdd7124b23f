"""Metrics, read back through each library's own parser or reader."""

import asyncio
import contextlib
import gc
import os
import struct
import subprocess
import sys
import threading
import weakref

import prometheus_client
import pytest
from helpers import eventually, tracing_memory
from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from prometheus_client import multiprocess
from prometheus_client.parser import text_string_to_metric_families

import aioflow
from aioflow.testing import run

pytestmark = pytest.mark.virtual_time
NAME = 'odd "name"\\n{é}\n'


@pytest.fixture(autouse=True)
def no_observers_are_left():
    yield
    aioflow.metrics._measuring.observers.clear()


def prometheus():
    registry = prometheus_client.CollectorRegistry()
    for _ in range(2):
        aioflow.metrics.register_prometheus(registry)

    def read():
        families = text_string_to_metric_families(
            prometheus_client.generate_latest(registry).decode()
        )
        samples = [each for family in families for each in family.samples]
        return {(s.name, s.labels["kind"]): s.value for s in samples if s.labels["name"] == NAME}

    return read


def opentelemetry():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    aioflow.metrics.register_opentelemetry(provider)

    def read():
        found, data = {}, reader.get_metrics_data()
        for metric in data.resource_metrics[0].scope_metrics[0].metrics if data else ():
            name = metric.name.replace(".", "_") + {"s": "_seconds"}.get(metric.unit, "")
            name += "_total" * getattr(metric.data, "is_monotonic", False)
            for point in metric.data.data_points:
                if point.attributes["name"] == NAME:
                    is_histogram = hasattr(point, "sum")
                    key = name + "_sum" * is_histogram, point.attributes["kind"]
                    found[key] = point.sum if is_histogram else point.value
        return found

    return read


@pytest.mark.parametrize("register", [prometheus, opentelemetry])
async def test_named_objects_are_summed_by_their_labels_while_they_live(register):
    read = register()
    queues = [aioflow.FIFOQueue(5, name=name) for name in (NAME, NAME, None, "\udc80")]
    for queue in queues:
        await queue.enqueue_many([1, 2, 3])
        await queue
    batcher = aioflow.Batcher(
        lambda rows: asyncio.sleep(2, rows), max_batch_size=4, linger_ms=1000, name=NAME
    )
    await asyncio.sleep(1)
    for _ in range(2):
        async with batcher:
            await asyncio.gather(*map(batcher.submit, range(3)))
    expected = {
        ("aioflow_size", "FIFOQueue"): 4,
        ("aioflow_capacity", "FIFOQueue"): 10,
        ("aioflow_in_total", "FIFOQueue"): 6,
        ("aioflow_out_total", "Batcher"): 6,
        ("aioflow_batch_size_sum", "Batcher"): 6,
        ("aioflow_batch_wait_seconds_sum", "Batcher"): 6,
        ("aioflow_batch_run_seconds_sum", "Batcher"): 4,
    }
    assert expected.items() <= (await asyncio.to_thread(read)).items()
    del queues, queue, batcher
    gc.collect()
    assert ("aioflow_size", "FIFOQueue") not in read()


def test_a_scrape_under_another_loop_does_not_take_an_objects_timer():
    read, reports = prometheus(), []
    m = aioflow.StagingMap(ttl_ms=1000, on_expire=reports.append, name=NAME)
    m.stage_nowait(1, 1)

    async def scrape():
        read()
        await asyncio.sleep(5)

    run(scrape())
    assert reports == [] and read()["aioflow_size", "StagingMap"] == 1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match="`prometheus` extra"):
        aioflow.metrics.register_prometheus()


def use_a_queue(count, **settings):
    queue = aioflow.FIFOQueue(name=NAME, **settings)
    for number in range(count):
        queue.enqueue_nowait(number)
    return queue


async def run_a_step(count):
    async with aioflow.Pipeline(range(count)).map(abs, name=NAME).open() as results:
        assert len([each async for each in results]) == count


@pytest.fixture
def no_garbage():
    gc.collect()


@pytest.mark.parametrize("register", [prometheus, opentelemetry])
@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("end", ["collected", "deleted", "reset"])
async def test_a_counter_keeps_the_counts_of_an_object_that_is_gone(
    no_garbage, register, end, thread_safe, aioflow_container
):
    read, key = register(), ("aioflow_in_total", "FIFOQueue")
    settings = {"container": aioflow_container, "thread_safe": thread_safe}
    settings["shared_name"] = None if end == "collected" else "q"
    queue = use_a_queue(100, **settings)
    assert read()[key] == 100
    queue.enqueue_nowait("after the last scrape")
    async with aioflow.connect(container=aioflow_container) as backend:
        if end == "deleted":
            await backend.delete("q")
            assert ("aioflow_size", "FIFOQueue") not in read()
        await backend.reset()
    assert read()[key] == 101
    queue = use_a_queue(3, **settings)
    gc.collect()
    assert (read()[key], read()["aioflow_size", "FIFOQueue"]) == (104, 3)


@pytest.mark.parametrize("register", [prometheus, opentelemetry])
async def test_what_came_and_went_between_two_scrapes_is_counted(no_garbage, register):
    read = register()
    for count in (100, 3):
        use_a_queue(count)
        await run_a_step(count)
        async with aioflow.Batcher(list, max_batch_size=8, name=NAME) as batcher:
            await asyncio.gather(*map(batcher.submit, range(count)))
        del batcher
        gc.collect()
    found = read()
    assert found["aioflow_in_total", "FIFOQueue"] == 103
    assert found["aioflow_out_total", "PipelineStep"] == 103
    assert found["aioflow_out_total", "Batcher"] == 103


async def test_the_deltas_of_two_runs_are_their_sizes(no_garbage):
    reader = InMemoryMetricReader({ObservableCounter: AggregationTemporality.DELTA})
    aioflow.metrics.register_opentelemetry(MeterProvider([reader], shutdown_on_exit=False))

    def delta():
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        [points] = [each.data.data_points for each in metrics if each.name == "aioflow.out"]
        return [point.value for point in points if point.attributes["name"] == NAME]

    for count in (100, 3):
        await run_a_step(count)
        assert delta() == [count]
        gc.collect()
        assert delta() == [0]


def test_objects_that_are_gone_take_no_memory_even_if_nobody_scrapes(no_garbage):
    read = prometheus()
    with tracing_memory() as allocated:
        for _ in range(2000):
            use_a_queue(1)
        gc.collect()
        assert allocated()[0] < 100_000
    assert read()["aioflow_in_total", "FIFOQueue"] == 2000


def test_a_named_queue_is_freed_without_the_garbage_collector(no_garbage):
    read, element = prometheus(), threading.Event()
    reference = weakref.ref(element)
    aioflow.FIFOQueue(name=NAME).enqueue_nowait(element)
    del element
    assert reference() is None and read()["aioflow_in_total", "FIFOQueue"] == 1


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_objects_may_be_collected_during_a_scrape(no_garbage, on_another_thread):
    read, queues = prometheus(), []

    def come_and_go():
        queues.clear()
        use_a_queue(1)

    class Meddler:
        names = aioflow.FIFOQueue(name="meddler")._flow_storage.names

        def statistics(self):
            if not queues:
                return
            if on_another_thread:
                thread = threading.Thread(target=come_and_go)
                thread.start()
                thread.join()
            else:
                come_and_go()

    aioflow.metrics._measuring.measure(meddler := Meddler())
    queues.append(use_a_queue(5))
    assert [read()["aioflow_in_total", "FIFOQueue"] for _ in range(2)] == [6, 6]
    del meddler


def output_of(program, *arguments, **options):
    command = [sys.executable, "-P", "-c", program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


GLOBAL_PROVIDER = """
import sys, aioflow
from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

reader = InMemoryMetricReader()
provider = MeterProvider([reader])
steps = {
    "global": aioflow.metrics.register_opentelemetry,
    "given": lambda: aioflow.metrics.register_opentelemetry(provider),
    "set": lambda: set_meter_provider(provider),
}
for step in sys.argv[1:]:
    steps[step]()
with aioflow.Batcher(list, max_batch_size=4, name="b") as batcher:
    batcher.submit(1)
[scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
points = {metric.name: metric.data.data_points[0] for metric in scope.metrics}
sizes = points["aioflow.batch.size"]
print(sizes.count, sizes.explicit_bounds[-1], points["aioflow.in"].value)
"""


@pytest.mark.parametrize(
    "steps",
    [
        "global set",
        "global set global",
        "global set given",
        "global given set global",
        "given global set",
        "set global given",
    ],
)
def test_the_global_provider_counts_once_however_it_was_registered(steps):
    assert output_of(GLOBAL_PROVIDER, *steps.split()) == "1 1024 1\n"


def in_multiprocess_mode(folder):
    return {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(folder)}


def from_files(folder):
    families = multiprocess.MultiProcessCollector(None, str(folder)).collect()
    return {
        (sample.name, sample.labels["name"]): sample.value
        for family in families
        for sample in family.samples
    }


FORKED_WORKERS = """
import multiprocessing, os, sys, aioflow

def work(count):
    for number in range(count):
        queue.enqueue_nowait(number)
    aioflow.FIFOQueue(name="gone").enqueue_nowait(1)
    with aioflow.Batcher(list, max_batch_size=4, name="batcher") as batcher:
        batcher.submit(1)

aioflow.metrics.register_prometheus()
queue, unused = aioflow.FIFOQueue(name="q"), aioflow.FIFOQueue(7, name="unused")
queue.enqueue_nowait(1)
queue.dequeue_nowait()
worker = multiprocessing.get_context("fork").Process(target=work, args=[10])
worker.start()
worker.join()
if os.fork() == 0:
    work(100)
    sys.exit()
os.wait()
print(worker.pid)
"""


def test_multiprocess_mode_sums_forked_workers(tmp_path):
    environment = in_multiprocess_mode(tmp_path) | {"PYTHONWARNINGS": "ignore:This process"}
    pid = int(output_of(FORKED_WORKERS, env=environment))
    expected = {
        ("aioflow_in_total", "q"): 111,
        ("aioflow_out_total", "q"): 1,
        ("aioflow_size", "q"): 110,
        ("aioflow_capacity", "unused"): 7,
        ("aioflow_in_total", "gone"): 2,
        ("aioflow_batches_total", "batcher"): 2,
        ("aioflow_batch_size_count", "batcher"): 2,
    }
    assert expected.items() <= from_files(tmp_path).items()
    multiprocess.mark_process_dead(pid, str(tmp_path))
    assert (expected | {("aioflow_size", "q"): 100}).items() <= from_files(tmp_path).items()


LIVE_WORKER = """
import gc, aioflow

aioflow.metrics.register_prometheus()
queue = aioflow.FIFOQueue(name="q")
queue.enqueue_nowait(1)
input()
queue.enqueue_nowait(2)
del queue
gc.collect()
input()
"""


def test_multiprocess_mode_shows_a_worker_that_nobody_scrapes(tmp_path):
    def wait_for(total, size):
        async def is_shown():
            expected = {("aioflow_in_total", "q"): total, ("aioflow_size", "q"): size}
            with contextlib.suppress(ValueError, struct.error):  # a file is just being made
                return expected.items() <= from_files(tmp_path).items()

        asyncio.run(eventually(is_shown))

    command, environment = [sys.executable, "-P", "-c", LIVE_WORKER], in_multiprocess_mode(tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env=environment) as worker:
        for total, size in (1, 1), (2, 0):
            wait_for(total, size)
            worker.stdin.write(b"\n")
    assert worker.returncode == 0


SCRAPED_WORKER = """
import aioflow, prometheus_client
from prometheus_client.multiprocess import MultiProcessCollector

own, of_all = prometheus_client.REGISTRY, prometheus_client.CollectorRegistry(auto_describe=True)
for registry in own, of_all:
    aioflow.metrics.register_prometheus(registry)
with aioflow.Batcher(list, max_batch_size=4, name="b") as batcher:
    batcher.submit(1)
MultiProcessCollector(of_all)
for registry in of_all, own:
    samples = [sample for family in registry.collect() for sample in family.samples]
    for name in "aioflow_in_total", "aioflow_batch_size_count":
        print([int(sample.value) for sample in samples if sample.name == name])
"""


def test_multiprocess_mode_gives_each_registry_each_series_once(tmp_path):
    assert output_of(SCRAPED_WORKER, env=in_multiprocess_mode(tmp_path)).split() == ["[1]"] * 4

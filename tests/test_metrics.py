"""Metrics, read back through each library's own parser or reader."""

import asyncio
import gc
import sys

import prometheus_client
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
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

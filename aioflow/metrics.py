"""Export the statistics of every in-process object that has a name, and spans.

Each series has the labels `kind`, `name` and `container`. Objects with equal labels are summed,
and a counter keeps the counts of those that are gone.
"""

import atexit as _atexit
import functools as _functools
import threading as _threading
import time as _time
import weakref as _weakref
from collections.abc import Iterator
from typing import Any

from aioflow._base import series as _series
from aioflow._base.extras import library
from aioflow._base.names import Names
from aioflow._waiting import measuring as _measuring
from aioflow._workers import forks as _forks, threads as _threads, tracing as _tracing

__all__ = ["register_opentelemetry", "register_prometheus", "register_tracing"]


_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_HISTOGRAMS = {
    "batch_size": ("Rows in a batch", "", tuple(2**n for n in range(11))),
    "batch_wait": ("From a request's arrival to the start of its batch", "seconds", _SECONDS),
    "batch_run": ("From the start of a batch to its end", "seconds", _SECONDS),
}
_SECONDS_BETWEEN_WRITES = 0.5
_UCUM = {"": "", "seconds": "s", "bytes": "By"}
_registered: _weakref.WeakSet[Any] = _weakref.WeakSet()
_registered_as_global: _weakref.WeakSet[Any] = _weakref.WeakSet()
"""Until the global meter provider is set, once, a proxy stands in for it and then passes all on."""


def _new_sums() -> _measuring.Sums:
    return _measuring.Sums(
        counters=[series.field for series in _series.SERIES if series.counts_up],
        gauges=[series.field for series in _series.SERIES if not series.counts_up],
    )


class _Collector:
    """Gives Prometheus the numbers of this process."""

    def __init__(self) -> None:
        client = library("prometheus_client", "prometheus")
        self.exported = _new_sums()
        self._histograms = {
            name: client.Histogram(
                f"aioflow_{name}", text, _series.LABELS, unit=unit, registry=None, buckets=bounds
            )
            for name, (text, unit, bounds) in _HISTOGRAMS.items()
        }

    def observe(self, names: Names, name: str, value: float) -> None:
        self._histograms[name].labels(*_measuring.labels_of(names)).observe(value)

    def collect(self) -> Iterator[Any]:
        yield from _series.prometheus_families(_series.SERIES, self.exported.read())
        for histogram in self._histograms.values():
            yield from histogram.collect()


class _FileWriter:
    """In multiprocess mode a scrape reads only files. This copies the numbers to our own."""

    def __init__(self) -> None:
        from multiprocessing import util

        self.collector = _Collector()
        _measuring.observers.append(self.collector.observe)
        self._metrics = {series: self._new_metric(series) for series in _series.SERIES}
        self._written: dict[_measuring.Labels, _measuring.Values] = {}
        self._lock = _threading.RLock()
        """Also held over a fork, or the child might find the client library's locks taken."""
        self._start()
        _forks.before_fork(lambda: _forks.hold_over_fork(self._lock))
        _forks.after_fork(self._after_fork)
        _atexit.register(self.write)

        def write_at_exit(writer: _FileWriter) -> None:
            """A child that `multiprocessing` has forked skips `atexit`."""
            util.Finalize(None, writer.write, exitpriority=0)

        write_at_exit(self)
        util.register_after_fork(self, write_at_exit)

    @staticmethod
    def _new_metric(series: _series.Series) -> Any:
        client = library("prometheus_client", "prometheus")
        live_sum = _functools.partial(client.Gauge, multiprocess_mode="livesum")
        kind = client.Counter if series.counts_up else live_sum
        name = f"aioflow_{series.name}"
        return kind(name, series.description, _series.LABELS, unit=series.unit, registry=None)

    def _start(self) -> None:
        _threads.Thread("aioflow metrics").post(self._keep_writing)

    def _keep_writing(self) -> None:
        while True:
            _time.sleep(_SECONDS_BETWEEN_WRITES)
            self.write()

    def _after_fork(self) -> None:
        """What the child has inherited is in its parent's files."""
        self._lock = _threading.RLock()
        self._written = self.collector.exported.read()
        self._start()

    def write(self) -> None:
        with self._lock:
            for labels, values in self.collector.exported.read().items():
                before = self._written.get(labels, {})
                if values != before:
                    self._write_change(labels, before, values)
                    self._written[labels] = values

    def _write_change(
        self, labels: _measuring.Labels, before: _measuring.Values, values: _measuring.Values
    ) -> None:
        for series, metric in self._metrics.items():
            if series.field not in values and series.field not in before:
                continue
            value = values.get(series.field, 0)  # a gauge cannot be taken out of a file
            if series.counts_up:
                metric.labels(*labels).inc(value - before.get(series.field, 0))
            else:
                metric.labels(*labels).set(value)


@_functools.cache
def _file_writer() -> _FileWriter:
    return _FileWriter()


class _MultiprocessCollector:
    """Gives the numbers of this process, unless its registry reads those of all from the files."""

    def __init__(self, registry: Any) -> None:
        self._registry, self._writer = registry, _file_writer()

    def describe(self) -> list[Any]:
        return []  # it claims no names, which the collector of the files may also have

    def collect(self) -> Iterator[Any]:
        self._writer.write()
        of_files = library("prometheus_client.multiprocess", "prometheus").MultiProcessCollector
        collectors = list(getattr(self._registry, "_collector_to_names", ()))  # no public way
        if not any(isinstance(each, of_files) for each in collectors):
            yield from self._writer.collector.collect()


def register_prometheus(registry: Any = None) -> None:
    """Add aioflow's metrics to a `prometheus_client` registry, by default the global one.

    In that library's multiprocess mode, they are also written to the process's files.
    """
    client = library("prometheus_client", "prometheus")
    registry = client.REGISTRY if registry is None else registry
    if registry in _registered:
        return
    values = library("prometheus_client.values", "prometheus")
    if values.ValueClass is values.MutexValue:
        collector = _Collector()
        registry.register(collector)
        _measuring.observers.append(collector.observe)
    else:
        registry.register(_MultiprocessCollector(registry))
    _registered.add(registry)


def register_opentelemetry(meter_provider: Any = None) -> None:
    """Add aioflow's instruments to an OpenTelemetry meter provider, by default the global one."""
    api = library("opentelemetry.metrics", "opentelemetry")
    provider = api.get_meter_provider() if meter_provider is None else meter_provider
    is_global = provider is api.get_meter_provider()
    if provider in _registered or (is_global and _registered_as_global):
        return
    meter, exported = provider.get_meter("aioflow"), _new_sums()

    def is_redundant() -> bool:
        """Whether this is the proxy of a provider that was registered before it became global."""
        if not is_global:
            return False
        actual = api.get_meter_provider()
        return actual is not provider and actual in _registered

    def attributes(labels: tuple[str, ...]) -> dict[str, str]:
        return dict(zip(_series.LABELS, labels, strict=True))

    def read(series: _series.Series, options: object) -> list[Any]:
        if is_redundant():
            return []
        return [
            api.Observation(values[series.field], attributes(labels))
            for labels, values in exported.read().items()
            if series.field in values
        ]

    for series in _series.SERIES:
        create = (
            meter.create_observable_counter if series.counts_up else meter.create_observable_gauge
        )
        callbacks = [_functools.partial(read, series)]
        create(f"aioflow.{series.name}", callbacks, _UCUM[series.unit], series.description)
    histograms = {
        name: meter.create_histogram(
            f"aioflow.{name.replace('_', '.')}",
            _UCUM[unit],
            text,
            explicit_bucket_boundaries_advisory=bounds,
        )
        for name, (text, unit, bounds) in _HISTOGRAMS.items()
    }

    def record(names: Names, name: str, value: float) -> None:
        if not is_redundant():
            histograms[name].record(value, attributes(_measuring.labels_of(names)))

    _measuring.observers.append(record)
    _registered.add(provider)
    if is_global:
        _registered_as_global.add(provider)


def register_tracing(tracer_provider: Any = None) -> None:
    """Trace batches and pipelines' steps with OpenTelemetry, by default its global provider.

    It holds for the batches and runs that start from now on. A later call replaces the provider.
    """
    _tracing.tracer = _tracing.Tracer(tracer_provider)

"""The names under which statistics are exported."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from aioflow._base.extras import library

LABELS = ("kind", "name", "container")


class Series(NamedTuple):
    field: str
    name: str
    counts_up: bool
    description: str
    unit: str = ""


SERIES = [
    Series("size", "size", False, "Elements, complete keys, or waiting requests"),
    Series("capacity", "capacity", False, "The capacity, if there is one"),
    Series("closed", "closed", False, "1 if it is closed"),
    Series("waiting_writers", "waiting_writers", False, "Writes that wait"),
    Series("waiting_readers", "waiting_readers", False, "Reads that wait"),
    Series("leased", "leased", False, "Elements that are borrowed"),
    Series("incomplete", "incomplete", False, "Keys that lack a part"),
    Series("nbytes", "memory", False, "What counts toward memory_limit", "bytes"),
    Series("total_in", "in", True, "Elements that went in"),
    Series("total_out", "out", True, "Elements that came out"),
    Series("dropped", "dropped", True, "Rows or parts that were dropped"),
    Series("dead", "dead", True, "Dead letters"),
    Series("expired", "expired", True, "Keys that expired"),
    Series("batches", "batches", True, "Batches that were run"),
    Series("rejected", "rejected", True, "Requests that were refused as overload"),
    Series("failed", "failed", True, "Requests or items whose function failed"),
    Series("timed_out", "timed_out", True, "Requests whose time ran out"),
    Series("retried", "retried", True, "Tries that were repeated"),
    Series("busy_seconds", "busy", True, "Time that workers spent in the function", "seconds"),
]


def prometheus_families(
    wanted: Iterable[Series], values_by_labels: Mapping[tuple[str, ...], Mapping[str, float]]
) -> Iterator[Any]:
    core = library("prometheus_client.core", "prometheus")
    for series in wanted:
        kind = core.CounterMetricFamily if series.counts_up else core.GaugeMetricFamily
        family = kind(f"aioflow_{series.name}", series.description, labels=LABELS, unit=series.unit)
        for labels, values in values_by_labels.items():
            if series.field in values:
                family.add_metric(labels, values[series.field])
        yield family

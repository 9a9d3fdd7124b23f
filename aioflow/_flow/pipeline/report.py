"""What a run counts, and the report that is made of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from aioflow._base.names import Names
from aioflow._workers.worker import Abandoned, Stopwatch


@dataclass(frozen=True)
class StepReport:
    """One row of a `Report`."""

    name: str
    """The step's name, or "source" or "consumer"."""
    done: int
    """Items that it has dealt with, without an error."""
    failed: int
    """Items whose last try failed, and rows that `drop_remainder` cut."""
    retried: int
    """Tries that were repeated."""
    busy: float
    """The share of the run, from 0 to 1, that its workers spent on items."""
    abandoned: int = field(default=0, kw_only=True)
    """Calls that `timeout_ms` gave up, and left to finish in their threads."""
    workers: int = field(default=1, kw_only=True)
    """How many calls it may make at once. Under `max_workers`, that is the present number."""


@dataclass(frozen=True)
class Report:
    """What a run has done so far. Print it for a table."""

    steps: tuple[StepReport, ...]
    """A row for each step, in order."""
    source: StepReport
    """The row for reading the source."""
    consumer: StepReport
    """The row for the loop or the sink that takes the results."""
    seconds: float
    """How long the run has taken."""
    resumed: int = field(default=0, kw_only=True)
    """Elements that were passed over, because the checkpoint has them as done."""

    @property
    def bottleneck(self) -> str:
        """The name of the busiest step, or "source" or "consumer"."""
        return max((self.source, *self.steps, self.consumer), key=lambda step: step.busy).name

    def __str__(self) -> str:
        rows = self.source, *self.steps, self.consumer
        width = max(len(row.name) for row in rows)
        lines = [f"{'step':{width}} {'done':>10} {'failed':>8} {'retried':>8} {'busy':>5}"]
        lines += [
            f"{row.name:{width}} {row.done:10,} {row.failed:8,} {row.retried:8,} {row.busy:5.0%}"
            for row in rows
        ]
        if self.resumed:
            lines.append(f"{self.resumed:,} passed over, as done in earlier runs")
        return "\n".join([*lines, f"{self.seconds:.2f} s; the bottleneck is {self.bottleneck}"])


class _Series(NamedTuple):
    """In the names of `aioflow.metrics`."""

    total_out: int
    failed: int
    retried: int
    busy_seconds: float


class Tally:
    """A stage's counts."""

    def __init__(self, name: str, workers: int = 1, functions: int = 1) -> None:
        self.name, self.names = name, Names("PipelineStep", name)
        self.done = self.failed = self.retried = self.resumed = 0
        self.abandoned = Abandoned()
        self.stopwatches: list[list[Stopwatch]] = [[] for _ in range(functions)]
        """For each of the functions that run side by side, those of its workers."""
        self._workers = workers
        self._changed_at = self._earlier_worker_seconds = 0.0

    def set_workers(self, workers: int, seconds: float) -> None:
        """Note that their number has changed, so far into the run."""
        self._earlier_worker_seconds = self._worker_seconds(seconds)
        self._workers, self._changed_at = workers, seconds

    def _worker_seconds(self, seconds: float) -> float:
        return self._earlier_worker_seconds + self._workers * (seconds - self._changed_at)

    def new_stopwatch(self) -> Stopwatch:
        self.stopwatches[0].append(stopwatch := Stopwatch())
        return stopwatch

    def statistics(self) -> _Series:
        busy = max(sum(each.seconds for each in of_one) for of_one in self.stopwatches)
        return _Series(self.done, self.failed, self.retried, busy)

    def report(self, seconds: float) -> StepReport:
        available = self._worker_seconds(seconds)
        share = self.statistics().busy_seconds / available if available > 0 else 0.0
        counts = self.done, self.failed, self.retried
        return StepReport(
            self.name,
            *counts,
            min(share, 1.0),
            abandoned=self.abandoned.total,
            workers=self._workers,
        )

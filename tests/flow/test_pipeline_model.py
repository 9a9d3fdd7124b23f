"""Random pipelines, against a plain sequential model of their results, effects and leftovers.

A value is a tuple: the source's element, and then a number for each `flat_map` that it has passed.
What a step does with a value is fixed by a seed, so the model and the run meet the same faults.
"""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from plans import Fault, Plan, as_array, from_array

import aioflow
from aioflow import FIFOQueue, Pipeline
from aioflow.testing import run as run_in_virtual_time

SEEDS = int(os.environ.get("AIOFLOW_MODEL_SEEDS", 400))
SOURCES = "list", "generator", "async generator", "indexed", "queue", "queue", "merge"
ENDINGS = "complete", "complete", "complete", "break", "raise", "cancel", "drain"


@dataclasses.dataclass
class Step:
    kind: str
    plan: Plan
    options: dict
    where: str = "async"
    size: int = 0

    @property
    def keeps_order(self):
        return self.kind != "shuffle" and self.options.get("ordered", True)


def random_step(rng, number, places, journal):
    kind = rng.choice(["map", "map", "filter", "flat_map", "branch", "shuffle", "batch"])
    where = rng.choice(places)
    options = {
        "workers": rng.choice([1, 1, 2, 3] if where == "process" else [1, 1, 2, 5]),
        "ordered": rng.random() < 0.7,
        "window": rng.choice([None, None, 1, 2, 7]),
        "retries": rng.choice([0, 0, 1, 2]),
        "timeout_ms": rng.choice([None, 60_000]),
        "rate_per_s": rng.choice([None, None, None, 2000]),
        "on_error": rng.choice(["skip", "skip", Fault, "handler", "raise"]),
    }
    has_timeouts = where == "async" and options["timeout_ms"] and options["on_error"] is not Fault
    faults = ["always", *["flaky"] * (where != "process"), *["hang"] * bool(has_timeouts)]
    rate = rng.choice([0, 0.02] if options["on_error"] == "raise" else [0, 0.2])
    plan = Plan(number, rng.random(), rate, faults, journal)
    if kind in ("shuffle", "batch"):
        return Step(kind, plan, {}, size=rng.choice([1, 3, 8]))
    return Step(kind, plan, options, where)


# The model


@dataclasses.dataclass
class Expected:
    results: list
    calls: list = dataclasses.field(default_factory=list)
    """For each step, the values that it is called on, tries included."""
    failures: list = dataclasses.field(default_factory=list)
    fatal: set = dataclasses.field(default_factory=set)


def model(elements, steps):
    expected = Expected([(element,) for element in elements])
    for step in steps:
        values, expected.results = expected.results, []
        expected.calls.append([])
        expected.failures.append([])
        for value in values:
            expected.results += model_of_one(step, value, expected)
    return expected


def model_of_one(step, value, expected):
    if step.kind in ("shuffle", "batch"):
        return [value]
    plan, tries = step.plan, step.options["retries"] + 1
    bad_tries = {None: 0, "flaky": 1}.get(plan.fault(value), tries)
    expected.calls[-1] += [value] * min(bad_tries + 1, tries)
    if bad_tries >= tries:
        expected.failures[-1].append(value)
        if step.options["on_error"] == "raise":
            expected.fatal.add((plan.number, value))
        return []
    if step.kind == "filter":
        return [value] * plan.keeps(value)
    return plan.spread(value) if step.kind == "flat_map" else [value]


# The run


class SourceFault(Exception):
    pass


class Indexed:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Case:
    def __init__(self, seed, places, journal, is_plain):
        self.rng = rng = random.Random(seed)
        self.elements = list(range(rng.choice([0, 1, 5, 25, 40])))
        self.steps = [random_step(rng, n, places, journal) for n in range(rng.randrange(5))]
        self.kind, self.ending = rng.choice(SOURCES), rng.choice(ENDINGS)
        self.source_fails = "generator" in self.kind and rng.random() < 0.2
        self.stop_after = rng.randrange(1, 12)
        self.journal, self.is_plain = journal, is_plain
        self.queues, self.generators, self.handled, self.got = [], [], [], []
        self.error = self.report = None
        self.was_cut_short = False

    def source(self):
        def values():
            self.generators.append("opened")
            try:
                yield from self.elements
                if self.source_fails:
                    raise SourceFault
            finally:
                self.generators.append("closed")

        async def async_values():
            with contextlib.closing(values()) as plain:
                for element in plain:
                    yield await asyncio.sleep(0, element)

        if self.kind in ("queue", "merge"):
            count = 1 + (self.kind == "merge")
            self.queues = [FIFOQueue(thread_safe=self.is_plain) for _ in range(count)]
            for element in self.elements:
                self.queues[element % count].enqueue_nowait(element)
            for queue in self.queues:
                queue.close_nowait()
            return self.queues[0] if count == 1 else aioflow.merge(*self.queues)
        makers = {"generator": values, "async generator": async_values}
        return makers.get(self.kind, lambda: Indexed(self.elements))()

    def pipeline(self, executor):
        source = self.elements if self.kind == "list" else self.source()
        first = (lambda pair: (pair[1],)) if self.kind == "merge" else lambda element: (element,)
        pipeline = Pipeline(source).map(first, executor="inline")
        for step in self.steps:
            pipeline = self.add(pipeline, step, executor)
        return pipeline

    def add(self, pipeline, step, executor):
        if step.kind == "shuffle":
            return pipeline.shuffle(step.size)
        if step.kind == "batch":
            batches = pipeline.batch(step.size, linger_ms=self.rng.choice([None, 0, 2]))
            return batches.flat_map(lambda rows: rows[: step.size], executor="inline")
        where = {"async": None, "thread": None, "executor": executor}.get(step.where, step.where)
        options = {**step.options, "executor": where, "name": f"step {step.plan.number}"}
        if options["on_error"] == "handler":
            options["on_error"] = lambda value, _: self.handled.append((step.plan.number, value))
        fn = step.plan.function(step.kind, is_async=step.where == "async")
        if step.where == "process" and step.kind == "map":  # large enough for shared memory
            if callable(handler := options["on_error"]) and handler is not Fault:
                options["on_error"] = lambda array, error: handler(from_array(array), error)
            arrays = pipeline.map(as_array, executor="inline")
            arrays = arrays.map(lambda array: as_array(fn(from_array(array))), **options)
            return arrays.map(from_array, executor="inline")
        if step.kind == "branch":
            both = pipeline.branch({"own": fn, "other": len}, **options)
            return both.map(lambda results: results["own"], executor="inline")
        return getattr(pipeline, step.kind)(fn, **options)

    def take(self, value, run):
        """Return whether to go on."""
        is_time = len(self.got) + 1 == self.stop_after
        self.was_cut_short |= is_time and self.ending in ("raise", "break", "drain")
        if is_time and self.ending == "raise":
            raise KeyError
        self.got.append(value)
        if is_time and self.ending == "drain":
            run.drain()
        return not (is_time and self.ending == "break")

    @contextlib.contextmanager
    def noting_the_error(self):
        try:
            yield
        except (Fault, SourceFault, KeyError, aioflow.DeadlineExceededError) as error:
            self.error = error

    def run_plainly(self, pipeline):
        with self.noting_the_error(), pipeline.open() as run:
            self.report = run.report
            for value in run:
                if not self.take(value, run):
                    break

    async def run(self, pipeline):
        async def consume():
            with self.noting_the_error():
                async with pipeline.open() as run:
                    self.report = run.report
                    async for value in run:
                        await asyncio.sleep(self.rng.choice([0, 0, 0.002]))
                        if not self.take(value, run):
                            break

        task = asyncio.create_task(consume())
        if self.ending == "cancel":
            await asyncio.sleep(self.rng.choice([0, 0.001, 0.01]))
            for _ in range(self.rng.randrange(1, 30)):
                await asyncio.sleep(0)
            self.was_cut_short = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None
        assert task.cancelled() == (self.ending == "cancel" and self.was_cut_short)
        assert len(asyncio.all_tasks()) == 1


# The comparison


def is_within(part, whole):
    return not collections.Counter(part) - collections.Counter(whole)


def check_results(case, expected, is_whole):
    if case.kind != "merge" and all(step.keeps_order for step in case.steps):
        assert case.got == expected.results[: len(case.got)]
    assert is_within(case.got, expected.results)
    if is_whole:
        assert len(case.got) == len(expected.results)
        assert isinstance(case.error, SourceFault) if case.source_fails else case.error is None
    elif isinstance(case.error, Fault):
        assert case.error.args in expected.fatal
    elif not case.was_cut_short:
        assert isinstance(case.error, aioflow.DeadlineExceededError)


def check_effects(case, expected, is_whole):
    is_in_order = case.kind != "merge"
    rows = {row.name: row for row in case.report().steps} if case.report else {}
    for step, calls, failures in zip(case.steps, expected.calls, expected.failures, strict=True):
        number, options = step.plan.number, step.options
        events = case.journal.read(number)
        made = [value for event, value in events if event == "start"]
        assert is_within(made, calls)
        running = itertools.accumulate(1 if event == "start" else -1 for event, _ in events)
        assert max(running, default=0) <= options.get("workers", 1)
        if is_in_order and options.get("workers") == 1:
            assert made == calls[: len(made)]
        if is_whole and options:
            assert len(made) == len(calls) == len(events) / 2
            row = rows[f"step {number}"]
            counts = len(set(calls)) - len(failures), len(failures), len(calls) - len(set(calls))
            assert (row.done, row.failed, row.retried) == counts
            handled = sorted(value for each, value in case.handled if each == number)
            assert handled == (sorted(failures) if options["on_error"] == "handler" else [])
        is_in_order = is_in_order and step.keeps_order


def check_leftovers(case, expected, is_whole):
    assert case.generators in ([], ["opened", "closed"])
    left = []
    for queue in case.queues:
        statistics = queue.statistics_nowait()
        assert (statistics.leased, statistics.waiting_readers) == (0, 0)
        elements = [queue.dequeue_nowait() for _ in range(statistics.size)]
        assert elements == sorted(set(elements))
        left += elements
    if not case.queues:
        return
    assert not (is_whole and left)
    assert {value[0] for value in set(expected.results) - set(case.got)} <= set(left)
    assert {value[0] for _, value in expected.fatal} <= set(left)
    # After a flat_map, which also undoes each batch here, a result may come more than once.
    if all(step.kind not in ("flat_map", "batch") for step in case.steps):
        assert not {value[0] for value in case.got} & set(left)


def compare(seed, places, journal, run):
    case, threads = Case(seed, places, journal, is_plain=run is None), set(threading.enumerate())
    if run is not run_in_virtual_time:  # nobody waits a minute for a timeout
        for step in case.steps:
            step.plan.faults = [fault for fault in step.plan.faults if fault != "hang"]
            step.options = step.options and {**step.options, "retries": step.options["retries"] % 2}
    with ThreadPoolExecutor(8) as executor:
        pipeline = case.pipeline(executor)
        case.run_plainly(pipeline) if run is None else run(case.run(pipeline))
    expected = model(case.elements, case.steps)
    is_whole = not case.was_cut_short and not expected.fatal
    check_results(case, expected, is_whole)
    check_effects(case, expected, is_whole)
    check_leftovers(case, expected, is_whole)
    assert set(threading.enumerate()) <= threads


HERE = ["async", "async", "inline", "thread", "executor"]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_in_virtual_time(seed, journal):
    compare(seed, HERE, journal, run_in_virtual_time)


@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_in_a_plain_loop(seed, journal):
    compare(10**6 + seed, HERE, journal, None)


@pytest.mark.parametrize("seed", range(SEEDS // 16))
def test_with_processes(seed, journal):
    run = run_in_virtual_time if seed % 2 else asyncio.run
    compare(2 * 10**6 + seed, ["process", "process", "thread"], journal, run)

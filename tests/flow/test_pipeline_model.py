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

import numpy as np
import pytest
from plans import Fault, Plan, as_array, from_array

import aioflow
from aioflow import FIFOQueue, Pipeline, Topic
from aioflow.testing import run as run_in_virtual_time

SEEDS = int(os.environ.get("AIOFLOW_MODEL_SEEDS", 400))
SOURCES = "list", "generator", "async generator", "indexed", "queue", "queue", "merge"
ENDINGS = "complete", "complete", "complete", "break", "raise", "cancel", "drain"
MOST_WEIGHT = 6


def key_of(value):
    return value[0] % 3


def weight_of(value):
    return MOST_WEIGHT + 1 if sum(value) % 11 == 10 else sum(value) % 4


def is_even(error):
    return isinstance(error, Fault) and error.args[1][0] % 2 == 0


def servers_word(error):
    return 2 if is_even(error) else None


@dataclasses.dataclass
class Step:
    kind: str
    plan: Plan
    options: dict
    where: str = "async"
    size: int = 0

    @property
    def keeps_order(self):
        is_by_key = "key" in self.options
        return self.kind != "shuffle" and self.options.get("ordered", True) and not is_by_key

    @property
    def most_workers(self):
        return self.options.get("max_workers") or self.options["workers"]

    def retries(self, value):
        """How often a failed try of this value may be repeated."""
        retry_on = self.options["retry_on"]
        error = (TimeoutError if self.plan.fault(value) == "hang" else Fault)(0, value)
        is_class = isinstance(retry_on, type | None)
        accepts = isinstance(error, retry_on or Exception) if is_class else retry_on(error)
        return self.options["retries"] if accepts else 0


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
        "retry_on": rng.choice([None, None, Fault, KeyError, is_even]),
        "retry_after_ms": rng.choice([None, 1, servers_word]),
        "serial_by": rng.choice([None, None, key_of]),
    }
    if options["retry_on"] and rng.random() < 0.5:
        options["max_workers"] = options["workers"] + rng.choice([0, 2])
    has_timeouts = where == "async" and options["timeout_ms"] and options["on_error"] is not Fault
    faults = ["always", *["flaky"] * (where != "process"), *["hang"] * bool(has_timeouts)]
    rate = rng.choice([0, 0.02] if options["on_error"] == "raise" else [0, 0.2])
    plan = Plan(number, rng.random(), rate, faults, journal)
    if kind in ("shuffle", "batch"):
        options = random_batch_options(rng) if kind == "batch" else {}
        return Step(kind, plan, options, size=rng.choice([1, 3, 8]))
    if kind != "branch" and where != "executor" and rng.random() < 0.4:
        options["setup"] = plan.setup(is_async=where == "async")
    return Step(kind, plan, options, where)


def random_batch_options(rng):
    options = {"linger_ms": rng.choice([None, None, 0, 2])}
    if rng.random() < 0.4:
        options["key"] = key_of
    if rng.random() < 0.4:
        on_error = rng.choice(["skip", aioflow.ResourceExhaustedError, "handler"])
        options |= {"weight": weight_of, "max_batch_weight": MOST_WEIGHT, "on_error": on_error}
    return options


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
    if "weight" in step.options and weight_of(value) > MOST_WEIGHT:
        expected.failures[-1].append(value)
        return []
    if step.kind in ("shuffle", "batch"):
        return [value]
    plan, tries = step.plan, step.retries(value) + 1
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
        self.batches = collections.defaultdict(list)
        self.until_empty = self.kind == "queue" and rng.random() < 0.5
        can_have_a_sink = self.ending == "complete" and not self.source_fails
        self.has_a_topic = can_have_a_sink and not is_plain and rng.random() < 0.3
        self.checkpoint, self.done_before = None, []
        if self.kind not in ("queue", "merge") and rng.random() < 0.5:
            self.checkpoint, share = journal.path + ".db", rng.choice([0, 0.3, 0.9])
            self.done_before = [element for element in self.elements if rng.random() < share]
            list(Pipeline(self.done_before, checkpoint=self.checkpoint))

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
            for queue in () if self.until_empty else self.queues:
                queue.close_nowait()
            return self.queues[0] if count == 1 else aioflow.merge(*self.queues)
        makers = {"generator": values, "async generator": async_values}
        return makers.get(self.kind, lambda: Indexed(self.elements))()

    def pipeline(self, executor):
        source = self.elements if self.kind == "list" else self.source()
        first = (lambda pair: (pair[1],)) if self.kind == "merge" else lambda element: (element,)
        pipeline = Pipeline(source, checkpoint=self.checkpoint).map(first, executor="inline")
        for step in self.steps:
            pipeline = self.add(pipeline, step, executor)
        return pipeline

    def add(self, pipeline, step, executor):
        if step.kind == "shuffle":
            return pipeline.shuffle(step.size, self.rng.choice([None, np.random.default_rng(0)]))
        options = dict(step.options)
        if options.get("on_error") == "handler":
            options["on_error"] = lambda value, _: self.handled.append((step.plan.number, value))
        if step.kind == "batch":
            return self.add_batch(pipeline.batch(step.size, **options), step)
        where = {"async": None, "thread": None, "executor": executor}.get(step.where, step.where)
        options |= {"executor": where, "name": f"step {step.plan.number}"}
        fn = step.plan.function(step.kind, is_async=step.where == "async")
        if step.where == "process" and step.kind == "map":  # large enough for shared memory
            if callable(handler := options["on_error"]) and handler is not Fault:
                options["on_error"] = lambda array, error: handler(from_array(array), error)
            if options["serial_by"]:
                options["serial_by"] = lambda array: key_of(from_array(array))
            arrays = pipeline.map(as_array, executor="inline")
            arrays = arrays.map(lambda *a: as_array(fn(*a[:-1], from_array(a[-1]))), **options)
            return arrays.map(from_array, executor="inline")
        if step.kind == "branch":
            both = pipeline.branch({"own": fn, "other": len}, **options)
            return both.map(lambda results: results["own"], executor="inline")
        return getattr(pipeline, step.kind)(fn, **options)

    def add_batch(self, batches, step):
        def noted(rows):
            self.batches[step.plan.number].append(rows)
            return rows

        if self.rng.random() < 0.5:
            return batches.flat_map(noted, executor="inline")
        return batches.map(noted, executor="inline").unbatch()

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
        with self.noting_the_error(), pipeline.open(until_empty=self.until_empty) as run:
            self.report = run.report
            for value in run:
                if not self.take(value, run):
                    break

    async def run(self, pipeline):
        async def consume():
            with self.noting_the_error():
                async with pipeline.open(until_empty=self.until_empty) as run:
                    self.report = run.report
                    async for value in run:
                        await asyncio.sleep(self.rng.choice([0, 0, 0.002]))
                        if not self.take(value, run):
                            break

        async def publish():
            topic = Topic()
            subscription = topic.subscribe(capacity=2)
            reader = asyncio.create_task(read(subscription))
            with self.noting_the_error():
                report = await pipeline.run(topic, until_empty=self.until_empty)
                self.report = lambda: report
            await topic.close()
            await reader

        async def read(subscription):
            async for value in subscription:
                self.got.append(value)

        task = asyncio.create_task(publish() if self.has_a_topic else consume())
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


def most_at_once(events):
    return max(
        itertools.accumulate(1 if event == "start" else -1 for event, _ in events), default=0
    )


def check_calls(case, step, calls, is_in_order, is_whole):
    options, events = step.options, case.journal.read(step.plan.number)
    made = [value for event, value in events if event == "start"]
    assert is_within(made, calls)
    assert most_at_once(events) <= step.most_workers
    if is_whole:
        assert len(made) == len(calls) == len(events) / 2
    if options["serial_by"]:
        for key in range(3):
            assert most_at_once([event for event in events if key_of(event[1]) == key]) <= 1
            got, wanted = ([v for v in values if key_of(v) == key] for values in (made, calls))
            assert not is_in_order or got == wanted[: len(got)]
    elif is_in_order and step.most_workers == 1:
        assert made == calls[: len(made)]
    lives = collections.Counter(case.journal.read(f"setup {step.plan.number}"))
    assert lives["entered"] == lives["left"] <= step.most_workers
    assert lives or not made or "setup" not in options


def check_batches(case, step):
    """Unless something flushes them, each key's batches are as full as they can be."""
    options, batches = step.options, case.batches[step.plan.number]
    weigh, key = options.get("weight", lambda _: 0), options.get("key", lambda _: None)
    last = {}
    for batch in batches:
        assert 1 <= len(batch) <= step.size
        assert sum(map(weigh, batch)) <= MOST_WEIGHT
        [its_key] = set(map(key, batch))
        if its_key in last and options["linger_ms"] is None and not case.queues:
            weight = sum(map(weigh, last[its_key]))
            is_heavy = weight == MOST_WEIGHT or weight + weigh(batch[0]) > MOST_WEIGHT
            assert len(last[its_key]) == step.size or is_heavy
        last[its_key] = batch


def check_effects(case, expected, is_whole):
    is_in_order = case.kind != "merge"
    rows = {row.name: row for row in case.report().steps} if case.report else {}
    for step, calls, failures in zip(case.steps, expected.calls, expected.failures, strict=True):
        number = step.plan.number
        if step.kind == "batch":
            check_batches(case, step)
        elif step.kind != "shuffle":
            check_calls(case, step, calls, is_in_order, is_whole)
        if is_whole and "workers" in step.options:
            row = rows[f"step {number}"]
            counts = len(set(calls)) - len(failures), len(failures), len(calls) - len(set(calls))
            assert (row.done, row.failed, row.retried) == counts
            assert 1 <= row.workers <= step.most_workers
        if is_whole:
            handled = sorted(value for each, value in case.handled if each == number)
            assert handled == sorted(failures if step.options.get("on_error") == "handler" else [])
        is_in_order = is_in_order and step.keeps_order


def check_records(case, expected, is_whole):
    left = set(Pipeline(case.elements, checkpoint=case.checkpoint))
    assert not left & set(case.done_before)
    assert {value[0] for value in set(expected.results) - set(case.got)} <= left
    failed = {value[0] for failures in expected.failures for value in failures}
    assert failed <= left
    if is_whole:
        assert case.report().resumed == len(case.done_before)
        assert left <= sharing_a_batch(case, failed)


def sharing_a_batch(case, elements):
    """Add those whose fate is tied to theirs, since a row stands for its whole batch."""
    batches = [{value[0] for value in rows} for each in case.batches.values() for rows in each]
    while more := [batch for batch in batches if batch & elements and batch - elements]:
        elements = elements.union(*more)
    return elements


def check_leftovers(case, expected, is_whole):
    assert case.generators in ([], ["opened", "closed"])
    left = []
    for queue in case.queues:
        statistics = queue.statistics_nowait()
        assert statistics.closed != case.until_empty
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
            if "retries" in step.options:
                step.options["retries"] %= 2
    with ThreadPoolExecutor(8) as executor:
        pipeline = case.pipeline(executor)
        case.run_plainly(pipeline) if run is None else run(case.run(pipeline))
    expected = model(sorted(set(case.elements) - set(case.done_before)), case.steps)
    is_whole = not case.was_cut_short and not expected.fatal
    check_results(case, expected, is_whole)
    check_effects(case, expected, is_whole)
    check_leftovers(case, expected, is_whole)
    if case.checkpoint:
        check_records(case, expected, is_whole)
    assert set(threading.enumerate()) <= threads


HERE = ["async", "async", "inline", "thread", "executor"]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.mostly_slow(quick_one_in=2)
def test_in_virtual_time(seed, journal):
    compare(seed, HERE, journal, run_in_virtual_time)


@pytest.mark.parametrize("seed", range(SEEDS // 10))
def test_in_a_plain_loop(seed, journal):
    compare(10**6 + seed, HERE, journal, None)


@pytest.mark.parametrize("seed", range(SEEDS // 16))
def test_with_processes(seed, journal):
    run = run_in_virtual_time if seed % 2 else asyncio.run
    compare(2 * 10**6 + seed, ["process", "process", "thread"], journal, run)

"""`max_workers`."""

import asyncio
import itertools
import random

import pytest
from helpers import now
from limited_server import MAX_WORKERS, Scenario, simulate
from plans import Fault

from aioflow import Pipeline


@pytest.mark.parametrize("limits", [(1,), (2,), (20,), (None,), (40, 10)], ids=str)
@pytest.mark.parametrize(("refusal_seconds", "spread"), [(0, 0), (0.1, 0.5)])
@pytest.mark.mostly_slow(quick_one_in=3)
def test_it_comes_close_to_the_best_fixed_setting_with_few_refusals(
    limits, refusal_seconds, spread
):
    scenario = Scenario(limits, 4000, refusal_seconds, spread)
    tuned = simulate(scenario, max_workers=MAX_WORKERS)
    fixed = [simulate(scenario, workers=limit or MAX_WORKERS) for limit in limits]
    assert tuned.per_second >= 0.85 * max(each.per_second for each in fixed)
    assert tuned.refused < 0.03


@pytest.mark.parametrize("limit", [4, 20])
def test_it_seldom_probes_a_limit_at_which_the_server_holds_the_whole_step(limit):
    scenario = Scenario((limit,), 400 * limit, 0.005, 0.5)
    tuned = simulate(scenario, max_workers=MAX_WORKERS, retry_after_ms=lambda _: 1000)
    assert tuned.per_second >= 0.8 * simulate(scenario, workers=limit).per_second


class Watched:
    def __init__(self, fails=lambda item: None):
        self.fails, self.running, self.at_once, self.tries = fails, 0, [], []

    async def call(self, item):
        self.running += 1
        self.at_once.append(self.running)
        self.tries.append(item)
        await asyncio.sleep(1)
        self.running -= 1
        if error := self.fails(item):
            raise error


@pytest.mark.virtual_time
async def test_it_starts_with_workers_and_stops_at_max_workers():
    server = Watched()
    pipeline = Pipeline(range(300)).map(server.call, workers=3, max_workers=20, retry_on=Fault)
    async with pipeline.open() as run:
        await asyncio.sleep(0.5)
        assert (run.report().steps[0].workers, server.running) == (3, 3)
        assert run.report().source.done == 4 * 20 + 16
        async for _ in run:
            pass
    [step] = run.report().steps
    assert max(server.at_once) == step.workers == 20
    assert 0.9 < step.busy < 1


@pytest.mark.virtual_time
async def test_it_does_not_grow_while_no_item_waits():
    async def trickle():
        for number in range(20):
            yield await asyncio.sleep(2, number)

    report = await Pipeline(trickle()).map(Watched().call, max_workers=9, retry_on=Fault).run()
    assert report.steps[0].workers == 1


@pytest.mark.virtual_time
@pytest.mark.parametrize(("error", "workers"), [(Fault, 18), (KeyError, 20)])
async def test_a_round_of_overloads_is_one_cut_and_other_errors_are_none(error, workers):
    options = {"workers": 20, "max_workers": 20, "retry_on": Fault, "on_error": "skip"}
    report = await Pipeline(range(20)).map(Watched(lambda _: error).call, **options).run()
    assert (report.steps[0].failed, report.steps[0].workers) == (20, workers)


@pytest.mark.virtual_time
async def test_a_few_errors_at_random_do_not_leave_one_worker():
    rng = random.Random(0)
    server = Watched(lambda _: Fault if rng.random() < 0.03 else None)
    await Pipeline(range(2000)).map(server.call, max_workers=32, retry_on=Fault, retries=9).run()
    assert 2000 / now() > 6


@pytest.mark.virtual_time
@pytest.mark.parametrize("first_to_fail", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("every", [20, 50])
async def test_an_early_error_does_not_leave_one_worker(first_to_fail, every):
    ends = itertools.count(1)
    server = Watched(lambda _: Fault if next(ends) % every == first_to_fail else None)
    await Pipeline(range(1000)).map(server.call, max_workers=64, retry_on=Fault, retries=9).run()
    assert 1000 / now() > 3


@pytest.mark.virtual_time
async def test_long_waits_at_the_start_do_not_keep_it_from_growing():
    server = Watched(lambda _: Fault if now() < 2000 else None)
    options = {"max_workers": 8, "retry_on": Fault, "retries": 9, "retry_after_ms": lambda _: 10**6}
    report = await Pipeline(range(400)).map(server.call, **options).run()
    assert report.steps[0].workers == 8


@pytest.mark.virtual_time
async def test_an_outage_uses_up_the_retries_of_few_items():
    server = Watched(lambda _: Fault if now() < 30 else None)
    options = {"workers": 4, "max_workers": 32, "retry_on": Fault, "retries": 50}
    async with Pipeline(range(200)).map(server.call, **options).open() as run:
        await asyncio.sleep(29)
        assert (set(server.tries), run.report().steps[0].workers) == ({0, 1, 2, 3}, 1)
        assert len([item async for item in run]) == 200


@pytest.mark.virtual_time
@pytest.mark.parametrize("seconds", [0, 60])
async def test_few_workers_set_up_beyond_the_servers_limit(seconds):
    server, made = Watched(lambda _: Fault if server.running > 1 else None), []

    async def call(_, item):
        await server.call(item)

    async def setup():
        made.append(await asyncio.sleep(seconds))

    options = {"max_workers": 32, "retry_on": Fault, "retries": 50}
    await Pipeline(range(600)).map(call, setup=setup, **options).run()
    assert 2 < len(made) <= 8


async def test_a_fixed_step_reports_its_workers():
    report = await Pipeline([1]).map(str, workers=3).batch(2).run()
    assert [row.workers for row in (report.source, *report.steps)] == [1, 3, 1]

"""A server with a hidden limit, in virtual time, for the tests and the benchmark of tuning."""

import asyncio
import random
from typing import NamedTuple
from unittest import mock

import aioflow
from aioflow.testing import run

LATENCY, MAX_WORKERS = 0.1, 64


class Refused(Exception):
    pass


class Scenario(NamedTuple):
    limits: tuple
    """On the calls at once. Each holds for an equal share of the items."""
    items: int
    refusal_seconds: float
    spread: float
    """How far a call's time may be from `LATENCY`, as a share of it."""


class LimitedServer:
    def __init__(self, scenario):
        self.scenario, self.random = scenario, random.Random(0)
        self.running = self.served = self.refused = 0

    async def call(self, item):
        limits, items, refusal_seconds, spread = self.scenario
        limit = limits[self.served * len(limits) // items]
        if limit is not None and self.running >= limit:
            self.refused += 1
            await asyncio.sleep(refusal_seconds)
            raise Refused
        self.running += 1
        await asyncio.sleep(LATENCY * (1 + self.random.uniform(-spread, spread)))
        self.running -= 1
        self.served += 1


class Outcome(NamedTuple):
    per_second: float
    refused: float
    """The share of all tries."""


def simulate(scenario, **options):
    server, items = LimitedServer(scenario), scenario.items
    options |= {"retries": 10_000, "retry_on": Refused, "window": 4 * MAX_WORKERS}
    with mock.patch("aioflow._flow.pipeline.retrying._jitter", random.Random(0)):
        report = run(aioflow.Pipeline(range(items)).map(server.call, **options).run())
    assert server.served == report.steps[0].done == items
    return Outcome(items / report.seconds, server.refused / (items + server.refused))

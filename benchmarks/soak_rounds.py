"""Rounds of `all_reduce` on Redis, by each way that values travel, with calls cancelled all along.

The values change in size, so that kept memory cannot always be reused. It fails unless every member
gets every sum, and memory, file descriptors and the store stay flat.
"""

import asyncio
import contextlib
import gc
import os
import random
import sys
from unittest import mock

import numpy as np
from servers import Server

import aioflow
from aioflow._stored import shared_memory
from aioflow._stored.objects import collectives

from .harness import header, row

MEMBERS, SAMPLES, ROUNDS_PER_SAMPLE = 3, 10, 300
SIZES = 300_000, 400_000, 500_000
SEGMENTS_KEPT = 36
"""The most that a member keeps open between rounds, its own and those that it has mapped."""


class Soak:
    def __init__(self):
        self.rng = random.Random(0)
        self.cancelled = self.wrong = self.sliced = self.through_the_store = 0

    def counting_slices(self):
        reduce_by_slices = collectives.Seat._reduce_by_slices

        def counted(seat, values, *args):
            self.sliced += 1
            self.through_the_store += not values.is_in_memory()  # those are all sliced
            return reduce_by_slices(seat, values, *args)

        return mock.patch.object(collectives.Seat, "_reduce_by_slices", counted)

    async def take_part(self, me, step, size):
        ramp = np.arange(step, step + size, dtype="float32")  # so that a misplaced slice shows
        value = ramp + me.rank
        try:
            async with asyncio.timeout(self.rng.uniform(0, 0.02)):
                total = await me.all_reduce(value, step)
        except TimeoutError:
            self.cancelled += 1
            total = await me.all_reduce(value, step, timeout_ms=60_000)
        self.wrong += not (total == MEMBERS * ramp + sum(range(MEMBERS))).all()

    async def one_round(self, members, step):
        size = self.rng.choice(SIZES)
        await asyncio.gather(*(self.take_part(me, step, size) for me in members))


async def soak(title, server, by_memory, in_slices):
    run, samples = Soak(), []
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(run.counting_slices())
        if not by_memory:
            stack.enter_context(mock.patch.object(shared_memory, "host", lambda: None))
        elif in_slices:
            stack.enter_context(mock.patch.object(collectives, "LEAST_BYTES_SPARED_IN_MEMORY", 0))
        members = []
        for rank in range(MEMBERS):
            backend = await stack.enter_async_context(aioflow.connect(server.url))
            group = await backend.broadcast_group(MEMBERS, title)
            members.append(await stack.enter_async_context(group.member(rank)))
        for step in range(SAMPLES * ROUNDS_PER_SAMPLE):
            await run.one_round(members, step)
            if not (step + 1) % ROUNDS_PER_SAMPLE:
                await asyncio.sleep(1)
                gc.collect()
                descriptors = len(os.listdir("/proc/self/fd"))
                samples.append((sys.getallocatedblocks(), descriptors, server.bytes_used()))
    blocks, descriptors, stored = zip(*samples[1:], strict=True)
    rounds = SAMPLES * ROUNDS_PER_SAMPLE
    sliced, through_the_store = run.sliced // MEMBERS, run.through_the_store // MEMBERS
    counts = rounds, through_the_store, run.cancelled, run.wrong
    ranges = (f"{min(each):,} to {max(each):,}" for each in (blocks, descriptors, stored))
    row(title, *(f"{each:,}" for each in counts), *ranges)
    assert run.cancelled and not run.wrong
    way = through_the_store < rounds / 2, sliced > rounds / 2
    assert way == (by_memory, in_slices), "most values went another way"
    assert blocks[-1] < 1.01 * blocks[0], "memory grew"
    kept = MEMBERS * SEGMENTS_KEPT if by_memory else 0
    assert max(descriptors) - min(descriptors) <= kept, "descriptors leaked"
    assert stored[-1] < 1.5 * stored[0], "the store grew"


def main(args):
    header(
        *("Values travel", "Rounds", "Through the store", "Cancelled calls", "Wrong sums"),
        *("Allocated blocks", "File descriptors", "Stored bytes"),
    )
    for title, by_memory, in_slices in [
        ("By memory", True, False),
        ("By memory, in slices", True, True),
        ("By Redis, in slices", False, True),
    ]:
        with Server() as server:
            asyncio.run(soak(title, server, by_memory, in_slices))

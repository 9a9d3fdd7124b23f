"""Fit a line in a job that survives kill -9 of any of its processes.

cluster_job.py                      runs every role as a task of this process
cluster_job.py sqlite:///job.db     runs every role as a process of its own, with no server
cluster_job.py redis://HOST         does the same over Redis

Producers name the work, workers compute two sums for each shard of data, and a collector joins
them. Every stage only borrows its input, and drops what it is given twice. This process restarts
the others when they are killed. If it is killed itself, they still finish, and running it again
with the same --job prints the result.
"""

import argparse
import asyncio
import contextlib
import sys
import uuid

import numpy as np

import aioflow

PRODUCERS, WORKERS, SHARDS, SHARD_SIZE = 2, 3, 120, 32
TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5])
SUMS = {"xx": lambda x, y: x.T @ x, "xy": lambda x, y: x.T @ y}
AN_HOUR_MS = 3_600_000


def connect(args):
    return aioflow.connect(args.url, container=args.job, lease_ms=2000, max_stall_ms=60_000)


async def open_objects(backend):
    return (
        await backend.fifo_queue("tasks", capacity=16),
        await backend.barrier("sums", dict.fromkeys(SUMS, "float64"), remember_ms=AN_HOUR_MS),
        await backend.staging_map(
            "results", dict.fromkeys(SUMS, "float64"), remember_ms=AN_HOUR_MS
        ),
    )


def load(shard):
    x = np.random.default_rng(shard).normal(size=(SHARD_SIZE, 3))
    return x, x @ TRUE_WEIGHTS


async def producer(rank, tasks, sums, results):
    with contextlib.suppress(aioflow.ClosedError):  # it had finished before it was killed
        async with tasks.writer(of=PRODUCERS, name=str(rank)):
            for shard in range(rank, SHARDS, PRODUCERS):
                await tasks.enqueue_many([(shard, name) for name in SUMS])


async def worker(rank, tasks, sums, results):
    async with sums.writer(of=WORKERS, name=str(rank)):
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                async with tasks.lease() as (shard, name):
                    await sums.insert(name, shard, SUMS[name](*load(shard)))


async def collector(rank, tasks, sums, results):
    async with results.writer():
        with contextlib.suppress(aioflow.OutOfRangeError):
            while True:
                async with sums.lease() as (_, shard, values):
                    await results.stage(shard, values)


ROLES = {
    "producer": (producer, PRODUCERS),
    "worker": (worker, WORKERS),
    "collector": (collector, 1),
}


async def play(args, role, rank):
    async with connect(args) as backend:
        await ROLES[role][0](int(rank), *await open_objects(backend))


async def supervise(args, role, rank):
    command = sys.executable, __file__, args.url, "--job", args.job, "--play", role, str(rank)
    while True:
        process = await asyncio.create_subprocess_exec(*command)
        try:
            print(f"{role} {rank} is process {process.pid}", file=sys.stderr, flush=True)
            if await process.wait() == 0:
                return
            if process.returncode > 0:
                raise RuntimeError(f"{role} {rank} failed")
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()


async def main(args):
    async with connect(args) as backend:
        *_, results = await open_objects(backend)
        async with asyncio.TaskGroup() as tasks:
            for role, (_, count) in ROLES.items():
                for rank in range(count):
                    tasks.create_task((supervise if args.url else play)(args, role, rank))
        rows = [await results.peek(shard) for shard in range(SHARDS)]
        weights = np.linalg.solve(*(sum(row[name] for row in rows) for name in SUMS))
        print("weights:", *(f"{weight:.2f}" for weight in weights))
        print(f"samples in: {SHARDS * SHARD_SIZE}, out: {await results.size() * SHARD_SIZE}")
        await backend.reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fit a line, in one process or in several.")
    parser.add_argument("url", nargs="?", help="sqlite:///job.db, or redis://localhost:6379")
    parser.add_argument("--job", default=f"job-{uuid.uuid4().hex}", help="a name to resume it by")
    parser.add_argument("--play", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        asyncio.run(play(args, *args.play) if args.play else main(args))
    except aioflow.FlowError as error:
        sys.exit(str(error))

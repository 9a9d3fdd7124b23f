"""Fit a line with producers, workers and a trainer that broadcasts its weights each step.

cluster_job.py          runs every role as a task of this process
cluster_job.py URL      runs every role as a process of its own, over Redis
"""

import argparse
import asyncio
import sys
import uuid

import numpy as np

import aioflow

PRODUCERS, WORKERS, STEPS, BATCH = 2, 3, 40, 32
TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5])


async def open_samples(backend):
    return await backend.fifo_queue("samples", 256, ("float64", "float64"), ((3,), ()))


async def open_exchange(backend):
    gradients = await backend.barrier("gradients", ["float64"] * WORKERS, [(3,)] * WORKERS)
    return await backend.broadcast_group(1 + WORKERS, "weights"), gradients


async def producer(backend, rank):
    samples, rng = await open_samples(backend), np.random.default_rng(rank)
    for _ in range(STEPS * WORKERS // PRODUCERS):
        x = rng.normal(size=(BATCH, 3))
        await samples.enqueue_many((x, x @ TRUE_WEIGHTS))


async def worker(backend, rank):
    samples, (group, gradients) = await open_samples(backend), await open_exchange(backend)
    for step in range(STEPS):
        weights = await group.recv(step)
        async with samples.lease(BATCH) as (x, y):  # back in the queue if this worker dies
            await gradients.insert(rank, step, x.T @ (x @ weights - y) / len(y))


async def trainer(backend, rank):
    group, gradients = await open_exchange(backend)
    weights = np.zeros(3)
    for step in range(STEPS):
        await group.send(weights, step)
        weights -= 0.3 * np.mean((await gradients.take()).values, axis=0)
    print("weights:", *(f"{weight:.2f}" for weight in weights))


ROLES = {"producer": (producer, PRODUCERS), "worker": (worker, WORKERS), "trainer": (trainer, 1)}


async def play(url, container, role, rank):
    async with aioflow.connect(url, container=container, max_stall_ms=60_000) as backend:
        await ROLES[role][0](backend, int(rank))


async def in_a_process(url, container, role, rank):
    command = sys.executable, __file__, url, "--play", container, role, str(rank)
    process = await asyncio.create_subprocess_exec(*command)
    try:
        if await process.wait():
            raise RuntimeError(f"{role} {rank} failed")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def main(url):
    container, run = f"job-{uuid.uuid4().hex}", in_a_process if url else play
    async with aioflow.connect(url, container=container) as backend:
        try:
            async with asyncio.TaskGroup() as tasks:
                for role, (_, count) in ROLES.items():
                    for rank in range(count):
                        tasks.create_task(run(url, container, role, rank))
            stats = await (await open_samples(backend)).statistics()
            print(f"samples in: {stats.total_in}, out: {stats.total_out}")
        finally:
            await backend.reset()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fit a line, in one process or in several.")
    parser.add_argument("url", nargs="?", help="for example redis://localhost:6379")
    parser.add_argument("--play", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        asyncio.run(play(args.url, *args.play) if args.play else main(args.url))
    except aioflow.FlowError as error:
        sys.exit(str(error))

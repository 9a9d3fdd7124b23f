"""Train one model in three processes, each on its shard of the data, by averaging gradients.

python examples/data_parallel.py URL          # starts all three, and compares with one process
python examples/data_parallel.py URL RANK     # one of them

The URL is sqlite:///training.db for processes on one machine, or that of a Redis server.
"""

import argparse
import subprocess
import sys
from functools import partial

import numpy as np

import aioflow

SIZE = 3


def data():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(600, 8))
    return inputs, inputs @ np.arange(8) + random.normal(size=600) > 0


def train(inputs, labels, steps, average=lambda gradient, step: gradient):
    """Logistic regression, by gradient descent."""
    weights = np.zeros(inputs.shape[1])
    for step in range(steps):
        errors = 1 / (1 + np.exp(-inputs @ weights)) - labels
        weights -= 0.5 * average(inputs.T @ errors / len(inputs), step)
    return weights


def work(url, rank, steps):
    inputs, labels = data()
    with (
        aioflow.connect(url, container="training", lease_ms=2000) as backend,
        backend.broadcast_group(SIZE, "gradients").member(rank) as me,
    ):
        average = partial(me.all_reduce, op="mean")
        weights = train(inputs[rank::SIZE], labels[rank::SIZE], steps, average)
    difference = np.abs(weights - train(inputs, labels, steps)).max()
    return f"rank {rank} differs from one process by {difference:.1e}"


def main():
    parser = argparse.ArgumentParser(description="Data-parallel training in three processes.")
    parser.add_argument("url", help="sqlite:///training.db, or redis://localhost:6379")
    parser.add_argument("rank", type=int, nargs="?")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if args.rank is None:
        command = [sys.executable, __file__, args.url]
        workers = [
            subprocess.Popen([*command, str(rank), f"--steps={args.steps}"]) for rank in range(SIZE)
        ]
        statuses = [worker.wait() for worker in workers]
        sys.exit(any(statuses))
    try:
        sys.stdout.write(work(args.url, args.rank, args.steps) + "\n")
    except aioflow.MemberLostError as error:
        sys.exit(f"rank {args.rank} stops: {error}")


if __name__ == "__main__":
    main()

"""What a checkpoint costs and saves, and how close `max_workers` comes to a server's limit."""

import asyncio
import hashlib
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from checkpointed_job import ELEMENTS, PARTS, kill_until_it_ends
from limited_server import MAX_WORKERS, Scenario, simulate

import aioflow

from .harness import compare, header, row

MILLION = 1_000_000


def paths(count):
    """They come in no order, as from a file system."""
    for number in range(count):
        yield f"/data/{hashlib.sha1(str(number).encode()).hexdigest()}.txt"


def wait(_):
    time.sleep(0.001)


def compute(_):
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass


def job(fn, workers, count, checkpoint):
    """`checkpoint` is None, "new", or "used": that has other keys, so each must be looked up."""
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint and Path(folder, "done.db")
        if checkpoint == "used":
            list(aioflow.Pipeline(range(1000), checkpoint=path))
        pipeline = aioflow.Pipeline(paths(count), checkpoint=path).map(fn, workers=workers)
        began = time.perf_counter()
        asyncio.run(pipeline.run())
        return count / (time.perf_counter() - began)


def costs():
    for title, *settings in [
        ("A million steps that wait 1 ms, in 16 threads", wait, 16, MILLION),
        ("10,000 steps that compute for 1 ms, in one thread", compute, 1, 10_000),
    ]:
        for checkpoint in ("new", "used"):
            peer = "no checkpoint", partial(job, *settings, None), 0.9
            yield f"{title}, {checkpoint} checkpoint", partial(job, *settings, checkpoint), [peer]


def run_with_no_step(source, count, path):
    """In a fresh process. Return the rate, and the peak of its memory in MB."""
    pipeline = aioflow.Pipeline(source(count), checkpoint=path)
    began = time.perf_counter()
    report = asyncio.run(pipeline.run())
    seconds = time.perf_counter() - began
    assert count in (report.resumed, report.consumer.done)
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return count / seconds, int(peak[1]) / 1000


def in_a_fresh_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(run_with_no_step, *arguments).result()


def record_and_resume(source, count):
    """The second run's time includes checking the file, and sorting its keys."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "done.db")
        runs = [in_a_fresh_process(source, count, path) for _ in range(2)]
        return *runs[0], *runs[1], path.stat().st_size / 1e6


def show_passing_over(rounds):
    rates = "Recorded, per s", "Passed over, per s"
    header("Source", "Elements", *rates, "Peak memory of each, MB", "File, MB")
    for name, source in (("A `range`", range), ("A generator of 50-byte paths", paths)):
        for count in (MILLION // 10, MILLION):
            columns = zip(*[record_and_resume(source, count) for _ in range(rounds)], strict=True)
            recorded, first_peak, passed, peak, size = map(statistics.median, columns)
            missed = " MISSED" * (passed < 100_000)
            rates = f"{recorded:,.0f}", f"{passed:,.0f}{missed}"
            row(name, f"{count:,}", *rates, f"{first_peak:.0f}, {peak:.0f}", f"{size:.0f}")


def show_kills(jobs=15):
    outcomes = []
    for seed in range(jobs):
        with tempfile.TemporaryDirectory() as folder:
            files = Path(folder, "done.db"), Path(folder, "log")
            outcomes.append(kill_until_it_ends(*files, random.Random(seed)))
    header("Jobs", "Kills", "Parts never done", "Oldest finished element that was repeated, ms")
    lost = sum(ELEMENTS * PARTS - each.parts_done for each in outcomes)
    oldest = max(each.longest_unrecorded for each in outcomes)
    row(jobs, sum(each.kills for each in outcomes), lost, f"{oldest * 1000:.0f}")


def show_tuning():
    header("The server's limit", "Share of the best fixed rate", "Tries refused")
    for name, limits in [("4", (4,)), ("20", (20,)), ("None", (None,)), ("40, then 10", (40, 10))]:
        shares, refused = [], []
        for refusal_seconds, spread in [(0.005, 0), (0.005, 0.5), (0.1, 0), (0.1, 0.5)]:
            scenario = Scenario(limits, 5000, refusal_seconds, spread)
            tuned = simulate(scenario, max_workers=MAX_WORKERS)
            settings = 4, 5, 8, 10, 12, 16, 20, 22, 28, 34, 40, 48, MAX_WORKERS
            best = max(simulate(scenario, workers=each).per_second for each in settings)
            shares.append(tuned.per_second / best)
            refused.append(tuned.refused)
        missed = " MISSED" * (min(shares) < 0.85 or max(refused) >= 0.03)
        ranges = (
            f"{min(shares):.2f} to {max(shares):.2f}",
            f"{min(refused):.1%} to {max(refused):.1%}",
        )
        row(name, ranges[0], ranges[1] + missed)


def main(args):
    rounds = min(args.rounds, 3)
    tables = {
        "passing over": partial(show_passing_over, rounds),
        "kills": show_kills,
        "tuning": show_tuning,
    }
    for title, show in tables.items():
        if args.only in title:
            show()
            print()
    compare(costs(), args.only, rounds)

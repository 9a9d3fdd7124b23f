import argparse
import importlib
import os
import platform
from importlib.metadata import version

from .harness import ROUNDS

SUITES = (
    "throughput",
    "regression",
    "threads",
    "pipelines",
    "latency",
    "growth",
    "cancellation",
    "across_processes",
    "collectives",
    "stored_pipelines",
    "sqlite",
    "sqlite_growth",
    "topics",
    "tracing",
)
EXTRA = ("long_jobs", "soak", "soak_jobs", "soak_rounds", "service", "job_queues", "queue_growth")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES + EXTRA))
parser.add_argument("--only", default="", help="run the rows whose title contains this")
parser.add_argument("--rounds", type=int, default=ROUNDS, help="for each row that has a peer")
parser.add_argument("--chart", help="where `throughput` draws its chart, as SVG")

if __name__ == "__main__":
    args = parser.parse_args()
    if unknown := set(args.suites) - {*SUITES, *EXTRA}:
        parser.error(f"no such suite: {', '.join(unknown)}")
    print(f"Python {platform.python_version()}, numpy {version('numpy')}, {os.cpu_count()} cores")
    for suite in args.suites or SUITES:
        print(f"\n## {suite}\n", flush=True)
        importlib.import_module(f"benchmarks.{suite}").main(args)

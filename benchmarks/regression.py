"""The rows of the other suites, against the last release doing the same work."""

import contextlib
import shutil
from unittest import mock

from released import released
from servers import Server

from . import across_processes, queues, threads, throughput
from .harness import compare

RELEASE = "0.2"
FLOOR = 0.95


def with_the_release(contender):
    def run():
        with contextlib.ExitStack() as stack:
            for suite in (across_processes, queues, threads, throughput):
                stack.enter_context(mock.patch.object(suite, "aioflow", released(RELEASE)))
            return contender()

    return run


def against_the_release(table):
    for title, ours, _ in table:
        yield title, ours, [(f"aioflow {RELEASE}", with_the_release(ours), FLOOR)]


def table():
    yield from throughput.table()
    yield from throughput.composing()
    yield from threads.table()
    if shutil.which("redis-server"):
        with Server() as server:
            for title, *rest in across_processes.queue_rows(server.url):
                yield f"Redis: {title}", *rest


def main(args):
    compare(against_the_release(table()), args.only, args.rounds)

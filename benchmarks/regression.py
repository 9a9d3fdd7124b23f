"""The rows that the released code has too, against it doing the same work."""

import shutil
from unittest import mock

from released import released
from servers import Server

from . import across_processes, queues, throughput
from .harness import compare

FLOOR = 0.9
HIGHER_FLOORS = {"Rows in by 256, out by 100": 1.33}


def with_the_release(contender):
    def run():
        with (
            mock.patch.object(throughput, "aioflow", released("0.1")),
            mock.patch.object(queues, "aioflow", released("0.1")),
            mock.patch.object(across_processes, "aioflow", released("0.1")),
        ):
            return contender()

    return run


def against_the_release(table):
    for title, ours, _ in table:
        floor = HIGHER_FLOORS.get(title, FLOOR)
        yield title, ours, [("aioflow 0.1", with_the_release(ours), floor)]


def table():
    yield from throughput.table()
    if shutil.which("redis-server"):
        with Server() as server:
            for title, *rest in across_processes.queue_rows(server.url):
                yield f"Redis: {title}", *rest


def main(args):
    compare(against_the_release(table()), args.only)

"""Each in-process row, against the released code doing the same work."""

from unittest import mock

from released import RELEASE, released

from . import queues, throughput
from .harness import compare

FLOOR = 0.9


def with_the_release(contender):
    def run():
        with (
            mock.patch.object(throughput, "aioflow", released()),
            mock.patch.object(queues, "aioflow", released()),
        ):
            return contender()

    return run


def main(args):
    rows = [
        (title, ours, [(f"aioflow at {RELEASE}", with_the_release(ours), FLOOR)])
        for title, ours, _ in throughput.table()
    ]
    compare(rows, args.only)

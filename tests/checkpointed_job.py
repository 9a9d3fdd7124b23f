"""A job with a checkpoint, which notes what it reads and consumes; and killing it until it ends."""

import contextlib
import os
import subprocess
import sys
import time
from typing import NamedTuple

import aioflow

ELEMENTS, PARTS = 1500, 3
SHUFFLED, BATCH = 20, 8


def main(checkpoint, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def parts(element):
        os.write(descriptor, f"read {element} 0\n".encode())
        return [(element, part) for part in range(PARTS)]

    pipeline = aioflow.Pipeline(range(ELEMENTS), checkpoint=checkpoint)
    for batch in pipeline.flat_map(parts, workers=2).shuffle(SHUFFLED).batch(BATCH):
        time.sleep(0.005)
        now = time.monotonic()
        lines = [f"part{part} {element} {now}\n" for element, part in batch]
        os.write(descriptor, "".join(lines).encode())


class Outcome(NamedTuple):
    kills: int
    parts_done: int
    """Each counts once."""
    longest_unrecorded: float
    """Of the elements that were finished and then read again: how long before the kill, at most."""


def _run_for_a_while(checkpoint, log, seconds):
    log.write_text("")
    with subprocess.Popen([sys.executable, __file__, checkpoint, log]) as job:
        while not log.stat().st_size and job.poll() is None:
            time.sleep(0.001)
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(seconds)
        job.kill()
    assert job.returncode in (0, -9)
    whole_lines = log.read_text().split("\n")[:-1]
    return job.returncode == 0, [line.split() for line in whole_lines]


def kill_until_it_ends(checkpoint, log, rng):
    """The job's last note stands for the kill, so that a stall of the whole job does not count."""
    kills, parts_done, finished_before_kill, longest = 0, set(), {}, 0
    while True:
        has_ended, lines = _run_for_a_while(checkpoint, log, rng.uniform(0, 0.7))
        times = {}
        for what, element, when in lines:
            if what == "read":
                longest = max(longest, finished_before_kill.pop(element, 0))
            else:
                parts_done.add((element, what))
                times.setdefault(element, []).append(float(when))
        if has_ended:
            return Outcome(kills, len(parts_done), longest)
        kills += 1
        killed_at = max(map(max, times.values()), default=0)
        for element, each in times.items():
            if len(each) == PARTS:
                finished_before_kill[element] = killed_at - max(each)


if __name__ == "__main__":
    main(*sys.argv[1:])

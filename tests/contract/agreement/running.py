"""Taking steps on both sides, comparing what they show, and cutting a failing run short.

The server's clock cannot be moved, so a time is 0, NEVER or SPAN. A pause blocks the loop for a
SPAN, and all such times run out together. A run in which one might have run out earlier, because
the machine was busy, is made again with a longer SPAN.
"""

import contextlib
import time
from typing import NamedTuple

from agreement import differences
from agreement.differences import Mismatch
from agreement.side import Side
from agreement.steps import PAUSE, Step, has_span

SPANS_MS = [100 * 2**n for n in range(8)]
MARGIN_MS = 2
LONGEST_STEP_MS = 900
"""Less than the second after which a call that has timed out gives up on the server."""
MOST_ROUND_TRIPS = 30


class TooSlow(Exception):
    """The machine was so busy that time may have decided an outcome."""


class Disagreement(NamedTuple):
    steps: list[Step]
    mismatches: list[Mismatch]

    def __str__(self):
        lines = [f"    {step}" for step in self.steps]
        for _, subject, what, here, there in self.mismatches:
            lines += [what if subject is None else f"{what} of x{subject.number}"]
            lines += [f"    in process: {here}", f"    stored:     {there}"]
        return "\n".join(lines)

    def topics(self):
        return [(each.subject and each.subject.number, each.what) for each in self.mismatches]


def now_ms():
    return time.monotonic() * 1000


class Run:
    def __init__(self, local_clients, stored_clients, span_ms):
        self.here, self.there = Side(local_clients, span_ms), Side(stored_clients, span_ms)
        self._span_ms = span_ms
        self._span_began = None
        """Set from the first step that has a SPAN."""

    async def first_disagreement(self, steps):
        taken = []
        for step in steps:
            if not self.here.can_take(step) or differences.is_avoided(self.here, step):
                continue
            taken.append(step)
            with self._in_time(step):
                await self.here.take(step)
                await self.there.take(step)
                mismatches = await self._compare(step, Side.view)
                mismatches = mismatches or await self._compare(step, Side.listing)
            if any(differences.ends_run(self.here, each) for each in mismatches):
                break
            if mismatches:
                return Disagreement(taken, mismatches)
        return None

    @contextlib.contextmanager
    def _in_time(self, step):
        if self._span_began is None:
            if has_span(step):
                self._span_began = now_ms()
        elif step.method == PAUSE:
            time.sleep((self._span_ms + MARGIN_MS) / 1000)
            self._span_began = now_ms()
        step_began = now_ms()
        yield
        if now_ms() - step_began > LONGEST_STEP_MS:
            raise TooSlow
        if self._span_began and now_ms() - self._span_began > self._span_ms - MARGIN_MS:
            raise TooSlow

    async def _compare(self, step, look):
        """This process is at rest after some turns of the loop. A store may need round trips."""
        here = await look(self.here, step.number)
        for _ in range(MOST_ROUND_TRIPS):
            there = await look(self.there, step.number)
            mismatches = list(self._mismatches(step, here, there))
            if not mismatches:
                break
        return mismatches

    def _mismatches(self, step, here, there):
        for number, what in here | there:
            shown = here.get((number, what)), there.get((number, what))
            if shown[0] != shown[1]:
                mismatch = Mismatch(step, number and self.here.calls[number].step, what, *shown)
                if not differences.is_excused(self.here, mismatch):
                    yield mismatch


async def compare(local_clients, stored_clients, steps_for):
    """Take the steps that `steps_for(side)` gives, and return a `Disagreement` or None."""
    for span_ms in SPANS_MS:
        run = Run(local_clients, stored_clients, span_ms)
        try:
            with contextlib.suppress(TooSlow):
                return await run.first_disagreement(steps_for(run.here))
        finally:
            await run.here.finish()
            await run.there.finish()
    raise TooSlow


async def shortened(local_clients, stored_clients, found):
    """Leave out each step without which the two sides still differ in the same thing."""
    for step in reversed(found.steps[:-1]):
        fewer = [each for each in found.steps if each is not step]
        shorter = await compare(local_clients, stored_clients, lambda _, steps=fewer: steps)
        if shorter and found.topics()[0] in shorter.topics():
            found = shorter
    return found

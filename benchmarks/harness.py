"""Timing contenders side by side, and printing the result."""

import asyncio
import gc
import importlib.util
import statistics
import time
from dataclasses import dataclass

ROUNDS = 9


def installed(module):
    return importlib.util.find_spec(module) is not None


def on_loop(work, loop_factory=None):
    """Return a contender that runs `work()` on a new loop. `work` returns its count of items."""

    async def timed():
        began = time.perf_counter()
        items = await work()
        return items / (time.perf_counter() - began)

    def run():
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            return runner.run(timed())

    return run


def interleave(contenders, rounds=ROUNDS):
    """Run each once a round, in alternating order, after a round of warm-up. Return their rates."""
    rates = [[] for _ in contenders]
    pairs = list(zip(contenders, rates, strict=True))
    for _ in range(rounds + 1):
        for contender, results in pairs:
            gc.collect()
            results.append(contender())
        pairs.reverse()
    return [results[1:] for results in rates]


@dataclass
class Comparison:
    title: str
    peer: str
    floor: float | None
    ours: list[float]
    theirs: list[float]

    @property
    def ratios(self):
        return sorted(a / b for a, b in zip(self.ours, self.theirs, strict=True))

    @property
    def median(self):
        return statistics.median(self.ratios)

    def show(self):
        rates = (f"{statistics.median(each):,.0f}" for each in (self.ours, self.theirs))
        spread = f"**{self.median:,.2f}** ({self.ratios[0]:,.2f} to {self.ratios[-1]:,.2f})"
        missed = self.floor and self.median < self.floor
        row(self.title, self.peer, *rates, spread, f"{self.floor or ''}{' MISSED' * bool(missed)}")


def compare(table, only, rounds=ROUNDS):
    """Time and print rows of `(title, ours, [(peer's name, peer or None, floor), ...])`."""
    header("Work", "Peer", "aioflow, per s", "Peer, per s", "Ratio (range)", "Floor")
    results = []
    for title, ours, peers in table:
        if only not in title:
            continue
        present = [(name, peer, floor) for name, peer, floor in peers if peer]
        mine, *others = interleave([ours, *(peer for _, peer, _ in present)], rounds)
        for (name, _, floor), theirs in zip(present, others, strict=True):
            results.append(Comparison(title, name, floor, mine, theirs))
            results[-1].show()
        for name in (name for name, peer, _ in peers if not peer):
            row(title, name, "", "not installed", "", "")
    return results


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)

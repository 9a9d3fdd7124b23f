"""A queue with every option, a loop turn at a time, against a plain list. Times are in seconds."""

import asyncio
import dataclasses
import math
from functools import partial

from hypothesis import settings, strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test
from test_state_machines import TURNS, Machine

import aioflow
from aioflow.testing import VirtualTimeLoop

TIMEOUTS = st.sampled_from([None, None, None, 0, 2000])
DELAYS = st.sampled_from([0, 0, 1, 3])
ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=3)


def ms(seconds):
    return seconds and 1000 * seconds


@dataclasses.dataclass
class Row:
    value: tuple
    """Its priority, its key and a serial number."""
    due: float
    expires: float
    attempts: int = 0
    hold_ends: float | None = None
    """Set while it is borrowed."""


class Model:
    def __init__(self, by_priority, ttl, is_unique, remember, pauses, max_attempts):
        self.by_priority, self.ttl, self.is_unique = by_priority, ttl or math.inf, is_unique
        self.remember, self.pauses, self.max_attempts = remember or 0, pauses, max_attempts
        self.rows, self.remembered, self.accepted_keys = [], {}, []
        self.dropped = self.dead = self.now = 0

    def advance(self, now):
        for row in [row for row in self.rows if row.hold_ends and row.hold_ends <= now]:
            self.now = row.hold_ends
            self.fail(row)
        self.now = now
        for row in [row for row in self.rows if row.expires <= now and not row.hold_ends]:
            self.drop(row)

    def drop(self, row):
        self.rows.remove(row)
        self.remembered.pop(row.value[1], None)
        self.dropped += 1

    def is_taken(self, key):
        is_there = any(row.value[1] == key for row in self.rows)
        return self.is_unique and (is_there or self.remembered.get(key, -1) > self.now)

    def write(self, values, delay, seen_taken):
        for value in values:
            if self.is_taken(value[1]) or value[1] in seen_taken:
                self.dropped += 1
            else:
                self.accepted_keys.append(value[1])
                self.rows.append(Row(value, self.now + delay, self.now + delay + self.ttl))
                self.remembered[value[1]] = self.now + self.remember

    def write_or_drop(self, value, delay, overflow, capacity, a_reader_waits):
        spare = [] if a_reader_waits else self.readable()
        is_full = len(self.rows) - len(self.readable()) + len(spare) >= capacity
        if is_full and not self.is_taken(value[1]):
            if overflow == "drop_newest" or not spare:
                self.dropped += 1
                return
            self.drop(spare[0])
        self.write([value], delay, ())

    def readable(self):
        rows = [row for row in self.rows if row.due <= self.now and not row.hold_ends]
        return sorted(rows, key=lambda row: row.value[0] * self.by_priority)

    def borrow(self, values, max_hold):
        rows = self.readable()[: len(values)]
        assert [row.value for row in rows] == values
        for row in rows:
            row.hold_ends = self.now + (max_hold or math.inf)
        return rows

    def acknowledge(self, rows):
        self.rows = [row for row in self.rows if row not in rows]

    def fail(self, row):
        row.attempts, row.hold_ends = row.attempts + 1, None
        row.due = self.now + self.pauses[min(row.attempts, len(self.pauses)) - 1]
        if row.attempts == self.max_attempts:
            self.rows.remove(row)
            self.dead += 1


class QueuesWithOptions(Machine):
    make_loop = VirtualTimeLoop

    @initialize(
        kind=st.sampled_from(
            ["wait", "wait", "priority", "priority", "drop_oldest", "drop_newest"]
        ),
        capacity=st.sampled_from([None, 3, 4]),
        ttl=st.sampled_from([None, None, 2, 5]),
        is_unique=st.booleans(),
        remember=st.sampled_from([None, 3, math.inf]),
        pauses=st.sampled_from([[0], [1], [0, 2, 1]]),
        max_attempts=st.sampled_from([None, 2, 3]),
    )
    def make(self, kind, capacity, ttl, is_unique, remember, pauses, max_attempts):
        self.capacity, self.gates = capacity or 99, []
        by_priority, self.overflow = kind == "priority", kind.startswith("drop") and kind
        self._model = Model(by_priority, ttl, is_unique, remember, pauses, max_attempts)
        self.target = (
            aioflow.PriorityQueue if by_priority else partial(aioflow.FIFOQueue, overflow=kind)
        )(
            capacity,
            ttl_ms=ms(ttl),
            unique_by=(lambda value: value[1]) if is_unique else None,
            remember_ms=ms(remember) if is_unique else None,
            retry_after_ms=list(map(ms, pauses)),
            max_attempts=max_attempts,
        )

    @property
    def model(self):
        self._model.advance(self.loop.time())
        return self._model

    @rule()
    def let_time_pass(self):
        self.loop.run_until_complete(asyncio.sleep(1))

    @precondition(lambda self: self.overflow and not self.closed)
    @rule(key=st.integers(0, 5), delay=DELAYS)
    def write_or_drop(self, key, delay):
        """The model knows nothing of reserved rows, so this waits until none are."""
        self.nobody_waits_in_vain()
        value, a_reader_waits = (
            (0, key, self.fresh()),
            any(k == "read" for k, _ in self.calls.values()),
        )

        async def write():
            self.target.enqueue_nowait(value, delay_ms=ms(delay))
            self.model.write_or_drop(value, delay, self.overflow, self.capacity, a_reader_waits)

        self.loop.run_until_complete(write())

    @precondition(lambda self: not self.overflow)
    @rule(rows=ROWS, delay=DELAYS, timeout=TIMEOUTS, turns=TURNS)
    def write(self, rows, delay, timeout, turns):
        values, q = [(*row, self.fresh()) for row in rows], self.target
        is_unique = self._model.is_unique

        async def call():
            taken_at_first = {key for _, key, _ in values if self.model.is_taken(key)}
            accepted_before = len(self.model.accepted_keys)
            if len(values) > 1:
                await q.enqueue_many(values, delay_ms=ms(delay), timeout_ms=timeout)
            elif timeout == 0:
                q.enqueue_nowait(values[0], delay_ms=ms(delay))
            else:
                await q.enqueue(values[0], delay_ms=ms(delay), timeout_ms=timeout)
            # A key that came and went while the write waited may count either way.
            came_meanwhile = set(self.model.accepted_keys[accepted_before:]) if is_unique else set()
            seen_meanwhile = came_meanwhile - getattr(q._flow_storage, "_claimed", set())
            self.model.write(values, delay, taken_at_first | seen_meanwhile)

        self.begin(call, ("write", len(values)), turns)

    @rule(n=st.integers(1, 3), timeout=TIMEOUTS, turns=TURNS)
    def read(self, n, timeout, turns):
        async def call():
            if n == 1:
                values = [await self.target.dequeue(timeout_ms=timeout)]
            else:
                values = await self.target.dequeue_many(n, timeout_ms=timeout)
            self.model.acknowledge(self.model.borrow(values, None))

        self.begin(call, ("read", n), turns)

    @rule(n=st.integers(1, 3), max_hold=st.sampled_from([None, 1.25]), turns=TURNS)
    def lease(self, n, max_hold, turns):
        async def call():
            async with self.target.lease(n, max_hold_ms=ms(max_hold)) as values:
                rows, began = self.model.borrow(values, max_hold), self.loop.time()
                self.calls[asyncio.current_task()] = "hold", len(rows)
                self.gates.append(gate := asyncio.Future())
                try:
                    fails = await gate
                except asyncio.CancelledError:
                    if self.loop.time() - began < (max_hold or math.inf):
                        for row in rows:
                            row.hold_ends = None
                    raise
                if not fails:
                    return self.model.acknowledge(rows)
                for row in rows:
                    self.model.fail(row)
                raise aioflow.FlowError

        self.begin(call, ("read", 1), turns)

    @rule(fails=st.booleans(), turns=TURNS)
    def end_a_lease(self, fails, turns):
        if gates := [gate for gate in self.gates if not gate.done()]:
            gates[0].set_result(fails)
        self.turn(turns)

    def let_go(self):
        self.cancelled.update(self.calls)
        for task in self.calls:
            task.cancel()

    def check_idle(self, waiting, stats):
        model = self.model
        reads, writes = ([n for k, n in waiting if k == kind] for kind in ("read", "write"))
        readable, leased = len(model.readable()), sum(bool(row.hold_ends) for row in model.rows)
        size = 0 if reads and not model.by_priority else readable
        assert (stats.size, stats.leased) == (size, leased)
        assert stats.delayed == len(model.rows) - readable - leased
        assert (stats.dropped, stats.dead) == (model.dropped, model.dead)
        assert not reads or readable < reads[0]
        assert not writes or size + leased + stats.delayed + writes[0] > self.capacity

    async def check_end(self):
        try:
            async for value in self.target:
                self.model.acknowledge(self.model.borrow([value], None))
        except aioflow.BrokenError:
            assert self.broken
        else:
            assert not self.model.rows


def test_a_queue_with_options_follows_its_model(monkeypatch):
    monkeypatch.setattr("aioflow._waiting.task_driver.BUDGET", 2)
    run_state_machine_as_test(QueuesWithOptions, settings=settings())

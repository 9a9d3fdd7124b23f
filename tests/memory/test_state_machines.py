"""Random calls, cancellations and closes, a loop turn at a time, against plain sequential models.

Each call updates its model in the step in which it returns, which is when it moves its data.
"""

import asyncio
import collections
import contextlib

import pytest
from conftest import REAL_LOOPS
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import aioflow
from aioflow.testing import VirtualTimeLoop, wait_until_idle

KEYS = st.integers(0, 4)
TIMEOUTS = st.sampled_from([None, None, None, 0, 5])
TURNS = st.integers(0, 2)


class Machine(RuleBasedStateMachine):
    make_loop = None

    def __init__(self):
        super().__init__()
        self.loop = type(self).make_loop()
        self.virtual = isinstance(self.loop, VirtualTimeLoop)
        self.calls = {}
        self.serial = 0
        self.target = None
        self.closed = self.broken = False
        self.cancelled = set()

    def fresh(self):
        self.serial += 1
        return self.serial

    def ms(self, milliseconds):
        """Real clocks would make the runs differ."""
        return milliseconds if self.virtual or not milliseconds else None

    def begin(self, call, wants, turns):
        async def run():
            try:
                await call()
            except aioflow.FlowError as error:
                ended = aioflow.OutOfRangeError | aioflow.ClosedError
                assert self.closed or not isinstance(error, ended)
                assert self.broken or not isinstance(error, aioflow.BrokenError)

        self.calls[self.loop.create_task(run())] = wants
        self.turn(turns)

    def turn(self, count):
        for _ in range(count):
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        for task in [task for task in self.calls if task.done()]:
            del self.calls[task]
            assert task in self.cancelled if task.cancelled() else task.result() is None

    @rule(which=st.integers(0, 9), turns=TURNS)
    def cancel(self, which, turns):
        if self.calls:
            task = list(self.calls)[which % len(self.calls)]
            self.cancelled.add(task)
            task.cancel()
        self.turn(turns)

    @rule(dice=st.integers(-2, 6), turns=TURNS)
    def close(self, dice, turns):
        if dice > 3:
            self.closed, self.broken = True, self.broken or dice == 6
            self.target.close_nowait(dice == 5, error=KeyError() if dice == 6 else None)
        self.turn(turns)

    @rule()
    def let_time_pass(self):
        self.loop.run_until_complete(asyncio.sleep(0.004 if self.virtual else 0))

    @rule()
    def nobody_waits_in_vain(self):
        self.loop.run_until_complete(wait_until_idle())
        self.turn(0)
        self.check_idle(list(self.calls.values()), self.target.statistics_nowait())

    def let_go(self):
        """End whatever the calls hold on purpose."""

    async def rest(self):
        rest = []
        with contextlib.suppress(aioflow.BrokenError if self.broken else ()):
            async for each in self.target:
                rest.append(each)
        return rest

    def teardown(self):
        try:
            if self.target is not None:
                self.nobody_waits_in_vain()
                self.let_go()
                self.close(5, 0)
                self.loop.run_until_complete(wait_until_idle())
                self.turn(0)
                assert not self.calls, "a cancelling close left a call waiting"
                self.loop.run_until_complete(self.check_end())
        finally:
            for task in self.calls:
                task.cancel()
            self.loop.run_until_complete(wait_until_idle())
            self.loop.close()


class Queues(Machine):
    @initialize(
        kind=st.sampled_from(["objects", "typed", "padding", "priority", "shuffle"]),
        capacity=st.sampled_from([None, 1, 2, 4]),
    )
    def make(self, kind, capacity):
        self.kind, self.capacity = kind, capacity or 99
        self.target = {
            "objects": lambda: aioflow.FIFOQueue(capacity),
            "typed": lambda: aioflow.FIFOQueue(capacity, "int64", ()),
            "padding": lambda: aioflow.PaddingFIFOQueue(capacity, "int64", ()),
            "priority": lambda: aioflow.PriorityQueue(capacity),
            "shuffle": lambda: aioflow.RandomShuffleQueue(capacity, seed=0),
        }[kind]()
        self.writes, self.read, self.leases = [], [], {}
        """Each write is its rows, and how many of them went in: None if that is not known."""
        self.in_order = kind not in ("priority", "shuffle")

    @rule(rows=st.integers(0, 5), timeout=TIMEOUTS, turns=TURNS)
    def write(self, rows, timeout, turns):
        batch, q = [self.fresh() for _ in range(rows or 1)], self.target

        async def call():
            try:
                if rows:
                    await q.enqueue_many(batch, timeout_ms=self.ms(timeout))
                elif timeout == 0 and batch[0] % 2:
                    q.enqueue_nowait(batch[0])
                else:
                    await q.enqueue(batch[0], timeout_ms=self.ms(timeout))
            except aioflow.FlowError as error:
                self.writes.append((batch, error.enqueued))
                raise
            except asyncio.CancelledError:
                self.writes.append((batch, None if rows > self.capacity else 0))
                raise
            self.writes.append((batch, len(batch)))

        self.begin(call, ("write", 1 if rows > self.capacity else len(batch)), turns)

    @rule(
        n=st.integers(1, 5),
        how=st.sampled_from(["one", "nowait", "many", "up_to", "linger"]),
        timeout=TIMEOUTS,
        turns=TURNS,
    )
    def take(self, n, how, timeout, turns):
        q, limit = self.target, {"timeout_ms": self.ms(timeout)}

        async def call():
            if how in ("one", "nowait"):
                batch = [await q.dequeue(**limit) if how == "one" else q.dequeue_nowait()]
            elif how == "many":
                batch = await q.dequeue_many(n, **limit)
                assert len(batch) == n
            else:
                linger = self.ms(3) if how == "linger" else None
                batch = await q.dequeue_up_to(n, linger_ms=linger, **limit)
                assert 0 < len(batch) <= n and (len(batch) == n or linger or self.closed)
            self.read.append((list(batch), self.leased()))

        self.begin(call, ("read", 1 if how == "one" else n), turns)

    def leased(self):
        return {row for _, rows in self.leases.values() for row in rows}

    @rule(n=st.integers(1, 3), turns=TURNS)
    def lease(self, n, turns):
        async def call():
            gate, task = asyncio.Future(), asyncio.current_task()
            async with self.target.lease(n) as batch:
                self.leases[task] = gate, list(batch)
                self.calls[task] = "hold", len(batch)
                try:
                    if await gate:
                        raise aioflow.FlowError
                finally:
                    del self.leases[task]
                self.read.append((list(batch), "late"))

        self.begin(call, ("read", 1), turns)

    @rule(which=st.integers(0, 3), fails=st.booleans(), turns=TURNS)
    def end_a_lease(self, which, fails, turns):
        gates = [gate for gate, _ in self.leases.values() if not gate.done()]
        if gates:
            gates[which % len(gates)].set_result(fails)
        self.turn(turns)

    def let_go(self):
        while self.leases:
            self.end_a_lease(0, False, 0)
            self.nobody_waits_in_vain()
        for task, (kind, _) in self.calls.items():
            if kind == "read":  # or it might be a lease that begins after the close
                self.cancelled.add(task)
                task.cancel()

    def check_idle(self, waiting, stats):
        reads, writes, held = (
            [n for k, n in waiting if k == kind] for kind in ("read", "write", "hold")
        )
        assert (stats.waiting_readers, stats.waiting_writers) == (len(reads), len(writes))
        there = stats.total_in - stats.total_out - sum(held)
        assert not (reads and writes) or held
        assert not reads or there < reads[0]
        assert not (reads and self.closed) or (held and not self.broken)
        assert not writes or stats.size + sum(held) + writes[0] > self.capacity

    async def check_end(self):
        self.read.append((await self.rest(), set()))
        out = [row for rows, _ in self.read for row in rows]
        written = []
        for batch, count in self.writes:
            written += batch[: len(set(batch) & set(out)) if count is None else count]
        assert sorted(out) == sorted(written)
        for rows, leased in self.read if self.in_order else ():
            if leased != "late":  # a read gets the oldest rows that no lease has
                free = [row for row in written if row not in leased]
                assert rows == free[: len(rows)]
            written = [row for row in written if row not in rows]


class Barriers(Machine):
    @initialize(capacity=st.sampled_from([None, 1, 2, 3]), ttl=st.sampled_from([None, 6]))
    def make(self, capacity, ttl):
        self.capacity = capacity or 99
        self.parts, self.ready = {}, []
        self.target = aioflow.Barrier(
            ["int64", object], [(), ()], capacity=capacity, ttl_ms=self.ms(ttl), on_expire=self.end
        )

    def end(self, expired):
        assert self.parts.pop(expired.key)[1] == expired.parts

    @rule(part=st.integers(0, 1), keys=st.lists(KEYS, min_size=1, max_size=3), t=TIMEOUTS, n=TURNS)
    def insert(self, part, keys, t, n):
        values = [self.fresh() for _ in keys]

        async def call():
            if len(keys) == 1 and t == 0 and values[0] % 2:
                self.target.insert_nowait(part, keys[0], values[0])
            elif len(keys) == 1 and values[0] % 2:
                await self.target.insert(part, keys[0], values[0], timeout_ms=self.ms(t))
            else:
                await self.target.insert_many(part, keys, values, timeout_ms=self.ms(t))
            for key, value in zip(keys, values, strict=True):
                arrival, row = self.parts.setdefault(key, (self.fresh(), {}))
                assert part not in row
                row[part] = value
                if len(row) == 2:
                    del self.parts[key]
                    self.ready.append((arrival, key, row[0], row[1]))
            assert len(self.parts) <= self.capacity

        self.begin(call, ("write", keys), n)

    @rule(n=st.integers(1, 3), small=st.booleans(), patient=st.booleans(), t=TIMEOUTS, turns=TURNS)
    def take(self, n, small, patient, t, turns):
        async def call():
            batch = await self.target.take_many(
                n, allow_small_batch=small, wait_for_incomplete=patient, timeout_ms=self.ms(t)
            )
            rows = list(zip(batch.keys, *batch.values, strict=True))
            assert len(rows) == n or (rows and small and self.closed)
            self.ready.sort()
            assert rows == [self.ready.pop(0)[1:] for _ in rows]

        self.begin(call, ("read", n, small), turns)

    @rule(key=KEYS, turns=TURNS)
    def discard(self, key, turns):
        async def call():
            assert await self.target.discard(key) == (self.parts.pop(key, None) is not None)

        self.begin(call, ("discard",), turns)

    def check_idle(self, waiting, stats):
        assert (stats.size, stats.incomplete) == (len(self.ready), len(self.parts))
        reads = [wants for wants in waiting if wants[0] == "read"]
        writes = [wants[1] for wants in waiting if wants[0] == "write"]
        assert not reads or reads[0][1] > stats.size
        used = stats.incomplete + (0 if reads else stats.size)
        for keys in writes:
            new = len(keys) - len(set(keys) & self.parts.keys())
            assert new and used + new > self.capacity
        if self.closed and not writes:
            for _, n, small in reads:
                assert stats.incomplete and (small or n <= stats.size + stats.incomplete)

    async def check_end(self):
        assert not self.parts
        left = [(row.key, *row.values) for row in await self.rest()]
        assert left == [row[1:] for row in sorted(self.ready)]


class Maps(Machine):
    @initialize(
        capacity=st.sampled_from([None, 1, 2]),
        memory=st.sampled_from([None, 16, 24, 40]),
        ordered=st.booleans(),
        ttl=st.sampled_from([None, 6]),
    )
    def make(self, capacity, memory, ordered, ttl):
        self.capacity, self.memory = capacity or 99, memory or 999
        self.rows = {}
        self.target = aioflow.StagingMap(
            ["int64", "int64"],
            capacity=capacity,
            memory_limit=memory,
            ordered=ordered,
            ttl_ms=self.ms(ttl),
            on_expire=self.end,
        )

    def end(self, expired):
        assert self.rows.pop(expired.key) == expired.parts

    @rule(key=KEYS, indices=st.sampled_from([[0], [1], [0, 1], [0, 1]]), t=TIMEOUTS, turns=TURNS)
    def stage(self, key, indices, t, turns):
        values = [self.fresh() for _ in indices]

        async def call():
            if t == 0 and values[0] % 2:
                self.target.stage_nowait(key, values, indices=indices)
            else:
                await self.target.stage(key, values, indices=indices, timeout_ms=self.ms(t))
            row = self.rows.setdefault(key, {})
            assert not row.keys() & set(indices)
            row.update(zip(indices, values, strict=True))

        self.begin(call, ("write", key, indices), turns)

    @rule(key=KEYS, how=st.sampled_from(["unstage", "peek", "any"]), t=TIMEOUTS, turns=TURNS)
    def read(self, key, how, t, turns):
        async def call():
            if how == "any":
                found, values = await self.target.unstage_no_key(timeout_ms=self.ms(t))
            else:
                found, values = key, await getattr(self.target, how)(key, timeout_ms=self.ms(t))
            assert dict(enumerate(values)) == self.rows[found]
            if how != "peek":
                del self.rows[found]

        self.begin(call, ("read", None if how == "any" else key), turns)

    @rule(key=st.integers(0, 5), turns=TURNS)
    def discard_or_clear(self, key, turns):
        async def call():
            if key == 5:
                await self.target.clear()
                self.rows.clear()
            else:
                assert await self.target.discard(key) == (self.rows.pop(key, None) is not None)

        self.begin(call, ("discard",), turns)

    def check_idle(self, waiting, stats):
        complete = {key for key, row in self.rows.items() if len(row) == 2}
        assert (stats.size, stats.size + stats.incomplete) == (len(complete), len(self.rows))
        assert stats.nbytes == 8 * sum(map(len, self.rows.values()))
        awaited = {wants[1] for wants in waiting if wants[0] == "read"}
        writes = [wants[1:] for wants in waiting if wants[0] == "write"]
        assert not awaited & complete and not (None in awaited and complete)
        for key, indices in writes:
            row = self.rows.get(key, {})
            assert key not in awaited and not row.keys() & set(indices)
            needs_slot = len(row) + len(indices) == 2 and stats.size >= self.capacity
            assert needs_slot or stats.nbytes + 8 * len(indices) > self.memory
        coming = self.rows.keys() | {key for key, _ in writes}
        assert not self.closed or awaited <= (coming | {None} if coming else set())

    async def check_end(self):
        assert {key: dict(enumerate(values)) for key, values in await self.rest()} == self.rows


class Groups(Machine):
    @initialize(size=st.integers(2, 3))
    def make(self, size):
        self.size = size
        self.target = aioflow.BroadcastGroup(size)
        self.owed = collections.defaultdict(collections.Counter)

    @rule(key=st.integers(0, 1), t=TIMEOUTS, turns=TURNS)
    def send(self, key, t, turns):
        value = self.fresh()

        async def call():
            await self.target.send(value, key, timeout_ms=self.ms(t))
            self.owed[key][value] = self.size - 1

        self.begin(call, ("send", key), turns)

    @rule(key=st.integers(0, 1), t=TIMEOUTS, turns=TURNS)
    def recv(self, key, t, turns):
        async def call():
            value = await self.target.recv(key, timeout_ms=self.ms(t))
            assert self.owed[key][value] > 0
            self.owed[key][value] -= 1

        self.begin(call, ("recv", key), turns)

    def check_idle(self, waiting, stats):
        assert stats.size == sum(shares.total() for shares in self.owed.values())
        for key in (0, 1):
            senders, receivers = waiting.count(("send", key)), waiting.count(("recv", key))
            assert senders <= 1 and senders + receivers < self.size
            assert not receivers or not self.owed[key].total()
            assert not receivers or senders or not self.closed

    async def check_end(self):
        for key, shares in self.owed.items():
            left = [await self.target.recv(key) for _ in range(shares.total())]
            assert sorted(left) == sorted(shares.elements())


class Batchers(Machine):
    @initialize(
        size=st.integers(1, 3),
        capacity=st.integers(1, 2),
        concurrency=st.integers(1, 2),
        linger=st.sampled_from([0, 0, 3]),
        reject=st.booleans(),
    )
    def make(self, size, capacity, concurrency, linger, reject):
        self.size, self.concurrency, self.linger = size, concurrency, self.ms(linger) or 0
        self.capacity = capacity
        self.running, self.computed, self.left = [], [], set()
        self.hurry = False
        self.target = aioflow.Batcher(
            self.compute,
            max_batch_size=size,
            capacity=capacity,
            concurrency=concurrency,
            linger_ms=self.linger,
            reject_when_full=reject,
        )
        self.loop.run_until_complete(self.target.__aenter__())

    async def compute(self, batch):
        assert 0 < len(batch) <= self.size and len(self.running) < self.concurrency
        assert not self.left & set(batch)
        self.computed += batch
        gate = asyncio.Future()
        self.running.append(gate)
        try:
            if not self.hurry and await gate:
                raise aioflow.FlowError
        finally:
            self.running.remove(gate)
        return [-value for value in batch]

    @rule(t=TIMEOUTS, turns=TURNS)
    def submit(self, t, turns):
        value = self.fresh()

        async def call():
            try:
                assert await self.target.submit(value, timeout_ms=self.ms(t)) == -value
            finally:
                self.left.add(value)

        self.begin(call, ("submit",), turns)

    @rule(fails=st.booleans(), turns=TURNS)
    def finish_a_batch(self, fails, turns):
        for gate in [gate for gate in self.running if not gate.done()][:1]:
            gate.set_result(fails)
        self.turn(turns)

    @rule(dice=st.integers(-2, 6), turns=TURNS)
    def close(self, dice, turns):
        if dice > 4 and not self.closed:
            self.closed, self.broken = True, dice == 6
            self.exit = self.loop.create_task(
                self.target.__aexit__(None, KeyError() if self.broken else None, None)
            )
        self.turn(turns)

    def let_go(self):
        self.hurry = True
        for _ in range(self.concurrency):
            self.finish_a_batch(False, 0)

    def check_idle(self, waiting, stats):
        assert stats.waiting_readers + stats.waiting_writers == len(waiting)
        idle_workers = self.concurrency - len(self.running)
        lingering = self.linger and stats.size < self.size and not self.closed
        assert not (idle_workers and stats.size) or lingering
        places = self.capacity + idle_workers * self.size
        assert stats.size == places if stats.waiting_writers else stats.size <= places

    async def check_end(self):
        assert self.exit.result() is None and not self.running
        assert self.computed == sorted(set(self.computed))


@pytest.mark.parametrize("loop", ["virtual", *REAL_LOOPS])
@pytest.mark.parametrize("machine", [Queues, Barriers, Maps, Groups, Batchers])
@pytest.mark.mostly_slow(quick_one_in=2)
def test_state_machine(machine, loop, monkeypatch):
    monkeypatch.setattr(machine, "make_loop", REAL_LOOPS.get(loop, VirtualTimeLoop))
    if loop != "uvloop":  # a small budget makes the yielding calls part of the mix
        monkeypatch.setattr("aioflow._waiting.task_driver.BUDGET", 2)
    examples = settings().max_examples // (1 if loop == "virtual" else 4)
    run_state_machine_as_test(machine, settings=settings(max_examples=examples))

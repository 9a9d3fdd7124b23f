"""A topic and its subscriptions, a loop turn at a time, against a list for each."""

import asyncio
import contextlib

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test
from test_state_machines import TIMEOUTS, TURNS, Machine

import aioflow
from aioflow.testing import VirtualTimeLoop

WHICH = st.integers(0, 9)
CAPACITIES = {"one": 1, None: 2, "any": None}
NAMES = st.sampled_from(list(CAPACITIES))


class Model:
    """What one subscription is owed, and what it has given."""

    def __init__(self, name):
        self.capacity, self.handles = CAPACITIES[name], []
        self.owed, self.leased, self.dead, self.failures = [], [], [], []
        self.is_fed = True

    def take(self, values):
        assert values == self.owed[: len(values)]
        del self.owed[: len(values)]

    def put_back(self, value, has_failed):
        self.failures += [value] * has_failed
        if self.failures.count(value) == 2:
            self.dead.append(value)
        else:
            self.owed = sorted([*self.owed, value])


class Topics(Machine):
    make_loop = VirtualTimeLoop
    is_thread_safe = False

    @initialize(names=st.lists(NAMES, min_size=1, max_size=3))
    def make(self, names):
        self.target = aioflow.Topic(thread_safe=self.is_thread_safe)
        self.models, self.named, self.handles, self.gates = [], {}, [], []
        self.published, self.detached = 0, []
        for name in names:
            self.subscribe(name)

    @rule(name=NAMES)
    def subscribe(self, name):
        model = self.named.get(name) or Model(name)
        if model not in self.models:
            self.models.append(model)
        if name is not None:
            self.named[name] = model
        handle = self.target.subscribe(model.capacity, name=name, max_attempts=2)
        model.handles.append(handle)
        self.handles.append((handle, model))

    @rule(timeout=TIMEOUTS, turns=TURNS)
    def publish(self, timeout, turns):
        async def call():
            value = [None]
            await self.target.publish(value, timeout_ms=timeout)
            value[0] = self.published = self.published + 1
            for model in self.models:
                if model.is_fed:
                    model.owed.append(value)

        self.begin(call, ("publish", None), turns)

    def use(self, which, read, turns):
        handle, model = self.handles[which % len(self.handles)]

        async def call():
            try:
                await read(handle, model)
            except aioflow.OutOfRangeError:
                assert handle.closed

        self.begin(call, ("read", (handle, model)), turns)

    @rule(which=WHICH, most=st.sampled_from([None, 2]), timeout=TIMEOUTS, turns=TURNS)
    def read(self, which, most, timeout, turns):
        async def read(handle, model):
            if most is None:
                model.take([await handle.dequeue(timeout_ms=timeout)])
            else:
                model.take(await handle.dequeue_up_to(most, linger_ms=0, timeout_ms=timeout))

        self.use(which, read, turns)

    @rule(which=WHICH, fails=st.booleans(), turns=TURNS)
    def lease(self, which, fails, turns):
        async def lease(handle, model):
            with contextlib.suppress(KeyError):
                async with handle.lease() as value:
                    model.take([value])
                    model.leased.append(value)
                    self.gates.append(gate := asyncio.Event())
                    self.calls[asyncio.current_task()] = "hold", None
                    try:
                        await gate.wait()
                    except asyncio.CancelledError:
                        model.put_back(value, has_failed=False)
                        raise
                    finally:
                        model.leased.remove(value)
                    if fails:
                        model.put_back(value, has_failed=True)
                        raise KeyError

        self.use(which, lease, turns)

    @precondition(lambda self: self.gates)
    @rule(which=WHICH, turns=TURNS)
    def end_a_lease(self, which, turns):
        self.gates.pop(which % len(self.gates)).set()
        self.turn(turns)

    @rule(which=WHICH, turns=TURNS)
    def close_a_handle(self, which, turns):
        handle, model = self.handles[which % len(self.handles)]
        handle.close_nowait()
        model.is_fed = model in self.named.values()
        self.detached += [handle] * model.is_fed
        self.turn(turns)
        if turns == 2:
            self.nobody_waits_in_vain()

    @precondition(lambda self: self.named)
    @rule(which=WHICH, turns=TURNS)
    def unsubscribe(self, which, turns):
        name = list(self.named)[which % len(self.named)]

        async def unsubscribe():
            await self.target.unsubscribe(name)
            self.models.remove(model := self.named.pop(name))
            model.owed.clear()

        self.loop.run_until_complete(unsubscribe())
        self.turn(turns)

    def let_go(self):
        for gate in self.gates:
            gate.set()
        self.cancelled.update(self.calls)
        for task in self.calls:
            task.cancel()

    def check_idle(self, waiting, stats):
        assert stats.total_in == self.published
        for model in self.models:
            counts = model.handles[0].statistics_nowait()
            expected = len(model.owed), len(model.leased), len(model.dead)
            assert (counts.size, counts.leased, counts.dead) == expected
        for what, through in waiting:
            if what == "read":
                handle, model = through
                assert model in self.models and not model.owed and handle not in self.detached
            elif what == "publish":
                bounded = [each for each in self.models if each.is_fed and each.capacity]
                assert any(len(each.owed + each.leased) >= each.capacity for each in bounded)

    async def check_end(self):
        for name in list(self.named):
            self.subscribe(name)
        for model in self.models:
            with contextlib.suppress(aioflow.BrokenError if self.broken else ()):
                async for value in model.handles[-1]:
                    model.take([value])
            letters = model.handles[-1].dead_letters
            assert [(await letters).value for _ in model.dead] == model.dead and not model.owed


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.mostly_slow(quick_one_in=2)
def test_a_topic_follows_its_model(monkeypatch, thread_safe):
    monkeypatch.setattr("aioflow._waiting.task_driver.BUDGET", 2)
    monkeypatch.setattr(Topics, "is_thread_safe", thread_safe)
    run_state_machine_as_test(Topics, settings=settings(max_examples=2 * settings().max_examples))

"""Random steps. They depend on the seed and on the in-process side, not on the store or time."""

import itertools
import math
import random

import numpy as np

from agreement.steps import CLIENTS, ENDINGS, NEVER, PAUSE, READS, SPAN, WRITES, Step

NAME = "x"
STEPS = 60
LATE = 40
"""The step from which objects are often closed or removed."""
STEPS_BETWEEN_PAUSES = 10


class Chooser:
    """What every kind has. A subclass adds its settings, and its calls with their weights."""

    opener: str
    timers, timer_chance = ("timeout_ms",), 0.15
    endings = ["leave", "fail", "fail", "fail"], ENDINGS

    def __init__(self, seed, side):
        self.random, self.side = random.Random(seed), side
        self.timer = self.pick(*self.timers) if self.chance(self.timer_chance) else None
        """The one setting or option that may be SPAN, since two timers would race."""
        self.number = 0
        self._values = itertools.count(100)
        self.settings = self.choose_settings()
        # Each run favours some calls, so that lines grow long and objects fill up or run dry.
        weights = self.calls() | self._common_calls()
        self._weights = {call: w * self.pick(0.4, 1, 1, 2) for call, w in weights.items()}
        self._line_length = self.pick(0, 0, 1, 3)
        self._endings = self.pick(*self.endings)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self):
        return next(self._values)

    def time(self, name, *others):
        return SPAN if self.timer == name else self.pick(*others)

    def step(self, on, method, /, *args, **options):
        options = {name: value for name, value in options.items() if value is not None}
        return Step(self.number, on, method, args, options)

    def steps(self):
        while self.number < STEPS:
            self.number += 1
            yield self._next_step()

    def _next_step(self):
        if self.timer and self.number % STEPS_BETWEEN_PAUSES == 0:
            return self.step(None, PAUSE)
        if not self.side.handles:
            return self.open("a")
        if len(self._live()) < 2 and self.chance(0.9 if self._live() else 0.15):
            return self.open(CLIENTS[len(self._live()) % 2])
        while True:
            [call] = self.random.choices(list(self._weights), list(self._weights.values()))
            if (step := call()) and self.chance(self._interest(step)):
                return step

    def _interest(self, step):
        """Keep a run from spending its steps on a long line, or on an object that has ended."""
        if step.method in ("close", "delete", "reset"):
            return 1 if self.number > LATE else 0.05
        waiting = [call.step.method for call in self.side.calls.values() if call.is_waiting()]
        for line in READS, WRITES:
            if step.method in line:
                return 0.5 ** max(0, sum(method in line for method in waiting) - self._line_length)
        return 1

    def _common_calls(self):
        return {
            self.cancel: 4,
            self.end_block: 16,
            self.close: 7,
            self.resize: 1.5,
            self.remove: 2.5,
            self.reopen: 0.7,
            self.bad_call: 1,
        }

    # What a call is made on

    def _handles(self, dead_letters=False):
        calls = self.side.calls
        are_letters = {n: calls[n].step.method == "dead_letters" for n in self.side.handles}
        return [n for n in are_letters if are_letters[n] == dead_letters]

    def _live(self):
        return [number for number in self._handles() if number not in self.side.fates]

    def handle(self):
        return self.pick(*(self._live() if self._live() and self.chance(0.9) else self._handles()))

    def call(self, method, /, *args, on=None, **options):
        """Return a call that may wait, with a random timeout."""
        timeout = self.pick(None, None, None, None, 0, NEVER)
        waiting = [call.step for call in self.side.calls.values() if call.is_waiting()]
        if self.chance(0.4) and not any(s.options.get("timeout_ms") is SPAN for s in waiting):
            timeout = self.time("timeout_ms", timeout)
        return self.step(on or self.handle(), method, *args, **options, timeout_ms=timeout)

    # The calls

    def open(self, client, **changes):
        can_write_by_name = not self.settings.get("unique_by")
        if self._live() and not changes and can_write_by_name and self.chance(0.3):
            return self.step(client, "open", NAME)
        return self.step(client, self.opener, **self.settings | changes)

    def reopen(self):
        client = self.pick(*CLIENTS)
        if self.chance(0.3):
            return self.step(client, "open", self.pick(NAME, "missing"))
        if self._live() and self.chance(0.2):
            return self.step(client, "barrier", NAME, ["int8"])
        if "capacity" in self.settings:
            return self.open(client, capacity=self.pick(None, 1, 2, 3))
        return self._live() and self.open(client, group_size=5)

    def cancel(self):
        running = [n for n, call in self.side.calls.items() if call.is_waiting()]
        return running and self.step(self.pick(*running), "cancel")

    def end_block(self):
        blocks = [n for n, call in self.side.calls.items() if call.is_open_block()]
        return blocks and self.step(self.pick(*blocks), self.pick(*self._endings))

    def close(self, on=None):
        how = {}, {}, {}, {"cancel_pending_enqueues": True}, {"error": OSError(self.number)}
        return self.step(on or self.handle(), "close", **self.pick(*how))

    def resize(self):
        return self.step(self.pick(*CLIENTS), "resize", NAME, self.pick(None, 0, 1, 1, 2, 3, 5))

    def remove(self):
        client = self.pick(*CLIENTS)
        return self.pick(self.step(client, "delete", NAME), self.step(client, "reset"))

    def writer(self):
        of, name = self.pick(2, 2, 2, 1, 3, 0), self.pick(None, None, "w")
        return self.step(self.handle(), "writer", of=of, name=name)

    def iterate(self, on=None):
        return self.step(on or self.handle(), "__aiter__")

    def bad_call(self):
        method, args, options = self.pick(("close", (), {"error": "text"}), *self.bad_calls())
        return self.step(self.handle(), method, *args, **options)


class CountedChooser(Chooser):
    """The reads that queues and barriers share."""

    def count(self):
        return self.pick(0, 1, 2, 2, 3, 3, 5)

    def linger(self):
        return self.time("linger_ms", None, None, 0, NEVER)

    def lease(self, on=None):
        max_hold_ms = self.time("max_hold_ms", None, None, None, NEVER)
        return self.call("lease", self.pick(None, None, 1, 2, 3, 3), on=on, max_hold_ms=max_hold_ms)

    def batches(self, on=None):
        return self.step(on or self.handle(), "batches", self.count(), linger_ms=self.linger())


class QueueChooser(CountedChooser):
    opener = "fifo_queue"
    timers = "timeout_ms", "linger_ms", "retry_after_ms", "retry_after_ms"

    def choose_settings(self):
        dtypes, shapes = self.pick(
            (None, None),
            (None, None),
            ("int32", ()),
            ("int32", ()),
            ("int32", None),
            ({"n": "int64", "text": str}, {"n": (2,), "text": ()}),
        )
        return {
            "shared_name": NAME,
            "capacity": self.pick(None, 1, 2, 3, 4, 6),
            "dtypes": dtypes,
            "shapes": shapes,
            "max_attempts": self.pick(None, 1, 2, 2, 2, 3),
            "retry_after_ms": self.time("retry_after_ms", 0, 0, 0, 0, 0, NEVER),
        }

    def calls(self):
        return {
            self.enqueue: 10,
            self.enqueue_many: 10,
            self.dequeue: 4,
            self.dequeue_many: 4,
            self.dequeue_up_to: 4,
            self.lease: 16,
            self.batches: 1,
            self.iterate: 1,
            self.join: 2,
            self.writer: 1.5,
            self.use_dead_letters: 3,
        }

    def number_to_write(self):
        return self.fresh()

    def delay(self):
        return None

    def enqueue(self):
        n, is_named = self.number_to_write(), isinstance(self.settings["dtypes"], dict)
        value = {"n": [n, -n], "text": str(n)} if is_named else n
        return self.call("enqueue", value, delay_ms=self.delay())

    def enqueue_many(self):
        rows = [self.number_to_write() for _ in range(self.count())]
        if isinstance(self.settings["dtypes"], dict):
            rows = {"n": [[n, -n] for n in rows], "text": list(map(str, rows))}
        return self.call("enqueue_many", rows, delay_ms=self.delay())

    def dequeue(self, on=None):
        return self.call("dequeue", on=on)

    def dequeue_many(self, on=None):
        return self.call("dequeue_many", self.count(), on=on)

    def dequeue_up_to(self, on=None):
        return self.call("dequeue_up_to", self.count(), linger_ms=self.linger(), on=on)

    def join(self, on=None):
        return self.call("join", on=on)

    def write_dead_letter(self, on):
        return self.call("enqueue", self.fresh(), on=on)

    def use_dead_letters(self):
        opened = self._handles(dead_letters=True)
        if self.chance(0.25 ** len(opened)):
            return self.step(self.handle(), "dead_letters")
        reads = self.dequeue, self.dequeue_many, self.dequeue_up_to, self.lease
        call = self.pick(*reads, *reads, self.join, self.close, self.write_dead_letter)
        if self.chance(0.04):
            return self.step(self.pick(*opened), "dead_letters")
        return call(self.pick(*opened))

    def bad_calls(self):
        return [
            ("enqueue", (1,), {"timeout_ms": -2}),
            ("enqueue_many", (7,), {}),
            ("dequeue_many", (-1,), {}),
            ("dequeue_up_to", (2,), {"linger_ms": -1}),
            ("lease", (0,), {}),
            ("lease", (), {"max_hold_ms": -1}),
            ("enqueue", (1,), {"delay_ms": float("nan")}),
            ("join", (), {"timeout_ms": "soon"}),
            *([("enqueue", ("text",), {})] if self.settings["dtypes"] else []),
        ]


def last_digit(element):
    return int(element["n"][0] if isinstance(element, dict) else element) % 10


class OptionsChooser(QueueChooser):
    """A queue with delays, back-off, expiry, keys or overflow."""

    timers = "delay_ms", "delay_ms", "retry_after_ms", "ttl_ms", "remember_ms", "max_hold_ms"
    timer_chance = 0.6

    def choose_settings(self):
        settings = super().choose_settings()
        pause = settings["retry_after_ms"]
        is_unique = self.timer == "remember_ms" or self.chance(0.5)
        remember_ms = self.time("remember_ms", None, None, None, NEVER, math.inf)
        return settings | {
            "retry_after_ms": self.pick(pause, (0, pause), (pause, 0), (0, 0, NEVER)),
            "ttl_ms": self.time("ttl_ms", None, None, NEVER),
            "unique_by": last_digit if is_unique else None,
            "remember_ms": remember_ms if is_unique else None,
            "overflow": self.pick("wait", "wait", "drop_oldest", "drop_oldest", "drop_newest"),
        }

    def number_to_write(self):
        """They are in no order, and few keys keep coming back."""
        keys = 10 if self.settings["remember_ms"] else 5
        return self.pick(1, 2, 3) * 10**5 + self.fresh() * 10 + self.random.randrange(keys)

    def delay(self):
        if self.timer == "delay_ms":
            return self.pick(None, SPAN)
        return NEVER if self.chance(0.03) else None


class PriorityChooser(OptionsChooser):
    opener = "priority_queue"

    def choose_settings(self):
        dtypes, shapes = self.pick((None, None), ("int32", ()), ("float64", ()))
        return super().choose_settings() | {"dtypes": dtypes, "shapes": shapes, "overflow": None}


class TopicChooser(QueueChooser):
    opener = "topic"
    timers = "timeout_ms", "linger_ms", "retry_after_ms", "max_hold_ms"
    timer_chance = 0.3

    def choose_settings(self):
        self._by_name = {name: self._subscription_settings() for name in "pq"}
        queue = super().choose_settings()
        return {name: queue[name] for name in ("shared_name", "dtypes", "shapes")}

    def _subscription_settings(self):
        return {
            "capacity": self.pick(None, 1, 1, 2, 3, 4),
            "overflow": self.pick("wait", "wait", "wait", "drop_oldest", "drop_newest"),
            "max_attempts": self.pick(None, 1, 2, 2),
            "retry_after_ms": self.time("retry_after_ms", 0, 0, 0, 0, NEVER),
        }

    def calls(self):
        reads = {self.dequeue: 4, self.dequeue_many: 3, self.dequeue_up_to: 3, self.lease: 14}
        reads |= {self.batches: 1, self.iterate: 1, self.close: 2}
        return {
            **{self._on_a_subscription(call): weight for call, weight in reads.items()},
            self.subscribe: 20,
            self.unsubscribe: 1,
            self.publish: 28,
            self.writer: 0.5,
            self.use_dead_letters: 3,
        }

    def _made_by(self, *methods):
        return [n for n in self.side.handles if self.side.calls[n].step.method in methods]

    def _handles(self, dead_letters=False):
        return self._made_by("dead_letters") if dead_letters else self._made_by("topic", "open")

    def _open_subscriptions(self):
        return [n for n in self._made_by("subscribe") if self.side.calls[n].is_open_block()]

    def _subscription(self):
        """Return one, now and then one whose block has ended."""
        found = self._open_subscriptions() if self.chance(0.95) else self._made_by("subscribe")
        return self.pick(*found) if found else None

    def _on_a_subscription(self, call):
        return lambda: (on := self._subscription()) and call(on)

    def _interest(self, step):
        if step.method == "subscribe":
            return 0.25 ** len(self._open_subscriptions())
        ends_a_subscription = step.method in ENDINGS and step.on in self.side.handles
        return 0.1 if ends_a_subscription else super()._interest(step)

    def reopen(self):
        return self.step(self.pick(*CLIENTS), "open", self.pick(NAME, "missing"))

    def subscribe(self):
        name = self.pick(None, "p", "p", "q")
        is_new = name is None or self.chance(0.05)
        settings = self._subscription_settings() if is_new else self._by_name[name]
        return self.step(self.handle(), "subscribe", name=name, **settings)

    def unsubscribe(self):
        return self.step(self.handle(), "unsubscribe", self.pick("p", "q"))

    def publish(self):
        return self.enqueue()._replace(method="publish")

    def use_dead_letters(self):
        step, on = super().use_dead_letters(), self._subscription()
        return on and step._replace(on=on) if step.on in self._handles() else step

    def bad_calls(self):
        return [
            ("publish", (1,), {"timeout_ms": -2}),
            ("subscribe", (0,), {}),
            ("subscribe", (1, "drop"), {}),
            ("subscribe", (), {"name": 3}),
            ("subscribe", (), {"max_attempts": 0}),
            ("unsubscribe", (None,), {}),
            *([("publish", ("text",), {})] if self.settings["dtypes"] else []),
        ]


class KeyedChooser(Chooser):
    """What barriers and maps share."""

    def keyed_settings(self):
        self.keys = self.pick([1, 2], [1, 2, 3, 10, -4], ["k", "l", "mm", "m"], [1, "1", b"1", 2])
        return {
            "shared_name": NAME,
            "capacity": self.pick(None, 1, 1, 2, 2, 3),
            "ttl_ms": self.time("ttl_ms", None, None, NEVER),
            "remember_ms": self.time("remember_ms", None, None, None, None, NEVER),
            "on_expire": self.pick(True, True, None),
        }

    def key(self):
        return self.pick(*self.keys)

    def discard(self):
        return self.step(self.handle(), "discard", self.key())


class BarrierChooser(KeyedChooser, CountedChooser):
    opener = "barrier"
    timers = "timeout_ms", "linger_ms", "ttl_ms", "ttl_ms", "remember_ms", "max_hold_ms"

    def choose_settings(self):
        dtypes, shapes = self.pick(
            (["int32"], [()]),
            (["int32", object], [(), ()]),
            (["int32", "float32"], None),
            ({"p": "int64", "q": object}, {"p": (), "q": ()}),
            (["int32", "int32", object], [(), (), ()]),
        )
        self.components = list(dtypes if isinstance(dtypes, dict) else range(len(dtypes)))
        return self.keyed_settings() | {"dtypes": dtypes, "shapes": shapes}

    def calls(self):
        return {
            self.insert: 16,
            self.insert_many: 14,
            self.take: 3,
            self.take_many: 7,
            self.lease: 6,
            self.batches: 1,
            self.iterate: 1,
            self.discard: 3,
            self.writer: 1,
        }

    def insert(self):
        return self.call("insert", self.pick(*self.components), self.key(), self.fresh())

    def insert_many(self):
        count = self.pick(0, 1, 2, 2, 2, 3)
        has_repeats = count > len(self.keys) or self.chance(0.25)
        keys = (self.random.choices if has_repeats else self.random.sample)(self.keys, k=count)
        values = [self.fresh() for _ in keys]
        return self.call("insert_many", self.pick(*self.components), keys, values)

    def take(self):
        return self.call("take")

    def take_many(self):
        return self.call(
            "take_many",
            self.count(),
            allow_small_batch=self.pick(None, True),
            wait_for_incomplete=self.pick(None, True),
            linger_ms=self.linger() if self.chance(0.6) else None,
        )

    def bad_calls(self):
        first = self.components[0]
        return [
            ("insert", (9, 1, 1), {}),
            ("insert", (first, [], 1), {}),
            ("insert", (first, 1, "text"), {}),
            ("insert_many", (first, [1, 2], [1]), {}),
            ("insert_many", (first, [1, []], [1, 2]), {}),
            ("take_many", (-1,), {}),
            ("take", (), {"timeout_ms": -2}),
            ("discard", ([],), {}),
        ]


class MapChooser(KeyedChooser):
    opener = "staging_map"
    timers = "timeout_ms", "ttl_ms", "ttl_ms", "remember_ms"

    def choose_settings(self):
        dtypes = self.pick(None, None, str, [str, str], {"p": str, "q": object}, [str, object, str])
        self.components = None
        if isinstance(dtypes, list | dict):
            self.components = list(dtypes if isinstance(dtypes, dict) else range(len(dtypes)))
        return self.keyed_settings() | {
            "dtypes": dtypes,
            "memory_limit": self.pick(None, None, 8, 12, 20),
            "ordered": self.chance(0.5),
        }

    def calls(self):
        return {
            self.stage: 26,
            self.unstage: 8,
            self.peek: 6,
            self.unstage_no_key: 8,
            self.iterate: 1,
            self.discard: 3,
            self.clear: 1,
            self.writer: 1,
        }

    def key(self):
        """Often a key that a call is waiting with."""
        waiting = [call.step for call in self.side.calls.values() if call.is_waiting()]
        keys = [step.args[0] for step in waiting if step.args]
        return self.pick(*keys) if keys and self.chance(0.4) else super().key()

    def indices(self, chance):
        if not self.components or not self.chance(chance):
            return None
        count = self.pick(1, 1, 2)
        return sorted(self.random.sample(self.components, count))

    def text(self):
        return str(self.fresh()) + "." * self.pick(0, 0, 0, 1, 3, 6)

    def stage(self):
        if not self.components:
            return self.call("stage", self.key(), self.text())
        indices = self.indices(0.7)
        parts = {component: self.text() for component in indices or self.components}
        if isinstance(self.settings["dtypes"], dict):
            return self.call("stage", self.key(), parts)
        return self.call("stage", self.key(), list(parts.values()), indices=indices)

    def unstage(self):
        return self.call("unstage", self.key(), indices=self.indices(0.4))

    def peek(self):
        return self.call("peek", self.key(), indices=self.indices(0.4))

    def unstage_no_key(self):
        return self.call("unstage_no_key", indices=self.indices(0.4))

    def clear(self):
        return self.step(self.handle(), "clear")

    def bad_calls(self):
        return [
            ("stage", ([], "text"), {}),
            ("stage", (self.key(), ["text"]), {"indices": [9]}),
            ("unstage", (self.key(),), {"indices": []}),
            ("peek", ([],), {}),
            ("unstage_no_key", (), {"timeout_ms": -2}),
            ("discard", ([],), {}),
        ]


class GroupChooser(Chooser):
    opener = "broadcast_group"
    endings = ["leave"], ENDINGS

    def choose_settings(self):
        self.rounds = self.pick(["r"], ["r", 1], ["r", 1, 2])
        self.operation = self.pick("sum", "mean", "max", None)
        return {"group_size": self.pick(1, 2, 2, 3, 3, 3, 4), "group_key": NAME}

    def calls(self):
        return {self.send: 10, self.recv: 14, self.member: 20, self.contribute: 20}

    def _member(self):
        """Return a member, now and then one whose block has ended."""
        members = list(self.side.members)
        seated = [number for number in members if self.side.calls[number].is_open_block()]
        members = seated if self.chance(0.95) else members
        return self.pick(*members) if members else None

    def _in_round(self, method, *args, on, **options):
        return self.call(method, *args, self.pick(*self.rounds), on=on, **options)

    def _broadcast(self, method, *args, **options):
        hint = self.pick(None, None, None, "copy")
        on = self._member() if self.chance(0.5) else None
        return self._in_round(method, *args, on=on, communication_hint=hint, **options)

    def _array(self):
        return np.full(2 if self.chance(0.9) else 1, self.fresh())

    def send(self):
        return self._broadcast("send", self.pick(self._array(), {"n": self._array()}, "text"))

    def recv(self):
        wanted = {"dtype": "int64"}, {"dtype": "float32"}, {"shape": (2,)}
        return self._broadcast("recv", **self.pick(*wanted) if self.chance(0.2) else {})

    def member(self):
        blocks = [call.step for call in self.side.calls.values() if call.is_open_block()]
        held = [step.args[0] for step in blocks if step.on not in self.side.fates]
        rank = self.random.randrange(self.settings["group_size"])
        return (rank not in held or self.chance(0.02)) and self.step(self.handle(), "member", rank)

    def contribute(self):
        member = self._member()
        operation = self.operation if self.chance(0.9) else self.pick("min", "prod", None)
        if operation is None:
            return member and self._in_round("all_gather", self._array(), on=member)
        return member and self._in_round("all_reduce", self._array(), on=member, op=operation)

    def bad_calls(self):
        return [
            ("member", (9,), {}),
            ("send", (1, []), {}),
            ("send", (1, "r"), {"communication_hint": "fast"}),
            ("recv", ("r",), {"timeout_ms": 1, "timeout_seconds": 1}),
            ("recv", ("r",), {"shape": (None,)}),
        ]


CHOOSERS = {
    "queue": QueueChooser,
    "queue-with-options": OptionsChooser,
    "priority-queue": PriorityChooser,
    "topic": TopicChooser,
    "barrier": BarrierChooser,
    "map": MapChooser,
    "group": GroupChooser,
}

"""Functions for steps that may run in other processes, which import this. So it stays light."""

import collections
import contextlib
import contextvars
import os
import random
import threading
import time

VARIABLE = contextvars.ContextVar("variable")


class Odd(BaseException):
    pass


class Journal:
    """What has happened, in order, in any thread or process."""

    def __init__(self, path):
        self.path = str(path)
        os.close(os.open(self.path, os.O_CREAT))

    def note(self, topic, entry):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, f"{(topic, entry)!r}\n".encode())
        os.close(descriptor)

    def read(self, topic):
        with open(self.path) as file:
            lines = [eval(line) for line in file if line.endswith("\n")]  # 3.11's `ast` races
        return [entry for each, entry in lines if each == topic]

    def wait_for(self, topic, count=1):
        deadline = time.monotonic() + 30
        while len(self.read(topic)) < count:
            assert time.monotonic() < deadline, f"{topic!r} never happened"
            time.sleep(0.001)


def as_array(value):
    import numpy as np

    return np.tile(value, (10_000, 1))


def from_array(array):
    assert (array == array[0]).all()
    return tuple(array[0].tolist())


class Fault(Exception):
    pass


class Resource:
    """It notes when it is entered and left, and can be used only between, and where it was made."""

    def __init__(self, journal, topic):
        self.journal, self.topic = journal, topic
        self.place, self.is_open = (os.getpid(), threading.get_ident()), False

    def use(self):
        assert self.is_open
        assert self.place == (os.getpid(), threading.get_ident())

    def __enter__(self):
        self.is_open = True
        self.journal.note(self.topic, "entered")
        return self

    def __exit__(self, *_):
        self.use()
        self.is_open = False
        self.journal.note(self.topic, "left")


class Plan:
    """What one random step does with each value."""

    def __init__(self, number, seed, fault_rate, faults, journal):
        self.number, self.seed, self.journal = number, seed, journal
        self.fault_rate, self.faults = fault_rate, faults
        self.tries = collections.Counter()

    def _rng(self, value, purpose):
        return random.Random(repr((self.seed, value, purpose)))

    def fault(self, value):
        rng = self._rng(value, "fault")
        return rng.choice(self.faults) if rng.random() < self.fault_rate else None

    def keeps(self, value):
        return self._rng(value, "keep").random() < 0.7

    def spread(self, value):
        count = self._rng(value, "spread").choice([0, 1, 1, 1, 2, 2, 20 if len(value) == 1 else 1])
        return [(*value, number) for number in range(count)]

    @contextlib.contextmanager
    def _call(self, value):
        self.journal.note(self.number, ("start", value))
        self.tries[value] += 1
        try:
            yield
            fault = self.fault(value)
            if fault == "always" or (fault == "flaky" and self.tries[value] == 1):
                raise Fault(self.number, value)
        finally:
            self.journal.note(self.number, ("end", value))

    def setup(self, is_async):
        def plain():
            return Resource(self.journal, f"setup {self.number}")

        @contextlib.asynccontextmanager
        async def on_the_loop():
            import asyncio

            await asyncio.sleep(0.001)
            with plain() as resource:
                yield resource
                await asyncio.sleep(0.001)

        return on_the_loop if is_async and self.seed < 0.7 else plain

    def function(self, kind, is_async):
        """It takes a value, or a resource and a value."""

        def value_of(arguments):
            for resource in arguments[:-1]:
                resource.use()
            return arguments[-1]

        def result(value):
            if kind == "flat_map":
                values = self.spread(value)
                return values if value[0] % 2 else (each for each in values)
            return self.keeps(value) if kind == "filter" else value

        def plain(*arguments):
            value = value_of(arguments)
            with self._call(value):
                time.sleep(self._rng(value, "time").choice([0, 0, 0, 0.0003]))
            return result(value)

        async def on_the_loop(*arguments):
            import asyncio

            value = value_of(arguments)
            seconds = self._rng(value, "time").choice([0, 0, 0.001, 0.003])
            with self._call(value):
                await asyncio.sleep(1e6 if self.fault(value) == "hang" else seconds)
            return result(value)

        async def generator(*arguments):
            for each in await on_the_loop(*arguments):
                yield each

        if not is_async:
            return plain
        return generator if kind == "flat_map" and self.seed < 0.5 else on_the_loop

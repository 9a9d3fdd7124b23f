"""One back end with its two clients: it takes steps, comes to rest, and says what it shows."""

import asyncio
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from agreement.steps import BLOCKS, CLIENTS, ENDINGS, OPENERS, PAUSE, with_span
from aioflow import Statistics
from aioflow.testing import wait_until_idle

WAITING = "waiting"
LOOKS = "size", "ready_size", "incomplete_size", "is_closed"


class Raised(NamedTuple):
    kind: str
    facts: dict[str, Any]


def raised(error):
    facts = {name: getattr(error, name, None) for name in ("enqueued", "reason", "rank")}
    return Raised(type(error).__name__, {k: v for k, v in facts.items() if v is not None})


def plain(value):
    """Return something that `==` can compare, and that tells types apart."""
    if isinstance(value, int | str | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        access = "writable" if value.flags.writeable else "read-only"
        return f"{access} {value.dtype}{list(value.shape)} {value.tolist()}"
    if dataclasses.is_dataclass(value):
        return repr(value) if isinstance(value, Statistics) else plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, tuple):
        return type(value).__name__, *map(plain, value)
    return repr(value)


async def outcome_of(call):
    try:
        return plain(await call)
    except Exception as error:
        return raised(error)


class Call:
    """A step that was started. A block stays open until a later step ends it."""

    def __init__(self, step):
        self.step = step
        self.outcome = WAITING
        self.answered = asyncio.Event()
        self.ending = asyncio.get_running_loop().create_future()
        self.task = None

    def report(self, outcome):
        self.outcome = outcome
        self.answered.set()

    def is_waiting(self):
        return self.outcome == WAITING

    def is_open_block(self):
        return not self.is_waiting() and not self.task.done()


class Side:
    def __init__(self, clients, span_ms):
        self.clients = dict(zip(CLIENTS, clients, strict=True))
        self.calls, self.handles, self.members = {}, {}, {}
        """Each by the number of the step that made it."""
        self.fates = {}
        """For each handle whose object has gone: "delete" or "reset"."""
        self.unsubscribed = set()
        """The handles of the named subscriptions that are no more."""
        self.waiting_before = []
        """The steps whose calls were waiting when the last one was taken."""
        self.capacity = None
        """As last listed."""
        self._span_ms = span_ms
        self._expired = []

    def can_take(self, step):
        """A step may refer to one that was left out, or to a call that has ended."""
        if step.method in ENDINGS:
            call = self.calls.get(step.on)
            is_running = call is not None and not call.task.done()
            return is_running and (step.method == "cancel" or call.is_open_block())
        return step.on is None or step.on in self.clients | self.handles | self.members

    async def take(self, step):
        self._expired.clear()
        self.waiting_before = [call.step for call in self.calls.values() if call.is_waiting()]
        if step.method == "cancel":
            self.calls[step.on].task.cancel()
        elif step.method in ENDINGS:
            self.calls[step.on].ending.set_result(step)
        elif step.method != PAUSE:
            call = self.calls[step.number] = Call(step)
            call.task = asyncio.create_task(self._run(call))
            if step.on in CLIENTS or step.method in ("member", "subscribe"):  # these never wait
                await call.answered.wait()

    async def _run(self, call):
        try:
            call.report(await self._perform(call))
        except (Exception, asyncio.CancelledError) as error:
            call.report(raised(error))

    async def _perform(self, call):
        number, on, method, args, options = call.step
        target = (self.clients | self.handles | self.members)[on]
        options = {k: with_span(v, self._span_ms) for k, v in options.items()}
        if options.get("on_expire"):
            options["on_expire"] = self._expired.append
        if method == "dead_letters":
            self.handles[number] = target.dead_letters
            if on in self.fates:
                self.fates[number] = self.fates[on]
            return "opened"
        started = getattr(target, method)(*args, **options)
        if method in BLOCKS:
            return await self._hold(call, started)
        result = await (anext(started) if method in ("batches", "__aiter__") else started)
        if method in OPENERS:
            self.handles[number] = result
            return "opened"
        if method == "unsubscribe":
            self.unsubscribed |= {
                each
                for each in self.handles
                if self.calls[each].step.options.get("name") == args[0] and each not in self.fates
            }
        if method in ("delete", "reset"):
            self.fates = dict.fromkeys(self.handles, method) | self.fates
        return plain(result)

    async def _hold(self, call, block):
        async with block as value:
            if call.step.method == "member":
                self.members[call.step.number] = value
            if call.step.method == "subscribe":
                self.handles[call.step.number] = value
                if call.step.on in self.fates:
                    self.fates[call.step.number] = self.fates[call.step.on]
            call.report(("entered", plain(value) if call.step.method == "lease" else None))
            ending = await call.ending
            if ending.method == "fail":
                raise KeyError(ending.number, "a long reason " * 6 * (ending.number % 2))
        return "left"

    async def view(self, turn):
        """Return what the calls and handles show.

        On Redis this is a round trip of every client, which sends what it owes and brings its
        news. The handles take turns at the calls that repeat a field of the statistics.
        """
        await wait_until_idle()
        looks = {(number, "statistics"): each.statistics() for number, each in self.handles.items()}
        if self.handles:
            number, handle = list(self.handles.items())[turn % len(self.handles)]
            looks |= {(number, m): getattr(handle, m)() for m in LOOKS if hasattr(handle, m)}
        seen = await asyncio.gather(*map(outcome_of, looks.values()))
        await wait_until_idle()
        return {
            **{(number, "outcome"): call.outcome for number, call in self.calls.items()},
            **dict(zip(looks, seen, strict=True)),
            (None, "on_expire"): sorted(repr(plain(each)) for each in self._expired),
        }

    async def listing(self, turn):
        listed = await self.clients[CLIENTS[turn % 2]].list()
        self.capacity = listed[0].statistics.capacity if listed else None
        return {(None, "list"): plain(listed)}

    def fate_of(self, step):
        """Say how the object has gone that a step opened or was made on, if it has."""
        while step.number not in self.handles and step.on in self.calls:
            step = self.calls[step.on].step
        return self.fates.get(step.number)

    def subscription_of(self, step):
        """Return the step that made the subscription which a step concerns, if there is one."""
        while step.method != "subscribe" and step.on in self.calls:
            step = self.calls[step.on].step
        return step if step.method == "subscribe" else None

    async def finish(self):
        tasks = [call.task for call in self.calls.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.clients["a"].reset()

"""Saying who waits for what. It is all read off the tasks' stacks, so waiting costs no more."""

import asyncio
import gc
import inspect
import linecache
import os
import traceback
from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent
from types import FrameType
from typing import Any

from aioflow._waiting.rules import Rules
from aioflow._waiting.task_driver import TaskDriver
from aioflow._workers.cancelling import Canceller
from aioflow._workers.portal import running_loop

_LIBRARIES = {"aioflow", "anyio", "asyncio", "contextlib", "pytest_asyncio"}
_MOST = 50


def _frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """Yield a suspended task's frames, outermost first."""
    step: Any = task.get_coro()
    while step is not None:
        prefix = next((p for p in ("cr", "gi", "ag") if hasattr(step, f"{p}_frame")), None)
        if prefix is None:  # the wrappers made by `__await__` and `__anext__` have no attributes
            inner = gc.get_referents(step)
            step = next((s for s in inner if inspect.iscoroutine(s) or inspect.isasyncgen(s)), None)
            continue
        frame = getattr(step, f"{prefix}_frame")
        if frame is not None:
            yield frame
        if frame is not None and frame.f_code is Canceller.run.__code__:  # which steps it by hand
            step = frame.f_locals.get("coroutine")
        else:
            step = getattr(step, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")


def _source_line(frames: list[FrameType]) -> str:
    users = [f for f in frames if f.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES]
    if not users:
        return ""
    path, number = users[-1].f_code.co_filename, users[-1].f_lineno
    shown = path.removeprefix(os.getcwd() + os.sep)
    line = linecache.getline(path, number).strip()
    return f"\n  {shown}:{number} in {users[-1].f_code.co_name}\n    {line}".rstrip()


def place_of(task: asyncio.Task[Any]) -> str:
    """Say where a suspended task is: in the user's code if it has any, else in a library's."""
    frames = list(_frames(task))
    outermost = "".join(f" {f.f_code.co_filename}:{f.f_lineno}" for f in frames[:1])
    return _source_line(frames) or outermost


def _driven(frames: list[FrameType]) -> dict[str, Any]:
    """Return the `operation` that these frames wait in, and its `caller`."""
    return next((dict(f.f_locals) for f in frames if f.f_code is TaskDriver.run.__code__), {})


def _limited(entries: list[str], what: str) -> list[str]:
    more = len(entries) - _MOST
    return entries[:_MOST] + ([f"... and {more} more {what}"] if more > 0 else [])


def _by_name(tasks: Iterable[asyncio.Task[Any]]) -> list[asyncio.Task[Any]]:
    return sorted(tasks, key=lambda task: (len(task.get_name()), task.get_name()))


def describe_tasks(tasks: Iterable[asyncio.Task[Any]]) -> str:
    entries = []
    for task in _by_name(tasks):
        frames = list(_frames(task))
        operation = _driven(frames).get("operation")
        entry = f"Task {task.get_name()!r}{_source_line(frames)}\n  waits in "
        if operation is not None:
            entry += operation.describe().replace("\n", "\n  ")
        else:
            inner = frames[-1] if frames else None
            entry += "no Python code" if inner is None else f"{inner.f_code.co_qualname}()"
        entries.append(entry)
    return "\n\n".join(_limited(entries, "tasks"))


def describe_death(name: str, error: BaseException) -> str:
    return f"Task {name!r} died:\n" + indent("".join(traceback.format_exception(error)), "  ")


def describe_objects(objects: Sequence[Rules[Any]]) -> str:
    loops = {waiter.caller.loop for each in objects for waiter in each.waiters()}
    places = {}
    for loop in filter(None, {*loops, running_loop()}):
        for task in asyncio.all_tasks(loop):
            frames = list(_frames(task))
            place = f" in task {task.get_name()!r}{_source_line(frames)}"
            places[_driven(frames).get("caller")] = place
    entries = []
    for each in objects:
        calls = [f"{w.call()} waits{places.get(w.caller.acts_for(), '')}" for w in each.waiters()]
        entries.append(
            "\n".join([repr(each), *(indent(c, "  ") for c in _limited(calls, "waiters"))])
        )
    return "\n".join(_limited(entries, "objects"))

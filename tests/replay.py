"""Replays recorded scenarios on any back end."""

import asyncio
import json
from pathlib import Path

import numpy as np

import aioflow

ERRORS = {
    "cancelled": aioflow.ClosedError,
    "out_of_range": aioflow.OutOfRangeError,
    "invalid_argument": aioflow.InvalidArgumentError,
    "resource_exhausted": aioflow.ResourceExhaustedError,
    "deadline_exceeded": aioflow.DeadlineExceededError,
}
SCENARIOS = [
    json.loads(line)
    for name in ("public", "differences")
    for line in (Path(__file__).parent / "data" / f"{name}.jsonl").read_text().splitlines()
]


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def settings_of(scenario):
    settings = dict(scenario["attrs"])
    if scenario["kind"] == "broadcast":
        del settings["dtypes"]
    if scenario["kind"] == "ordered_map":
        settings["ordered"] = True
    return settings


async def call(target, dtypes, op, args):
    """Make one recorded call, and return its result in the recorded form."""
    args = dict(args)
    args.pop("member", None)
    if op in ("enqueue", "enqueue_many"):
        return await getattr(target, op)(tuple(args.pop("values")), **args)
    if op in ("dequeue_many", "dequeue_up_to"):
        return plain(await getattr(target, op)(args.pop("n"), **args))
    if op == "insert_many":
        part = args.pop("component_index"), args.pop("keys"), args.pop("values")[0]
        return await target.insert_many(*part, **args)
    if op == "take_many":
        batch = await target.take_many(args.pop("n"), **args)
        return dict(zip(batch._fields, plain(batch), strict=True))
    if op == "unstage_no_key":
        return dict(zip(("key", "values"), plain(await target.unstage_no_key(**args)), strict=True))
    if op in ("send", "recv"):
        dtype = "str" if dtypes[0] == "string" else dtypes[0]
        if op == "send":
            return [plain(await target.send(np.array(args.pop("values")[0], dtype), **args))]
        return [plain(await target.recv(dtype=dtype, **args))]
    return plain(await getattr(target, op)(**args))


def outcome(task):
    if not task.done():
        return "blocked"
    for name, kind in ERRORS.items():
        # By name, since the released client has classes of its own.
        if kind.__name__ in [base.__name__ for base in type(task.exception()).__mro__]:
            return {"error": name}
    return {"ok": task.result()}


async def replay(scenario, target, settle):
    """Run the steps on `target`. `settle()` must return once nothing more is going to happen."""
    blocked = {}
    try:
        for index, step in enumerate(scenario["steps"]):
            started = call(target, scenario["attrs"]["dtypes"], step["op"], step["args"])
            task = blocked[str(index)] = asyncio.create_task(started)
            if "timeout_ms" in step["args"]:
                await asyncio.wait([task])
            await settle()
            ended = {i: outcome(blocked.pop(i)) for i in list(blocked) if blocked[i].done()}
            got = {"then": ended.pop(str(index), "blocked"), "wakes": ended}
            want = {"then": step["then"], "wakes": step["wakes"]}
            assert got == want, f"{scenario['id']}, step {index}: {step['op']}({step['args']})"
    finally:
        for task in blocked.values():
            task.cancel()
        await asyncio.gather(*blocked.values(), return_exceptions=True)

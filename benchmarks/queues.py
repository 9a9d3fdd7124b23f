"""Each object queue, as a pair of coroutine functions: `put` and `get`."""

import asyncio
import importlib
import math
import warnings

import anyio

import aioflow

from .harness import installed

warnings.filterwarnings("ignore", "Unclosed <MemoryObject", ResourceWarning)


def ours(capacity):
    queue = aioflow.FIFOQueue(capacity)
    return queue.enqueue, queue.dequeue


def standard(capacity):
    queue = asyncio.Queue(capacity or 0)
    return queue.put, queue.get


def anyio_stream(capacity):
    send, receive = anyio.create_memory_object_stream(capacity or math.inf)
    return send.send, receive.receive


def optional(package):
    def make(capacity):
        queue = importlib.import_module(package).Queue(capacity or 0)
        if package == "aiologic":
            return queue.async_put, queue.async_get
        return queue.async_q.put, queue.async_q.get

    return make if installed(package) else None


OTHERS = {package: optional(package) for package in ("janus", "culsans", "aiologic")}
EVERY = {"aioflow": ours, "`asyncio.Queue`": standard, "anyio memory stream": anyio_stream} | {
    name: make for name, make in OTHERS.items() if make
}

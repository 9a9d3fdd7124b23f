"""Broadcast and `all_reduce` between processes, against torch's gloo, and the bytes they move."""

import asyncio
import contextlib
import multiprocessing
import os
import shutil
import tempfile
import time
from functools import partial

import numpy as np
from servers import Server

import aioflow
from aioflow._stored import shared_memory

from .harness import compare, header, installed, row


def member(rank, size, reduces, uses_gloo, url, rendezvous, together, pipe):
    """Take part in one round per order. Members read every page of what they get."""
    weights, host = np.ones((4 if reduces else 16) << 20, "float32"), shared_memory.host
    expected = sum(range(1, size + 1)) if reduces else 1
    if uses_gloo:
        import torch
        import torch.distributed as distributed

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)

    async def one_round(me, step, way):
        if way == "gloo" and reduces:
            distributed.all_reduce(torch.from_numpy(weights))
        elif way == "gloo":
            distributed.broadcast(torch.from_numpy(weights), 0)
        elif reduces:
            return await me.all_reduce(weights, step)
        else:
            return await (me.recv(step) if rank else me.send(weights, step))
        return weights

    async def serve():
        async with aioflow.connect(url, lease_ms=600_000) as backend:
            group = await backend.broadcast_group(size, rendezvous)
            async with group.member(rank) as me:
                for step, way in enumerate(iter(pipe.recv, None)):
                    shared_memory.host = host if way == "memory" else lambda: None
                    weights.fill(rank + 1)  # gloo works in place
                    together.wait()
                    began = time.perf_counter()
                    got = await one_round(me, step, way)
                    assert (got[::1024] == expected).all()
                    ended = time.perf_counter()
                    await group.statistics()
                    together.wait()
                    del got
                    pipe.send((began, ended))

    asyncio.run(serve())


@contextlib.contextmanager
def members(url, size, reduces, uses_gloo):
    context = multiprocessing.get_context("spawn")
    together, pipes = context.Barrier(size), [context.Pipe() for _ in range(size)]

    def rate(way):
        for pipe, _ in pipes:
            pipe.send(way)
        began, ended = zip(*(pipe.recv() for pipe, _ in pipes), strict=True)
        return 1 / (max(ended) - min(began))

    with tempfile.TemporaryDirectory() as folder:
        shared = size, reduces, uses_gloo, url, f"{folder}/rendezvous", together
        processes = [
            context.Process(target=member, args=(n, *shared, end), daemon=True)
            for n, (_, end) in enumerate(pipes)
        ]
        for process in processes:
            process.start()
        for _, end in pipes:
            end.close()
        yield rate
        for (pipe, _), process in zip(pipes, processes, strict=True):
            pipe.send(None)
            process.join()


def table(url):
    has_torch = installed("torch")
    with members(url, 4, reduces=False, uses_gloo=has_torch) as broadcast:
        gloo = has_torch and partial(broadcast, "gloo")
        for way, most_times_as_long in (("memory", 0.75), ("Redis alone", 4.5)):
            peers = [("torch's gloo", gloo, round(1 / most_times_as_long, 3))]
            yield f"Broadcast 64 MB to 3 processes, by {way}", partial(broadcast, way), peers
    with members(url, 3, reduces=True, uses_gloo=has_torch) as reduce:
        gloo = has_torch and partial(reduce, "gloo")
        for way, floor in (("memory", 1.0), ("Redis alone", None)):
            peers = [("torch's gloo", gloo, floor)]
            yield f"`all_reduce` of 16 MB on 3 processes, by {way}", partial(reduce, way), peers


def bytes_moved(server):
    header("Members", "MB through the server", "For each member, in values of 16 MB")
    for size in (3, 6, 12):
        with members(server.url, size, reduces=True, uses_gloo=False) as reduce:
            server.admin.config_resetstat()
            reduce("Redis alone")
        counts = server.admin.info("stats")
        megabytes = (counts["total_net_input_bytes"] + counts["total_net_output_bytes"]) / 2**20
        row(size, f"{megabytes:.0f}", f"{megabytes / size / 16:.2f}")


def main(args):
    if not shutil.which("redis-server"):
        return print("Skipped: redis-server is not installed.")
    with Server() as server:
        compare(table(server.url), args.only, args.rounds)
        if not args.only:
            print()
            bytes_moved(server)

"""The embedding service with and without batching, under closed-loop load on loopback."""

import asyncio
import contextlib
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

from helpers import ROOT, free_port
from test_embedding_service import http, until

from .harness import header, interleave, row

TEXTS = [line for line in topics["types"].splitlines() if len(line.split()) > 8][:256]


async def load(port, clients):
    texts, delays = iter(TEXTS), []

    async def client():
        for text in texts:
            began = time.perf_counter()
            status, _ = await http(port, "/embed", {"text": text})
            assert status == 200
            delays.append((time.perf_counter() - began) * 1000)

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return len(TEXTS) / (time.perf_counter() - began), delays


def main(args):
    ports = {1: free_port(), 32: free_port()}
    with contextlib.ExitStack() as stack:
        for size, port in ports.items():
            command = [sys.executable, ROOT / "examples/embedding_service.py", "--port", str(port)]
            server = subprocess.Popen([*command, "--max-batch-size", str(size)])
            stack.enter_context(server)
            stack.callback(server.terminate)
            asyncio.run(until(port))
        header(
            "Clients", "Largest batch", "Requests per s (range)", "Median, ms", "99th percentile"
        )
        for clients in (1, 64):
            runs = [lambda p=p, n=clients: asyncio.run(load(p, n)) for p in ports.values()]
            for size, results in zip(ports, interleave(runs, rounds=5), strict=True):
                rates = sorted(rate for rate, _ in results)
                cuts = statistics.quantiles([d for _, delays in results for d in delays], n=100)
                spread = f"{statistics.median(rates):.0f} ({rates[0]:.0f} to {rates[-1]:.0f})"
                row(clients, size, spread, f"{cuts[49]:.1f}", f"{cuts[98]:.1f}")

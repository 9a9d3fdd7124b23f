"""The embedding service with and without batching, under closed-loop load on loopback."""

import asyncio
import contextlib
import random
import statistics
import subprocess
import sys
import time
from pydoc_data.topics import topics

from helpers import ROOT, free_port
from services import http, until

from .harness import header, interleave, row

_WORDS, _RANDOM = topics["types"].split(), random.Random(0)
# Of mixed length: a median of 15 words, and a tail of up to 150.
_LENGTHS = [min(150, 1 + int(_RANDOM.lognormvariate(2.7, 1))) for _ in range(256)]
TEXTS = [" ".join(_WORDS[20 * n : 20 * n + length]) for n, length in enumerate(_LENGTHS)]
BATCHING = {
    "None": ["--max-batch-size", "1", "--token-budget", "0"],
    "32 of any length": ["--token-budget", "0"],
    "Length buckets, 1,024 tokens": [],
}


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
    ports = {batching: free_port() for batching in BATCHING}
    with contextlib.ExitStack() as stack:
        for batching, port in ports.items():
            command = [sys.executable, ROOT / "examples/embedding_service.py", "--port", str(port)]
            server = subprocess.Popen([*command, *BATCHING[batching]])
            stack.enter_context(server)
            stack.callback(server.terminate)
            asyncio.run(until(port))
        header("Clients", "Batching", "Requests per s (range)", "Median, ms", "99th percentile")
        for clients in (1, 64):
            runs = [lambda p=p, n=clients: asyncio.run(load(p, n)) for p in ports.values()]
            for batching, results in zip(ports, interleave(runs, rounds=3), strict=True):
                rates = sorted(rate for rate, _ in results)
                cuts = statistics.quantiles([d for _, delays in results for d in delays], n=100)
                spread = f"{statistics.median(rates):.0f} ({rates[0]:.0f} to {rates[-1]:.0f})"
                row(clients, batching, spread, f"{cuts[49]:.1f}", f"{cuts[98]:.1f}")

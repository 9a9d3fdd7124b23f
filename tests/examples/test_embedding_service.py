"""Drives the example service, with its real model, over loopback HTTP."""

import asyncio
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import ROOT, free_port
from services import fetch, http, send, serving, until

pytestmark = pytest.mark.real_time
TEXTS = [f"{'a very ' * (n % 11)}long sentence about topic {n}" for n in range(30)] + [
    "",
    "猫 " * 999,
]


async def test_batched_equals_unbatched_and_sigterm_drains(model_folder):
    from embedding_service import Embedder

    port = free_port()
    command = [sys.executable, ROOT / "examples/embedding_service.py", "--model", model_folder]
    with subprocess.Popen([*command, "--port", str(port), "--linger-ms", "2000"]) as server:
        try:
            await until(port)
            answers = await asyncio.gather(*(http(port, "/embed", {"text": t}) for t in TEXTS))
            await until(port, batches=3, total_out=32)  # of up to 16, 32 and 256 tokens
            assert (
                b'aioflow_batch_size_count{container="",kind="Batcher",name="embeddings"} 3.0'
                in await fetch(port, "/metrics")
            )
            for bad in ({"text": "\ud800"}, {"text": "x", "timeout_ms": float("nan")}, {}):
                assert (await http(port, "/embed", bad))[0] == 422
            last = asyncio.create_task(http(port, "/embed", {"text": "accepted before SIGTERM"}))
            await until(port, total_in=33)
            server.terminate()
            assert (await last)[0] == 200
            assert server.wait(30) in (0, -signal.SIGTERM)
        finally:
            server.kill()
    embedder = Embedder(model_folder)
    for text, (status, answer) in zip(TEXTS, answers, strict=True):
        alone = {name: np.array([ids], "int64") for name, ids in embedder.tokenize(text).items()}
        assert status == 200
        np.testing.assert_allclose(answer["embedding"], embedder(alone)[0], atol=1e-5)


async def test_overload_deadline_and_dropped_connections(model_folder):
    from embedding_service import Embedder, create_app

    gate, rows = threading.Event(), []

    class Gated(Embedder):
        def __call__(self, batch):
            rows.append(len(batch["input_ids"]))
            gate.wait(60)
            return super().__call__(batch)

    async with serving(create_app(Gated(model_folder), capacity=32), gate.set) as port:
        running = asyncio.create_task(http(port, "/embed", {"text": "running"}))
        await until(port, batches=1)
        assert (await http(port, "/embed", {"text": "late", "timeout_ms": 5}))[0] == 504
        clients = [await send(port, "/embed", {"text": "dropped"}) for _ in range(32)]
        await until(port, size=32)
        assert (await http(port, "/embed", {"text": "one too many"}))[0] == 503
        for _, writer in clients:
            writer.close()
        await until(port, size=0, rejected=1)
        gate.set()
        assert (await running)[0] == 200
    assert rows == [1]

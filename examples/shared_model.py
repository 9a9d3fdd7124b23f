"""Let several web workers share one model process, through a queue and a map.

shared_model.py model             Loads the model, once. Kill it and start it again: callers wait.
shared_model.py web --workers 4   POST /embed {"text": "..."} gives {"embedding": [...]}, or 504.

They meet in a SQLite file, or on Redis with --url redis://HOST. Give both the same --url and
--wait-ms, and start them in either order.

A worker queues each text under a new key, and waits for that key in the map. The model only borrows
requests, so those that it holds when it dies go back to the queue.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import uuid
from pathlib import Path

import numpy as np
import uvicorn
from embedder import MODEL, Embedder
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from serving import refuse, store_is_down, unless_disconnected

import aioflow

MAX_BATCH_SIZE = 16
MAX_CHARACTERS = 10_000
LEASE_MS = 2000  # how soon the requests of a dead model process go back


@contextlib.asynccontextmanager
async def open_objects(url, wait_ms):
    """Nothing stays in either object for longer than a caller waits, so neither can pile up."""
    async with aioflow.connect(
        url, container="shared-model", lease_ms=LEASE_MS, max_stall_ms=30_000
    ) as backend:
        requests = await backend.fifo_queue("requests", ttl_ms=wait_ms)
        # A model that dies just after it has answered is given those requests again.
        # With `remember_ms`, the map drops their second answers.
        answers = await backend.staging_map("answers", ttl_ms=wait_ms, remember_ms=wait_ms)
        yield requests, answers


# The model process


def embed_texts(embedder, texts):
    rows = [embedder.tokenize(text)["input_ids"] for text in texts]
    ids = np.zeros((len(rows), max(map(len, rows))), "int64")
    mask = np.zeros_like(ids)
    for number, row in enumerate(rows):
        ids[number, : len(row)] = row
        mask[number, : len(row)] = 1
    return embedder({"input_ids": ids, "attention_mask": mask})


async def is_settled(answers, key):
    """Tell whether a request already has an answer, or the `None` of a caller that has gone."""
    try:
        await answers.peek(key, timeout_ms=0)
    except aioflow.DeadlineExceededError:
        return False
    return True


async def answer_batch(embedder, batch, answers):
    settled = await asyncio.gather(*(is_settled(answers, key) for key, _ in batch))
    wanted = {key: text for (key, text), skip in zip(batch, settled, strict=True) if not skip}
    if wanted:
        vectors = await asyncio.to_thread(embed_texts, embedder, wanted.values())
        await asyncio.gather(*map(answers.stage, wanted, vectors))


async def run_model(embedder, url, wait_ms):
    async with open_objects(url, wait_ms) as (requests, answers):
        print("The model is ready", flush=True)
        while True:
            async with requests.lease(MAX_BATCH_SIZE) as batch:
                await answer_batch(embedder, batch, answers)


async def until_sigterm(call):
    """End as on Ctrl-C, by a cancellation, so that borrowed requests go back at once."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await call


# The web workers


class Query(BaseModel):
    text: str = Field(min_length=1, max_length=MAX_CHARACTERS)


@contextlib.asynccontextmanager
async def lifespan(app):
    """Each worker is a process, and needs a connection of its own."""
    url, wait_ms = os.environ["SHARED_MODEL_URL"], int(os.environ["SHARED_MODEL_WAIT_MS"])
    async with open_objects(url, wait_ms) as (requests, answers):
        yield {"requests": requests, "answers": answers, "wait_ms": wait_ms}


app = FastAPI(
    lifespan=lifespan,
    exception_handlers={RequestValidationError: refuse, aioflow.BackendError: store_is_down},
)


@app.exception_handler(aioflow.DeadlineExceededError)
async def too_late(request, error):
    return JSONResponse({"detail": "the model did not answer in time"}, 504)


@app.post("/embed")
async def embed(query: Query, request: Request):
    state, key = request.state, uuid.uuid4().hex
    await state.requests.enqueue((key, query.text))
    try:
        answer = state.answers.unstage(key, timeout_ms=state.wait_ms)
        vector = await unless_disconnected(request, answer)
    except (HTTPException, aioflow.DeadlineExceededError):
        # The caller has gone. A request cannot be taken out of the queue, so tell the model.
        await state.answers.stage(key, None)
        raise
    return JSONResponse({"embedding": vector.tolist(), "worker": os.getpid()})


async def check_store(url, wait_ms):
    """Fail once, here, on a wrong URL or setting, and not in every worker."""
    async with open_objects(url, wait_ms):
        pass


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["model", "web"])
    parser.add_argument("--url", default="sqlite:///shared_model.db")
    parser.add_argument("--wait-ms", type=int, default=30_000, help="how long a caller waits")
    parser.add_argument(
        "--model", type=Path, help=f"a folder with tokenizer.json and onnx/model.onnx ({MODEL})"
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    for name in ("tokenizer.json", "onnx/model.onnx"):
        if args.model and not (args.model / name).is_file():
            parser.error(f"{args.model / name} is missing")
    try:
        asyncio.run(check_store(args.url, args.wait_ms))
    except (aioflow.BackendError, aioflow.InvalidArgumentError) as error:
        parser.error(str(error))

    if args.role == "model":
        asyncio.run(until_sigterm(run_model(Embedder(args.model), args.url, args.wait_ms)))
    else:
        os.environ.update(SHARED_MODEL_URL=args.url, SHARED_MODEL_WAIT_MS=str(args.wait_ms))
        uvicorn.run("shared_model:app", port=args.port, workers=args.workers, access_log=False)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()

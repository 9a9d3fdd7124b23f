"""Serve sentence embeddings, batching the requests that arrive together.

POST /embed {"text": "...", "timeout_ms": 500} gives {"embedding": [...]}; 503 under overload and
504 on the deadline. GET /statistics gives the batcher's, and GET /metrics the same for Prometheus.
SIGTERM answers what was accepted first.

A batch is padded to its longest text. So only texts of about one length share a batch, and a budget
of tokens bounds how long it takes.
"""

import argparse
import contextlib
import dataclasses
from pathlib import Path

import prometheus_client
import uvicorn
from embedder import MAX_TOKENS, MODEL, Embedder, bucket
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field
from serving import refuse, unless_disconnected

import aioflow
import aioflow.metrics

MAX_CHARACTERS = 10_000


class Query(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)
    timeout_ms: float = Field(default=10_000, gt=0, le=60_000)


def create_app(embedder, max_batch_size=32, linger_ms=0, capacity=256, token_budget=1024):
    by_length = {"key": bucket, "weight": bucket, "max_batch_weight": token_budget}
    names = ("input_ids", "attention_mask")
    batcher = aioflow.Batcher(
        embedder,
        max_batch_size=max_batch_size,
        linger_ms=linger_ms,
        capacity=capacity,
        dtypes=dict.fromkeys(names, "int64"),
        shapes=dict.fromkeys(names, (None,)),
        reject_when_full=True,
        name="embeddings",
        **(by_length if token_budget else {}),
    )
    aioflow.metrics.register_prometheus()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with batcher:
            yield

    app = FastAPI(lifespan=lifespan, exception_handlers={RequestValidationError: refuse})

    @app.post("/embed")
    async def embed(query: Query, request: Request):
        call = batcher.submit(embedder.tokenize(query.text), timeout_ms=query.timeout_ms)
        try:
            vector = await unless_disconnected(request, call)
        except (aioflow.OverloadedError, aioflow.ClosedError) as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        except aioflow.DeadlineExceededError as error:
            raise HTTPException(504, str(error)) from None
        return JSONResponse({"embedding": vector.tolist()})

    @app.get("/statistics")
    async def statistics():
        return dataclasses.asdict(await batcher.statistics())

    @app.get("/metrics")
    def metrics():
        text = prometheus_client.generate_latest()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, help=f"a folder with tokenizer.json and onnx/model.onnx ({MODEL})"
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-batch-size", type=int, default=32)
    parser.add_argument("--linger-ms", type=float, default=0)
    parser.add_argument("--capacity", type=int, default=256)
    parser.add_argument(
        "--token-budget", type=int, default=1024, help="0 for batches of any lengths"
    )
    args = parser.parse_args()
    if 0 < args.token_budget < MAX_TOKENS:
        parser.error(f"--token-budget must be 0, or at least {MAX_TOKENS} for the longest text")
    for name in ("tokenizer.json", "onnx/model.onnx"):
        if args.model and not (args.model / name).is_file():
            parser.error(f"{args.model / name} is missing")
    try:
        settings = args.max_batch_size, args.linger_ms, args.capacity, args.token_budget
        app = create_app(Embedder(args.model), *settings)
    except aioflow.InvalidArgumentError as error:
        parser.error(str(error))
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()

"""Stream a language model's text over HTTP, with continuous batching.

POST /generate {"prompt": "...", "max_tokens": 50} streams the text that follows the prompt, or
gives 503 if every place is taken. GET /statistics gives the batcher's, and the number of streams.
SIGTERM lets the streams finish first.

A batch is one step of the model. Each request submits itself again for each token, so a late one
joins at the next step, and one that has ended or left is simply not in it.
"""

import argparse
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from language_model import END_OF_TEXT, FILES, MODEL, Generation, LanguageModel
from pydantic import BaseModel, Field
from serving import refuse

import aioflow

MAX_CHARACTERS = 10_000
MAX_PROMPT_TOKENS = 256  # a prompt is read in one step, for which the other streams wait
MAX_NEW_TOKENS = 512


class Query(BaseModel):
    prompt: str = Field(min_length=1, max_length=MAX_CHARACTERS)
    max_tokens: int = Field(default=50, ge=1, le=MAX_NEW_TOKENS)
    seed: int | None = Field(default=None, ge=0, lt=2**64)


def create_app(model, max_streams=8):
    streams = set()
    # Every stream fits in one batch, and none is ever refused here: `admit` sets the limit.
    batcher = aioflow.Batcher(model, max_batch_size=max_streams, capacity=None)

    async def write(generation, max_tokens):
        """Yield the new text. The server cancels this when its client disconnects."""
        decoder = model.tokenizer.decode_stream()
        for _ in range(max_tokens):
            token = await batcher.submit(generation)
            if token == END_OF_TEXT:
                break
            if text := decoder.step(token):  # a character may take several tokens
                yield text

    async def admit(query: Query):
        """Refuse a request before its status is sent, or hold a place until its response ends."""
        prompt_ids = model.tokenizer.encode(query.prompt).ids
        if len(prompt_ids) > MAX_PROMPT_TOKENS:
            raise HTTPException(422, f"the prompt has more than {MAX_PROMPT_TOKENS} tokens")
        if len(streams) >= max_streams:
            raise HTTPException(503, "every place is taken", {"Retry-After": "1"})
        stream = write(Generation(prompt_ids, query.seed), query.max_tokens)
        streams.add(stream)
        try:
            yield stream
        finally:
            streams.remove(stream)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with batcher:
            yield

    app = FastAPI(lifespan=lifespan, exception_handlers={RequestValidationError: refuse})

    @app.post("/generate")
    async def generate(stream: Annotated[AsyncIterator[str], Depends(admit)]):
        return StreamingResponse(stream, media_type="text/plain")

    @app.get("/statistics")
    async def statistics():
        return dataclasses.asdict(await batcher.statistics()) | {"streams": len(streams)}

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help=f"a folder with {' and '.join(FILES)} ({MODEL})")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-streams", type=int, default=8)
    args = parser.parse_args()
    if args.max_streams < 1:
        parser.error("--max-streams must be at least 1")
    for name in FILES:
        if args.model and not (args.model / name).is_file():
            parser.error(f"{args.model / name} is missing")
    app = create_app(LanguageModel(args.model), args.max_streams)
    uvicorn.run(app, port=args.port, access_log=False)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()

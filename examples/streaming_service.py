"""Stream generated text over HTTP, many clients to a batch. A client that leaves frees its row.

GET /generate?prompt=the&words=50 streams words from a Markov chain of Python's own manual, which
stands in for a language model. GET /statistics gives the batcher's.
"""

import argparse
import collections
import dataclasses
import itertools
import random
import time
from pydoc_data.topics import topics

import uvicorn
from fastapi import FastAPI, Query
from fastapi.responses import StreamingResponse

import aioflow

STEP_SECONDS = 0.02
WORDS = topics["types"].split()
FOLLOWERS = collections.defaultdict(list)
for word, follower in itertools.pairwise(WORDS):
    FOLLOWERS[word].append(follower)


@aioflow.batch(max_batch_size=16, linger_ms=5)
def generate(requests):
    """Yield the next word of every `(prompt, length)`. A step costs as much for one as for all."""
    last = [prompt.rpartition(" ")[2] for prompt, _ in requests]
    for step in itertools.count():
        time.sleep(STEP_SECONDS)
        last = [random.choice(FOLLOWERS.get(word, WORDS)) for word in last]
        rows = zip(last, requests, strict=True)
        yield [word if step < length else aioflow.DONE for word, (_, length) in rows]


app = FastAPI()


@app.get("/generate")
async def stream(prompt: str, words: int = Query(50, ge=1, le=10_000)):
    async def text():  # the server cancels this when its client disconnects
        async with generate.stream((prompt, words)) as chunks:
            async for word in chunks:
                yield word + " "

    return StreamingResponse(text(), media_type="text/plain")


@app.get("/statistics")
async def statistics():
    return dataclasses.asdict(generate.statistics_nowait())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, port=parser.parse_args().port, access_log=False)

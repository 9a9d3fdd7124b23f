"""A fuzzy search over lines of text, whose tasks are cancelled all along: demo.py [QUERY] [FILE...]

    lines -> pipeline -> batcher: spelling -\\
                                             barrier -> 3 scorers -> best lines
    lines -> thread: words -----------------/              ^
                                                query -> broadcast

Every line still gets exactly one score. The progress bars need the `progress` extra.
"""

import argparse
import asyncio
import contextlib
import heapq
import os
import re
import signal
import sys
import zlib
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import aioflow

BUCKETS = 512
SCORERS = 3
CHUNK = 100


def hashed(tokens):
    """Return a unit vector that counts the tokens."""
    buckets = [zlib.crc32(token.encode(errors="replace")) % BUCKETS for token in tokens]
    counts = np.bincount(buckets, minlength=BUCKETS)
    return (counts / (np.linalg.norm(counts) or 1)).astype("float32")


def words(lines):
    return np.array([hashed(re.findall(r"\w+", line.casefold())) for line in lines])


def spelling(lines):
    texts = [f" {' '.join(line.casefold().split())} " for line in lines]
    return np.array([hashed(text[i : i + 3] for i in range(len(text) - 2)) for text in texts])


def features(lines):
    return {"words": words(lines), "spelling": spelling(lines)}


def similarity(vectors, query):
    return sum((vectors[name] * query[name]).sum(-1) for name in query) / len(query)


class Search:
    def __init__(self, lines):
        self.lines = lines
        self.batcher = aioflow.Batcher(spelling, max_batch_size=32)
        self.joined = aioflow.Barrier(
            {"words": "float32", "spelling": "float32"},
            {"words": (BUCKETS,), "spelling": (BUCKETS,)},
            capacity=10 * CHUNK,
            on_expire=lambda _: None,  # only Ctrl-C leaves a line unfinished
        )
        self.group = aioflow.BroadcastGroup(1 + SCORERS)
        self.scores = []
        self.cancelled = Counter()

    async def run(self, query, progress=False):
        async with self.batcher, asyncio.TaskGroup() as tasks:
            pipeline = tasks.create_task(self.add_spelling(progress))
            tasks.create_task(self.add_words())
            for _ in range(SCORERS):
                tasks.create_task(self.score())
            await self.group.send(features([query]), "query")
        return pipeline.result()

    @contextlib.asynccontextmanager
    async def cancelled_at_first_wait(self, what):
        try:
            async with asyncio.timeout(0):
                yield
        except TimeoutError:
            self.cancelled[what] += 1

    async def add_spelling(self, progress):
        async def embed(number):
            if number % 10 == 0:
                async with self.cancelled_at_first_wait("requests"):
                    await self.batcher.submit(self.lines[number])
            return number, await self.batcher.submit(self.lines[number])

        async def insert(numbered):
            await self.joined.insert("spelling", *numbered)

        pipeline = aioflow.Pipeline(range(len(self.lines))).map(embed, workers=64).map(insert)
        async with self.joined.writer(of=2):
            return await pipeline.run(progress=progress)

    async def add_words(self):
        async with self.joined.writer(of=2):
            for first in range(0, len(self.lines), CHUNK):
                vectors = await asyncio.to_thread(words, self.lines[first : first + CHUNK])
                await self.joined.insert_many("words", range(first, first + len(vectors)), vectors)

    async def score(self):
        query = await self.group.recv("query")
        with contextlib.suppress(aioflow.OutOfRangeError):  # the barrier has ended
            while True:
                async with self.cancelled_at_first_wait("scorers"):
                    await self.score_a_batch(query)
                await self.score_a_batch(query)

    async def score_a_batch(self, query):
        async with self.joined.lease(64) as batch:  # the lines go back if this is cancelled
            scores = await asyncio.to_thread(similarity, batch.values, query)
            self.scores += zip(scores, batch.keys, strict=True)


def numbered_lines(texts):
    """Return `(place, line)` for each line that is not blank."""
    return [
        (f"{name}:{number}", line.strip())
        for name, text in texts
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def show(search, report, places):
    batching, joining = search.batcher.statistics_nowait(), search.joined.statistics_nowait()
    cancelled, times_scored = search.cancelled, Counter(number for _, number in search.scores)
    print(f"\nThe pipeline's report:\n{report}\n\nThe best lines:")
    for score, number in heapq.nlargest(5, search.scores):
        print(f"  {score:.3f}  {places[number]}  {search.lines[number]}")
    print(f"""
Batched    {batching.total_out:,} requests in {batching.batches:,} calls
Joined     {joining.total_out:,} lines with their two vectors
Broadcast  the query to {SCORERS} scorers
Cancelled  {cancelled["requests"]:,} requests, and the scorers {cancelled["scorers"]:,} times
Lost       {len(search.lines) - len(times_scored)} of {len(search.lines):,} lines
Repeated   {len(search.scores) - len(times_scored)}""")


def main():
    parser = argparse.ArgumentParser(description="Fuzzy search over the lines of text files.")
    parser.add_argument("query", nargs="?", default="asyncronous contxt manager")
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8; default: Python's help topics")
    args = parser.parse_args()
    if not sys.stderr.isatty():  # a log needs only the first and the last of each bar
        os.environ.setdefault("TQDM_MININTERVAL", "60")
    if not args.query.strip():
        parser.error("the query is empty")
    texts = []
    for path in args.files:
        try:
            texts.append((path, path.read_text("utf-8-sig")))
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"cannot read {path}: {error}")
    found = numbered_lines(texts or topics.items())
    print(f"Searching {len(found):,} lines for {args.query!r}\n", flush=True)
    search = Search([line for _, line in found])
    try:
        report = asyncio.run(search.run(args.query, progress=True))
    except* ModuleNotFoundError as missing:
        parser.error(str(missing.exceptions[0]))
    show(search, report, [place for place, _ in found])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)

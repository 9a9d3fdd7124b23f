"""Fuzzy search over the lines of text files: demo.py [QUERY] [FILE...]

    words ----\\                       /- worker -\\
               barrier -> queue (batches) worker --> staging map -> lines in order
    trigrams -/            broadcast -> \\ worker -/

Reads are cancelled and retried all along, and still every line comes out once.
"""

import argparse
import asyncio
import heapq
import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import aioflow

BUCKETS = 512
WORKERS = 3
CHUNK = 100


def hashed(tokens):
    """Return a unit vector that counts the tokens."""
    buckets = [zlib.crc32(token.encode(errors="replace")) % BUCKETS for token in tokens]
    counts = np.bincount(buckets, minlength=BUCKETS)
    return (counts / (np.linalg.norm(counts) or 1)).astype("float32")


def words(line):
    return hashed(re.findall(r"\w+", line.casefold()))


def trigrams(line):
    text = f" {' '.join(line.casefold().split())} "
    return hashed(text[i : i + 3] for i in range(len(text) - 2))


EXTRACTORS = {"words": words, "trigrams": trigrams}


def similarity(features, query):
    return sum((features[name] * query[name]).sum(-1) for name in EXTRACTORS) / len(EXTRACTORS)


async def search(query, lines):
    """Return each line's score, in order, and counts of what went in and out."""
    dtypes, shapes = dict.fromkeys(EXTRACTORS, "float32"), dict.fromkeys(EXTRACTORS, (BUCKETS,))
    joined = aioflow.Barrier(dtypes, shapes, capacity=4 * CHUNK)
    rows = aioflow.FIFOQueue(256, {"line": "int64", **dtypes}, {"line": (), **shapes})
    group = aioflow.BroadcastGroup(1 + WORKERS)
    scores = aioflow.StagingMap("float32", (), capacity=256)
    retries = 0

    async def impatiently(call):
        """Cancel a call as soon as it has to wait, then make it again."""
        nonlocal retries
        try:
            async with asyncio.timeout(0):
                return await call()
        except TimeoutError:
            retries += 1
            return await call()

    async def extract(name, extractor):
        for first in range(0, len(lines), CHUNK):
            chunk = lines[first : first + CHUNK]
            vectors = await asyncio.to_thread(
                lambda chunk=chunk: np.array([*map(extractor, chunk)])
            )
            await joined.insert_many(name, range(first, first + len(chunk)), vectors)

    async def extract_all():
        async with joined:
            await asyncio.gather(*(extract(*pair) for pair in EXTRACTORS.items()))

    async def relay():
        async with rows:
            async for batch in joined.batches(CHUNK):
                await rows.enqueue_many({"line": batch.keys, **batch.values})

    async def work():
        wanted = await group.recv("query")
        batches = rows.batches(64)
        while batch := await impatiently(lambda: anext(batches, None)):
            for line, score in zip(batch["line"], similarity(batch, wanted), strict=True):
                await scores.stage(int(line), score)

    async with asyncio.TaskGroup() as tasks:
        for job in (extract_all, relay, *[work] * WORKERS):
            tasks.create_task(job())
        await group.send({name: f(query) for name, f in EXTRACTORS.items()}, "query")
        ordered = [await impatiently(lambda n=n: scores.unstage(n)) for n in range(len(lines))]

    counts = {
        "lines in": len(lines),
        "joined": (await joined.statistics()).total_out,
        "scored": (await rows.statistics()).total_out,
        "lines out": (await scores.statistics()).total_out,
        "calls cancelled and retried": retries,
    }
    return ordered, counts


def numbered_lines(texts):
    """Return `(place, line)` for each line that is not blank."""
    return [
        (f"{name}:{number}", line.strip())
        for name, text in texts
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def main():
    parser = argparse.ArgumentParser(description="Fuzzy search over the lines of text files.")
    parser.add_argument("query", nargs="?", default="asyncronous contxt manager")
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8; default: Python's help topics")
    args = parser.parse_args()
    if not args.query.strip():
        parser.error("the query is empty")
    texts = []
    for path in args.files:
        try:
            texts.append((path, path.read_text("utf-8-sig")))
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"cannot read {path}: {error}")
    found = numbered_lines(texts or topics.items())
    scores, counts = asyncio.run(search(args.query, [line for _, line in found]))
    print(f"Best lines for {args.query!r}:")
    for best in heapq.nlargest(5, range(len(found)), key=scores.__getitem__):
        print(f"  {scores[best]:.3f}  {found[best][0]}  {found[best][1]}")
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()

"""Shuffle, map in parallel and pad a stream of text into batches, in bounded memory."""

import asyncio
import itertools
import zlib
from pydoc_data.topics import topics

import aioflow


def encode(line):
    tokens = [1 + zlib.crc32(word.encode()) % 30_000 for word in line.split()]
    return {"tokens": tokens, "length": len(tokens)}


async def train(lines, step, batch_size=32):
    """Call `step` on each padded batch. At most about 400 lines are in memory at a time."""
    shuffled = aioflow.RandomShuffleQueue(256, min_after_dequeue=128, seed=0)
    examples = aioflow.PaddingFIFOQueue(
        4 * batch_size, {"tokens": "int32", "length": "int32"}, {"tokens": [None], "length": ()}
    )

    async def read():
        async with shuffled:
            for line in lines:
                await shuffled.enqueue(line)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(read())
        tasks.create_task(aioflow.pipe(shuffled, encode, examples, workers=4))
        async for batch in examples.batches(batch_size):
            step(batch)


if __name__ == "__main__":
    text = (line for topic in topics.values() for line in topic.splitlines() if line.strip())
    shapes = []
    asyncio.run(train(itertools.islice(text, 5000), lambda b: shapes.append(b["tokens"].shape)))
    print(f"{sum(rows for rows, _ in shapes)} lines in {len(shapes)} batches: {shapes[:4]} ...")

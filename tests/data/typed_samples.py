"""mypy checks this, and nothing runs it. Each `ignore` marks an error that it must find."""

import contextlib
import pathlib
from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import aioflow
import aioflow.abc


async def queues() -> None:
    texts = aioflow.FIFOQueue[str](8, name="texts")
    assert_type(await texts, str)
    assert_type(await texts.dequeue_many(2), list[str])
    assert_type(await texts.statistics(), aioflow.Statistics)
    assert_type(texts.closed, bool)
    await texts.enqueue(1)  # type: ignore[arg-type]
    async with texts.lease(2) as batch:
        assert_type(batch, list[str])
    assert_type(await aioflow.FIFOQueue(8, "float32", (3,)).dequeue_many(2), Any)


async def barriers() -> None:
    join = aioflow.Barrier[str, tuple[int, bytes]]([int, bytes])
    assert_type(await join, aioflow.Taken[str, tuple[int, bytes]])
    assert_type((await join.take_many(2)).keys, list[str])
    assert_type(join.statistics_nowait(), aioflow.KeyedStatistics)
    await join.insert(0, 1, 1)  # type: ignore[arg-type]
    assert_type((await aioflow.Barrier([int]).take()).key, Any)


async def maps() -> None:
    replies = aioflow.StagingMap[int, str]()
    assert_type(await replies.unstage(1), str)
    assert_type(await replies.unstage(1, indices=[0]), Any)
    assert_type(await replies, tuple[int, str])
    assert_type(await replies.statistics(), aioflow.MapStatistics)
    await replies.stage("1", "a")  # type: ignore[arg-type]
    assert_type(await aioflow.StagingMap().peek(object()), Any)


def lengths(texts: list[str]) -> list[int]:
    raise NotImplementedError


async def parsed(texts: list[str]) -> list[float | Exception]:
    raise NotImplementedError


def columns(texts: list[str]) -> dict[str, list[int]]:
    raise NotImplementedError


async def batchers() -> None:
    async with aioflow.Batcher(lengths, max_batch_size=2) as batcher:
        assert_type(batcher, aioflow.Batcher[str, int])
        assert_type(await batcher.submit("a"), int)
        assert_type(await batcher.statistics(), aioflow.BatcherStatistics)
        await batcher.submit(1)  # type: ignore[arg-type]
    assert_type(await aioflow.Batcher(parsed, max_batch_size=2).submit("1"), float)
    assert_type(await aioflow.Batcher(columns, max_batch_size=2).submit("1"), Any)


queue: aioflow.abc.FIFOQueue[str] = aioflow.FIFOQueue[str]()
barrier: aioflow.abc.Barrier = aioflow.Barrier([int])
staging: aioflow.abc.StagingMap = aioflow.StagingMap()
group: aioflow.abc.BroadcastGroup = aioflow.BroadcastGroup(2)


def threads() -> None:
    texts = aioflow.FIFOQueue[str](thread_safe=True).blocking
    assert_type(texts.dequeue(timeout_ms=1), str)
    assert_type(next(texts.batches(2)), list[str])
    assert_type(next(iter(texts.dead_letters)).value, str)
    texts.enqueue(1)  # type: ignore[arg-type]
    with texts.writer() as same, same.lease(2) as batch:
        assert_type(batch, list[str])
    assert_type(aioflow.StagingMap[int, str]().blocking.unstage(1), str)
    assert_type(aioflow.Barrier[int, str]([str]).blocking.take().key, int)
    assert_type(aioflow.Topic[int]().subscribe().blocking.dequeue(), int)
    assert_type(aioflow.BroadcastGroup(2).blocking.send("a", 0), str)
    with aioflow.Batcher(lengths, max_batch_size=2) as batcher:
        assert_type(batcher.submit("a"), int)
    with aioflow.connect() as backend:
        assert_type(backend.staging_map("m", ttl_ms=1).statistics(), aioflow.MapStatistics)
        backend.fifo_queue("q", capacity="1")  # type: ignore[arg-type]


@aioflow.batch(max_batch_size=2, weight=len, max_batch_weight=9)
async def embed(texts: list[str]) -> list[bytes]:
    raise NotImplementedError


class Model:
    @aioflow.batch(max_batch_size=2)
    def score(self, texts: list[str]) -> list[float]:
        raise NotImplementedError

    @aioflow.batch(max_batch_size=2)
    def spell(self, texts: list[str]) -> Iterator[list[int]]:
        raise NotImplementedError


async def decorated() -> None:
    assert_type(await embed("a", priority=1), bytes)
    assert_type(embed.blocking("a"), bytes)
    assert_type(await Model().score("a"), float)
    await embed(["a"])  # type: ignore[arg-type]
    async with Model().spell.stream("a") as chunks:
        assert_type(await anext(chunks), int)


async def fetch(url: str) -> bytes:
    raise NotImplementedError


def words(page: bytes) -> Iterator[str]:
    raise NotImplementedError


async def pipelines(urls: aioflow.FIFOQueue[str, list[str]]) -> None:
    pages = aioflow.Pipeline(urls).map(fetch, workers=2).filter(bool)
    assert_type(pages, aioflow.Pipeline[bytes])
    lengths = pages.flat_map(words).map(lambda word: len(word)).shuffle(9).batch(2)
    assert_type(next(iter(lengths)), list[int])
    async with lengths.open() as run:
        assert_type(await anext(run), list[int])
    assert_type((await lengths.run()).steps[0].done, int)
    pages.map(fetch)  # type: ignore[arg-type]


class Embedder:
    def embed(self, texts: list[str]) -> list[float]:
        return []

    async def ask(self, text: str) -> int:
        return 0

    def pieces(self, text: str) -> Iterator[bytes]:
        yield b""


async def load() -> Embedder:
    return Embedder()


@contextlib.contextmanager
def opened() -> Iterator[Embedder]:
    yield Embedder()


@contextlib.asynccontextmanager
async def connected() -> AsyncIterator[Embedder]:
    yield Embedder()


async def long_jobs(paths: list[pathlib.Path]) -> None:
    files = aioflow.Pipeline(paths, checkpoint="done.db", checkpoint_key=lambda path: path.name)
    texts = files.map(pathlib.Path.read_text, serial_by=lambda path: path.parent)
    batches = texts.batch(8, weight=len, max_batch_weight=99, key=lambda text: text[0])
    assert_type(batches.map(Embedder.embed, setup=Embedder).unbatch(), aioflow.Pipeline[float])
    assert_type(batches.map(Embedder.embed, setup=opened), aioflow.Pipeline[list[float]])
    assert_type(texts.map(Embedder.ask, setup=connected), aioflow.Pipeline[int])
    assert_type(texts.map(Embedder.ask, setup=load, retry_on=OSError), aioflow.Pipeline[int])
    assert_type(texts.flat_map(Embedder.pieces, setup=Embedder), aioflow.Pipeline[bytes])
    assert_type(texts.filter(Embedder.ask, setup=connected), aioflow.Pipeline[str])
    assert_type(
        texts.map(lambda m, text: (m, text), setup=Embedder), aioflow.Pipeline[tuple[Embedder, str]]
    )
    assert_type(texts.map(lambda m, t: len(m.embed([t])), setup=opened), aioflow.Pipeline[int])
    texts.map(lambda m, text: m.nothing(text), setup=opened)  # type: ignore[attr-defined]
    await texts.run(aioflow.Topic[str]())
    texts.map(Embedder.embed, setup=Embedder)  # type: ignore[arg-type]
    texts.map(Embedder.ask, setup=int)  # type: ignore[arg-type]
    texts.map(Embedder.ask)  # type: ignore[arg-type]
    texts.map(len, serial_by=Embedder.embed)  # type: ignore[arg-type]
    aioflow.Pipeline(paths, checkpoint="done.db", checkpoint_key=lambda path: 0.5)  # type: ignore[arg-type, return-value]

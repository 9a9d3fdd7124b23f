"""Drives two uvicorn workers and the real model over loopback HTTP, on SQLite and on Redis."""

import asyncio
import contextlib
import itertools
import signal

import numpy as np
import pytest
from helpers import cancel, eventually, free_port, until
from services import ends_cleanly, http, running, send

pytestmark = pytest.mark.real_time
PATIENT_MS = 120_000


@pytest.fixture(scope="module")
def embedder(model_folder):
    from embedder import Embedder

    return Embedder(model_folder)


class Recording:
    """The real model, which notes each text that it is given."""

    def __init__(self, embedder):
        self.embedder, self.texts = embedder, []

    def tokenize(self, text):
        self.texts.append(text)
        return self.embedder.tokenize(text)

    def __call__(self, batch):
        return self.embedder(batch)


class Site:
    """The web workers, and a client of the objects that they use."""

    def __init__(self, url, wait_ms):
        self.url, self.wait_ms, self.port = url, wait_ms, free_port()

    def process(self, role, *options):
        shared = "--url", self.url, "--wait-ms", self.wait_ms
        return running("shared_model.py", role, *shared, *options)

    @contextlib.asynccontextmanager
    async def open(self):
        from shared_model import open_objects

        async with (
            self.process("web", "--port", self.port, "--workers", 2) as self.web,
            open_objects(self.url, self.wait_ms) as (self.requests, self.answers),
        ):
            for _ in range(2):
                await self.web.stdout.readuntil(b"Application startup complete")
            await eventually(self.listens)
            yield self

    async def listens(self):
        with contextlib.suppress(OSError):
            return await http(self.port, "/")

    @contextlib.asynccontextmanager
    async def model_in_this_process(self, embedder):
        from shared_model import run_model

        task = asyncio.create_task(run_model(embedder, self.url, self.wait_ms))
        try:
            yield
        finally:
            await cancel(task)

    def embed(self, text):
        return http(self.port, "/embed", {"text": text})


def check(embedder, text, reply):
    status, answer = reply
    assert status == 200
    alone = {name: np.array([ids], "int64") for name, ids in embedder.tokenize(text).items()}
    np.testing.assert_allclose(answer["embedding"], embedder(alone)[0], atol=1e-5)


@pytest.mark.slow
async def test_callers_that_time_out_cost_nothing_and_leave_nothing(own_store, embedder):
    model = Recording(embedder)
    async with Site(own_store.url, wait_ms=300).open() as site:
        replies = await asyncio.gather(*(site.embed(f"too late {n}") for n in range(10)))
        assert [status for status, _ in replies] == [504] * 10
        await until(site.requests, size=0, dropped=10, total_out=0)
        await until(site.answers, size=0)

        async with site.model_in_this_process(model):
            await until(site.requests, waiting_readers=1)
            assert model.texts == []

            async def an_answer_lies_unread():
                await site.requests.enqueue((f"key {next(numbers)}", "its web worker has died"))
                await site.requests.join()
                return (await site.answers.statistics()).total_in > 10

            numbers = itertools.count()
            await eventually(an_answer_lies_unread)
            await until(site.answers, size=0, nbytes=0, total_out=0)
        site.web.send_signal(signal.SIGINT)
        await ends_cleanly(site.web)


@pytest.mark.slow
async def test_only_callers_that_still_wait_are_computed(own_store, embedder):
    model = Recording(embedder)
    async with Site(own_store.url, PATIENT_MS).open() as site:
        leaving = [await send(site.port, "/embed", {"text": f"gone {n}"}) for n in range(20)]
        staying = {text: asyncio.create_task(site.embed(text)) for text in ("one", "猫 " * 999)}
        await until(site.requests, size=22)
        for _, writer in leaving:
            writer.close()
        await until(site.answers, size=20, waiting_readers=2)
        for bad in ("", "x" * 10_001, "\ud800", 7, None, float("nan")):
            assert (await site.embed(bad))[0] == 422

        site.web.terminate()  # it first answers what it has accepted
        async with site.model_in_this_process(model):
            for text, reply in staying.items():
                check(embedder, text, await reply)
            await until(site.requests, size=0, leased=0, total_in=22)
        await ends_cleanly(site.web)
    assert sorted(model.texts) == sorted(staying)


async def test_a_request_that_comes_back_after_its_answer_is_not_answered_twice(
    own_store, embedder
):
    from shared_model import answer_batch, open_objects

    async with open_objects(own_store.url, PATIENT_MS) as (_, answers):
        await answer_batch(embedder, [("fetched", "a"), ("unfetched", "b")], answers)
        await answers.unstage("fetched")
        await answer_batch(embedder, [("fetched", "a"), ("unfetched", "b")], answers)
        await answers.unstage("unfetched")
        await until(answers, size=0, total_in=2, dropped=1)


@pytest.mark.slow
async def test_killing_the_model_under_load_fails_no_request(own_store, model_folder, embedder):
    replies, numbers, enough = {}, itertools.count(), asyncio.Event()

    async def caller():
        while not enough.is_set():
            number = next(numbers)
            text = f"request {number} is {'very ' * (number % 23)}long"
            replies[text] = await site.embed(text)

    async def is_busy():
        workers = {answer.get("worker") for _, answer in replies.values()}
        return len(workers) >= 2 and (await site.requests.statistics()).leased

    async def kill_a_model():
        """Return whether it died with requests in its hands, as it nearly always does."""
        async with site.process("model", "--model", model_folder) as model:
            await model.stdout.readuntil(b"The model is ready")
            before = len(replies)

            async def has_answered_and_is_busy():
                return len(replies) > before and await is_busy()

            await eventually(has_answered_and_is_busy)
            model.kill()
            assert await model.wait() == -signal.SIGKILL
        return (await site.requests.statistics()).leased

    async with Site(own_store.url, PATIENT_MS).open() as site:
        async with asyncio.TaskGroup() as callers:
            for _ in range(24):
                callers.create_task(caller())
            await eventually(kill_a_model, 120)
            enough.set()
            count = next(numbers)
            async with site.process("model", "--model", model_folder) as model:
                await until(site.requests, size=0, leased=0, total_out=count)
                model.send_signal(signal.SIGTERM if "redis" in site.url else signal.SIGINT)
                await ends_cleanly(model)
        await until(site.requests, size=0, leased=0, dropped=0, total_in=count)
        await until(site.answers, size=0, waiting_readers=0, total_in=count, total_out=count)
    assert len(replies) == count
    for text, reply in replies.items():
        check(embedder, text, reply)

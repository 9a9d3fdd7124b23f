"""Drives the streaming example, with its real language model, over loopback HTTP."""

import asyncio
import contextlib
import signal
import threading

import numpy as np
import pytest
from helpers import eventually, free_port
from services import ends_cleanly, fetch, http, next_chunk, running, send, serving, until

pytestmark = pytest.mark.real_time
STORY = {"prompt": "Once upon a time, there was", "seed": 0}
COUNT = {"prompt": "1, 2, 3, 4,", "seed": 1}


@pytest.fixture(scope="module")
def model(language_model_folder):
    from language_model import LanguageModel

    return LanguageModel(language_model_folder)


def begin(model, prompt, seed):
    from language_model import Generation

    return Generation(model.tokenizer.encode(prompt).ids, seed)


def tokens_alone(model, query, count):
    generation = begin(model, **query)
    return [model([generation])[0] for _ in range(count)]


def text_alone(model, query, count):
    return model.tokenizer.decode(tokens_alone(model, query, count))


class Stepped:
    """The real model, which takes a step only when the test allows one."""

    def __init__(self, model):
        self.model, self.tokenizer = model, model.tokenizer
        self.allowed = threading.Semaphore(0)
        self.batches = []

    def __call__(self, generations):
        self.batches.append(len(generations))
        self.allowed.acquire()
        return self.model(generations)

    def run_freely(self):
        self.allowed.release(10_000)

    async def has_begun_step(self, number):
        async def begun():
            return len(self.batches) >= number

        await eventually(begun)


def streaming(stepped, max_streams):
    from streaming_service import create_app

    return serving(create_app(stepped, max_streams), stepped.run_freely)


class Stream:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def chunk(self):
        return await next_chunk(self.reader)

    async def rest(self):
        text = ""
        while chunk := await self.chunk():
            text += chunk
        return text


@pytest.fixture
async def generate():
    """Gives a function that sends a request, and returns its stream once the status is 200."""
    with contextlib.ExitStack() as stack:

        async def generate(port, query, max_tokens):
            reader, writer = await send(port, "/generate", query | {"max_tokens": max_tokens})
            stack.callback(writer.close)
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            return Stream(reader, writer)

        yield generate


def test_the_model_continues_a_text_sensibly(model, monkeypatch):
    monkeypatch.setattr("language_model.TOP_K", 1)
    days = {"prompt": "Monday, Tuesday, Wednesday,", "seed": 0}
    assert text_alone(model, days, 5) == " Thursday, Friday, Saturday"


def test_the_cache_holds_what_reading_the_whole_text_would_give(model):
    from language_model import Generation

    stepwise = begin(model, **STORY)
    ids = stepwise.unread + [model([stepwise])[0] for _ in range(6)]
    at_once = Generation(ids[:-1])
    model([at_once])
    np.testing.assert_allclose(stepwise.values, at_once.values, atol=1e-3)


def test_tokens_are_the_same_alone_and_among_texts_of_other_lengths(model):
    queries = [STORY, {"prompt": "猫", "seed": 2}, {"prompt": "a long prompt, " * 20, "seed": 3}]
    steps = [range(12), range(3, 8), range(5, 14)]
    generations = [begin(model, **query) for query in queries]
    tokens = [[] for _ in queries]
    for step in range(14):
        present = [n for n, each in enumerate(steps) if step in each]
        for n, token in zip(present, model([generations[n] for n in present]), strict=True):
            tokens[n].append(token)
    for query, batched in zip(queries, tokens, strict=True):
        assert batched == tokens_alone(model, query, len(batched))


async def test_a_late_request_joins_at_the_next_step(model, generate):
    stepped = Stepped(model)
    async with streaming(stepped, max_streams=2) as port:
        early = await generate(port, STORY, 10)
        stepped.allowed.release(2)
        await stepped.has_begun_step(3)
        late = await generate(port, COUNT, 3)
        stepped.allowed.release(2)
        first = await late.chunk()
        await stepped.has_begun_step(5)
        assert stepped.batches == [1, 1, 1, 2, 2]
        stepped.run_freely()
        texts = [await early.rest(), first + await late.rest()]
    assert stepped.batches == [1, 1, 1, 2, 2, 2, 1, 1, 1, 1]
    assert texts == [text_alone(model, STORY, 10), text_alone(model, COUNT, 3)]


@pytest.mark.slow
async def test_overload_is_a_503_and_breaks_no_stream(model, generate):
    stepped = Stepped(model)
    async with streaming(stepped, max_streams=2) as port:
        streams = [await generate(port, query, 8) for query in (STORY, COUNT)]
        for step in range(1, 6):
            await stepped.has_begun_step(step)
            refusals = await asyncio.gather(*(http(port, "/generate", STORY) for _ in range(10)))
            assert refusals == [(503, {"detail": "every place is taken"})] * 10
            stepped.allowed.release()
        assert (await http(port, "/generate", {"prompt": ""}))[0] == 422
        stepped.run_freely()
        texts = [await stream.rest() for stream in streams]
        await until(port, streams=0, total_in=16)
    assert texts == [text_alone(model, query, 8) for query in (STORY, COUNT)]


async def test_a_client_that_leaves_frees_its_place(model, generate):
    stepped = Stepped(model)
    async with streaming(stepped, max_streams=1) as port:
        in_a_step = await generate(port, STORY, 500)
        stepped.allowed.release()
        await in_a_step.chunk()
        await stepped.has_begun_step(2)
        in_a_step.writer.close()
        await until(port, streams=0)

        before_its_first_step = await generate(port, STORY, 500)
        before_its_first_step.writer.close()
        await until(port, streams=0)

        _, before_its_status = await send(port, "/generate", STORY)
        before_its_status.close()
        await until(port, streams=0)

        last = await generate(port, COUNT, 3)
        stepped.run_freely()
        assert await last.rest() == text_alone(model, COUNT, 3)
    assert stepped.batches == [1] * 5


async def test_a_stream_ends_where_the_model_ends_the_text(model, generate):
    from language_model import END_OF_TEXT

    tokens = iter([*model.tokenizer.encode("a 猫").ids, END_OF_TEXT])  # 猫 is several tokens
    stepped = Stepped(model)
    stepped.model = lambda generations: [next(tokens)]
    stepped.run_freely()
    async with streaming(stepped, max_streams=1) as port:
        assert await (await generate(port, STORY, 50)).rest() == "a 猫"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
@pytest.mark.slow
async def test_bad_input_and_a_signal_leave_a_stream_whole(
    ending, model, language_model_folder, generate
):
    port = free_port()
    options = "--model", language_model_folder, "--port", port
    async with running("streaming_service.py", *options) as server:
        await until(port)
        stream = await generate(port, STORY, 30)
        prompts = ["", "x" * 10_001, "猫" * 300, "\ud800", 7, None]
        others = [{"max_tokens": 0}, {"max_tokens": 513}, {"seed": -1}, {"seed": float("nan")}]
        for bad in [{"prompt": prompt} for prompt in prompts] + others:
            assert (await fetch(port, "/generate", STORY | bad)).startswith(b"HTTP/1.1 422")
        server.send_signal(ending)
        text = await stream.rest()
        await ends_cleanly(server)
    assert text == text_alone(model, STORY, 30)

"""Drives two uvicorn workers that send server-sent events, on SQLite and on Redis."""

import asyncio
import contextlib
import json
import os
import signal

import pytest
from helpers import eventually, free_port, until
from live_events import CLIENT_BACKLOG, MAX_CHARACTERS, open_topic
from services import ends_cleanly, http, next_chunk, running, send

pytestmark = pytest.mark.real_time


class Listener:
    async def connect(self, port):
        self.reader, self.writer = await send(port, "/events")
        head = await self.reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200") and b"text/event-stream" in head
        self.worker = int((await next_chunk(self.reader)).split()[-1])
        return self

    async def texts_up_to(self, last):
        texts = []
        while texts[-1:] != [last]:
            message = await next_chunk(self.reader)
            assert message.startswith("data: ") and message.count("\n") == 2
            texts.append(json.loads(message.removeprefix("data: "))["text"].rstrip())
        return texts


@pytest.fixture
async def site(own_store):
    """Gives the server, its port, and a listener on each worker."""
    port, listeners = free_port(), {}

    async def listen():
        with contextlib.suppress(OSError):
            new = await Listener().connect(port)
            if listeners.setdefault(new.worker, new) is not new:
                new.writer.close()

    async def each_worker_has_a_listener():
        await asyncio.gather(*(listen() for _ in range(4)))
        return len(listeners) == 2

    async with running("live_events.py", "--url", own_store.url, "--port", port) as server:
        await eventually(each_worker_has_a_listener, 60)
        yield server, port, list(listeners.values())
        for listener in listeners.values():
            listener.writer.close()


async def publish(port, text):
    assert (await http(port, "/events", {"text": text}))[0] == 202


@pytest.mark.mostly_slow(quick_one_in=2)
async def test_events_reach_the_clients_of_every_worker(site):
    server, port, listeners = site
    texts = ["one", "two\n\ndata: lines", "猫", "last"]
    for text in texts:
        await publish(port, text)
        for bad in (7, None, "\ud800", "x" * (MAX_CHARACTERS + 1)):
            assert (await http(port, "/events", {"text": bad}))[0] == 422
    assert [await each.texts_up_to("last") for each in listeners] == [texts, texts]
    server.send_signal(signal.SIGINT)
    assert [await next_chunk(each.reader) for each in listeners] == ["", ""]
    await ends_cleanly(server)


@pytest.mark.slow
async def test_a_slow_client_drops_old_events_and_delays_nobody(site):
    _, port, listeners = site
    slow, texts = await Listener().connect(port), list(map(str, range(400)))
    with contextlib.closing(slow.writer):
        for text in texts:  # far more than its socket holds
            await publish(port, text.ljust(MAX_CHARACTERS))
            assert [await each.texts_up_to(text) for each in listeners] == [[text], [text]]
        received = await slow.texts_up_to(texts[-1])
    first = len(received) - CLIENT_BACKLOG
    assert len(received) < len(texts) and received == texts[:first] + texts[-CLIENT_BACKLOG:]


async def test_a_stuck_worker_delays_nobody_and_catches_up(own_store, site):
    _, port, (stuck, running_on) = site
    async with open_topic(own_store.url) as topic:
        await until(topic, size=0)
        os.kill(stuck.worker, signal.SIGSTOP)
        try:
            await topic.publish({"text": "meanwhile"})
            assert await running_on.texts_up_to("meanwhile") == ["meanwhile"]
        finally:
            os.kill(stuck.worker, signal.SIGCONT)
    await publish(port, "after")
    assert await stuck.texts_up_to("after") == ["meanwhile", "after"]

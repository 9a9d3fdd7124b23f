"""Send server-sent events to the clients of every web worker.

POST /events {"text": "..."} publishes an event. GET /events streams those that follow.

The workers meet in a SQLite file, or on Redis with --url redis://HOST. Each has one subscription
to the stored topic, and passes its events on to a topic of its own, which its clients subscribe to.
So the store does the same work for one client as for thousands. Both kinds of subscription drop
their oldest events when they are full, so a slow client or a stuck worker delays nobody.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import signal

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from serving import refuse, store_is_down

import aioflow

MAX_CHARACTERS = 100_000
WORKER_BACKLOG, CLIENT_BACKLOG = 1000, 100


class Event(BaseModel):
    text: str = Field(max_length=MAX_CHARACTERS)


@contextlib.asynccontextmanager
async def open_topic(url):
    async with aioflow.connect(url, container="live-events") as backend:
        yield await backend.topic("events")


async def relay(everywhere, here, has_begun):
    """If the store was away, or took this worker for dead, subscribe again."""
    while True:
        try:
            async with everywhere.subscribe(WORKER_BACKLOG, "drop_oldest") as events:
                has_begun.set()
                async for event in events:
                    await here.publish(f"data: {json.dumps(event)}\n\n")
                return
        except aioflow.ClosedError:  # this worker is stopping
            return
        except aioflow.BackendError as error:
            logging.warning("events may have been missed: %s", error)
            await asyncio.sleep(1)


def end_streams_on(signal_number, here):
    """uvicorn waits for its open responses before it stops, and a stream never ends by itself."""
    loop, uvicorns_handler = asyncio.get_running_loop(), signal.getsignal(signal_number)

    def handler(*arguments):
        loop.call_soon_threadsafe(here.close_nowait)
        uvicorns_handler(*arguments)

    signal.signal(signal_number, handler)


@contextlib.asynccontextmanager
async def lifespan(app):
    here, has_begun = aioflow.Topic(), asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        end_streams_on(signal_number, here)
    async with (
        open_topic(os.environ["LIVE_EVENTS_URL"]) as everywhere,
        asyncio.TaskGroup() as tasks,
    ):
        relaying = tasks.create_task(relay(everywhere, here, has_begun))
        await has_begun.wait()
        yield {"everywhere": everywhere, "here": here}
        relaying.cancel()


app = FastAPI(
    lifespan=lifespan,
    exception_handlers={RequestValidationError: refuse, aioflow.BackendError: store_is_down},
)


@app.post("/events", status_code=202)
async def publish(event: Event, request: Request):
    await request.state.everywhere.publish(event.model_dump())
    return {}


@app.get("/events")
async def listen(request: Request):
    async def stream():
        """The server cancels this when its client disconnects."""
        async with request.state.here.subscribe(CLIENT_BACKLOG, "drop_oldest") as messages:
            yield f": subscribed on worker {os.getpid()}\n\n"
            async for message in messages:
                yield message

    return StreamingResponse(stream(), media_type="text/event-stream")


async def check_store(url):
    """Fail once, here, on a wrong URL, and not in every worker."""
    async with open_topic(url):
        pass


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", default="sqlite:///live_events.db")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    try:
        asyncio.run(check_store(args.url))
    except (aioflow.BackendError, aioflow.InvalidArgumentError) as error:
        parser.error(str(error))
    os.environ["LIVE_EVENTS_URL"] = args.url
    uvicorn.run(
        "live_events:app",
        port=args.port,
        workers=args.workers,
        access_log=False,
        timeout_graceful_shutdown=5,  # for clients that have stopped reading
    )


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()

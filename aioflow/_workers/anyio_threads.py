"""Letting a function in one of our threads call `anyio.from_thread`, as it could in anyio's."""

import asyncio
from collections.abc import Callable

import anyio
from anyio._core._eventloop import claim_worker_thread, get_async_backend, threadlocals


def as_anyios(job: Callable[[], None], scope: anyio.CancelScope) -> Callable[[], None]:
    """Call this on the loop. anyio has no public way to adopt a thread."""
    backend, loop = get_async_backend("asyncio"), asyncio.get_running_loop()

    def adopted() -> None:
        with claim_worker_thread(backend, loop):
            threadlocals.current_cancel_scope = scope
            job()

    return adopted

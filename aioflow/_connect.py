"""`connect`: one way to get objects, whether they live in this process, in a file or on Redis."""

import os
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from aioflow import abc
from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._blocking_backend import BlockingBackend, Connect, LocalClient, StoredClient
from aioflow._elements.user_types import UserTypes
from aioflow._memory.backend import MemoryBackend


class Connection:
    """What `connect` returns: a block for `async with`, or for a plain `with`."""

    def __init__(self, start: Connect, local: MemoryBackend | None) -> None:
        self._start, self._local = start, local
        self._block = start()

    async def __aenter__(self) -> abc.Backend:
        return await self._block.__aenter__()

    async def __aexit__(self, *outcome: Any) -> None:
        await self._block.__aexit__(*outcome)

    def __enter__(self) -> BlockingBackend:
        self._client = (
            StoredClient(self._start) if self._local is None else LocalClient(self._local)
        )
        return BlockingBackend(self._client)

    def __exit__(self, *outcome: object) -> None:
        self._client.close()


def connect(
    url: str | os.PathLike[str] | None = None,
    *,
    container: str = "",
    lease_ms: float = 10_000,
    max_stall_ms: float | None = None,
    wait_ms: float = 0,
    types: Iterable[type] = (),
    client_name: str | None = None,
) -> Connection:
    """Open a back end for an `async with` block, or a blocking one for a plain `with`.

    The block gives an `aioflow.abc.Backend`, or a `BlockingBackend`. Leaving it closes no object.

    Args:
        url: A SQLite file, as `sqlite:///jobs.db` or a `pathlib.Path`; or a Redis server, as a
            `redis://`, `rediss://` or `unix://` URL. With `None`, objects live in this process.
        container: A namespace for the objects' names.
        lease_ms: What a client holds goes back once it has been silent for this long. Its own
            calls fail once the file has been locked, or the server unreachable, for this long.
        max_stall_ms: How long a thread keeps the client alive while its event loop is blocked.
        wait_ms: How long to keep trying a server that is not up yet, or a file that is locked.
        types: The dataclasses, enums, named tuples and pydantic models that may be stored. They
            are known by their class names.
        client_name: What `aioflow holders` calls this client. By default, `HOST:PID`.

    Raises:
        BackendError: The file cannot be opened or is not aioflow's; or the server is unreachable,
            wants a password or is not set up as needed.
    """
    arguments.text("container", container)
    if client_name is not None:
        arguments.text("client_name", client_name)
    grace, wait = arguments.duration("lease_ms", lease_ms), arguments.duration("wait_ms", wait_ms)
    if not 0.1 <= grace <= 86_400:
        raise InvalidArgumentError(f"lease_ms must be from 100 to 86,400,000; got {lease_ms}")
    max_stall = None if max_stall_ms is None else arguments.duration("max_stall_ms", max_stall_ms)
    known = UserTypes(types)
    if url is None:
        local = MemoryBackend(container)
        return Connection(lambda: nullcontext(local), local)
    from aioflow._stored.urls import store_maker

    make_store = store_maker(url, wait)  # first, as it names the extra that is missing
    from aioflow._stored.backend import ClientBlock

    block = partial(ClientBlock, make_store, container, grace, max_stall, known, client_name)
    return Connection(block, None)

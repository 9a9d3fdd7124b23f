"""`connect`: one way to get objects, whether they live in this process or on Redis."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from aioflow import abc
from aioflow._base import arguments
from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._local.barrier.rules import Barrier
from aioflow._local.broadcast.rules import BroadcastGroup, group_name
from aioflow._local.queue.kinds import FIFOQueue
from aioflow._local.registry import reset
from aioflow._local.staging_map.rules import StagingMap


class _InProcess:
    def __init__(self, container: str) -> None:
        self._container = container

    def _open(self, kind: Any, shared_name: Any, args: Any, settings: dict[str, Any]) -> Any:
        arguments.text("shared_name", shared_name)
        return kind(*args, shared_name=shared_name, container=self._container, **settings)

    async def fifo_queue(self, shared_name: str, *args: Any, **settings: Any) -> Any:
        return self._open(FIFOQueue, shared_name, args, settings)

    async def barrier(self, shared_name: str, *args: Any, **settings: Any) -> Any:
        return self._open(Barrier, shared_name, args, settings)

    async def staging_map(self, shared_name: str, *args: Any, **settings: Any) -> Any:
        return self._open(StagingMap, shared_name, args, settings)

    async def broadcast_group(self, group_size: int, group_key: int | str, **settings: Any) -> Any:
        return self._open(BroadcastGroup, group_name(group_key, None), [group_size], settings)

    async def reset(self) -> None:
        reset(self._container)


@asynccontextmanager
async def _in_process(container: str) -> AsyncIterator[abc.Backend]:
    yield _InProcess(container)


def connect(
    url: str | None = None, *, container: str = "", lease_ms: float = 10_000
) -> AbstractAsyncContextManager[abc.Backend]:
    """Open a back end for an `async with` block. Leaving the block closes no object.

    With no `url`, objects live in this process. With a `redis://`, `rediss://` or `unix://` one,
    they live on that server. What a client holds goes back once it has been silent for
    `lease_ms`, and its own calls fail once the server has been unreachable for that long.

    Raises:
        BackendError: The server is unreachable, wants a password or is not set up as needed.
    """
    arguments.text("container", container)
    lease = arguments.duration("lease_ms", lease_ms)
    if not 0.1 <= lease <= 86_400:
        raise InvalidArgumentError(f"lease_ms must be from 100 to 86,400,000; got {lease_ms}")
    if url is None:
        return _in_process(container)
    if not isinstance(url, str):
        raise InvalidArgumentError(f"url must be a str or None; got a {type(url).__name__}")
    try:
        from aioflow._redis import backend
    except ModuleNotFoundError as error:
        raise BackendError(f"a URL needs aioflow's `redis` extra: {error}") from error
    return backend.connect(url.strip(), container, lease)

"""`connect`: one way to get objects, whether they live in this process or on Redis."""

from contextlib import AbstractAsyncContextManager, nullcontext

from aioflow import abc
from aioflow._base import arguments
from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._local.backend import LocalBackend


def connect(
    url: str | None = None,
    *,
    container: str = "",
    lease_ms: float = 10_000,
    max_stall_ms: float | None = None,
    wait_ms: float = 0,
) -> AbstractAsyncContextManager[abc.Backend]:
    """Open a back end for an `async with` block. Leaving the block closes no object.

    With no `url`, objects live in this process. With a `redis://`, `rediss://` or `unix://` one,
    they live on that server. What a client holds goes back once it has been silent for
    `lease_ms`, and its own calls fail once the server has been unreachable for that long.

    With `max_stall_ms`, a thread keeps the client alive while its event loop is blocked, for up
    to that long. `wait_ms` is how long to keep trying a server that is not up yet.

    Raises:
        BackendError: The server is unreachable, wants a password or is not set up as needed.
    """
    arguments.text("container", container)
    grace, wait = arguments.duration("lease_ms", lease_ms), arguments.duration("wait_ms", wait_ms)
    if not 0.1 <= grace <= 86_400:
        raise InvalidArgumentError(f"lease_ms must be from 100 to 86,400,000; got {lease_ms}")
    max_stall = None if max_stall_ms is None else arguments.duration("max_stall_ms", max_stall_ms)
    if url is None:
        return nullcontext(LocalBackend(container))
    if not isinstance(url, str):
        raise InvalidArgumentError(f"url must be a str or None; got a {type(url).__name__}")
    try:
        from aioflow._redis.backend import Connection
    except ModuleNotFoundError as error:
        raise BackendError(f"a URL needs aioflow's `redis` extra: {error}") from error
    return Connection(url.strip(), container, grace, max_stall, wait)

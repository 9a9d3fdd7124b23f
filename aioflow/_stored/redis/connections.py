"""redis-py's bare connections, made from a URL.

Its client would not do: it retries by itself, which duplicates writes, its pool has a limit, and
it loses a reply when its caller is cancelled.
"""

from typing import Any

import redis
from redis import _parsers as parsers, exceptions
from redis.asyncio.connection import Connection, parse_url
from redis.utils import HIREDIS_AVAILABLE

from aioflow._base.errors import InvalidArgumentError
from aioflow._stored.home import disown_socket
from aioflow._stored.redis.replies import keeping_error_codes

Command = tuple[Any, ...]
Address = tuple[str, int]

BROKEN = (exceptions.RedisError, OSError)
"""What a connection raises when it has failed. That includes `TimeoutError`."""

_FOR_POOLS_AND_RETRIES = (
    "max_connections",
    "timeout",
    "retry_on_timeout",
    "retry_on_error",
    "health_check_interval",
)
_PARSER = keeping_error_codes(
    parsers._AsyncHiredisParser if HIREDIS_AVAILABLE else parsers._AsyncRESP2Parser  # noqa: SLF001
)
_BLOCKING_PARSER = keeping_error_codes(parsers._RESP2Parser)  # noqa: SLF001


class Endpoint:
    """How to reach one server."""

    def __init__(self, url: str, address: Address | None = None) -> None:
        self.url = url
        self._moved = {} if address is None else {"host": address[0], "port": address[1]}
        try:
            options = self._options(parse_url)
            self.connection()
        except (ValueError, TypeError, AttributeError, exceptions.RedisError):
            # Their text may quote the password.
            raise InvalidArgumentError(
                "url must be None, or redis://[[user]:password@]host[:port][/db], rediss://... or "
                "unix://path, with special characters percent-encoded and only redis-py's options; "
                "or for a file, sqlite:///path"
            ) from None
        host, port = self.address = options.get("host", "localhost"), options.get("port", 6379)
        self.name = f"Redis at {options.get('path') or f'{host}:{port}'}"

    def _options(self, parse: Any) -> dict[str, Any]:
        given = {k: v for k, v in parse(self.url).items() if k not in _FOR_POOLS_AND_RETRIES}
        return {**given, **self._moved, "protocol": 2, "decode_responses": False}

    def connection(self) -> Connection:
        options: dict[str, Any] = self._options(parse_url) | {
            "parser_class": _PARSER,
            "socket_timeout": None,  # redis-py's would swallow cancellations
            "socket_connect_timeout": None,
            "socket_read_size": 1 << 20,
        }
        connection: Connection = options.pop("connection_class", Connection)(**options)
        return connection

    def blocking_connection(self, timeout: float) -> Any:
        options: dict[str, Any] = self._options(redis.connection.parse_url) | {
            "parser_class": _BLOCKING_PARSER,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
        }
        return options.pop("connection_class", redis.Connection)(**options)


def disown(connection: Connection) -> None:
    """For a forked child."""
    writer = connection._writer  # noqa: SLF001
    inherited = writer and writer.get_extra_info("socket")
    if inherited:
        disown_socket(inherited.fileno())

"""Serving the statistics of a container's objects to Prometheus."""

import asyncio
import dataclasses
import socket
import threading
from collections.abc import Iterator
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import click

from aioflow._base.errors import FlowError
from aioflow._base.extras import library
from aioflow._base.names import Names
from aioflow._base.series import SERIES, Series, prometheus_families
from aioflow._cli import output
from aioflow._objects.backend import ObjectInfo
from aioflow._stored.catalog import Catalog
from aioflow._waiting.measuring import Labels, Values, labels_of

_OLDEST = Series(
    "oldest_seconds", "oldest", False, "How long the oldest readable element has waited", "seconds"
)


class _Collector:
    """Reads the store afresh for each scrape, from one of the HTTP server's threads."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._loop = catalog, asyncio.get_running_loop()

    async def read(self) -> dict[Labels, Values]:
        found: dict[Labels, Values] = {}
        for record in await self._catalog.records():
            found |= self._series(record.info(), await self._catalog.oldest_seconds(record))
            for each in await self._catalog.subscriptions(record):
                if each.name is not None:
                    found |= self._series(output.subscription_info(record, each), None)
        return found

    def _series(self, info: ObjectInfo, oldest_seconds: float | None) -> dict[Labels, Values]:
        values = dataclasses.asdict(info.statistics) | {"oldest_seconds": oldest_seconds}
        labels = labels_of(Names(info.kind, None, info.shared_name, self._catalog.container))
        return {labels: {name: value for name, value in values.items() if value is not None}}

    def collect(self) -> Iterator[Any]:
        values = asyncio.run_coroutine_threadsafe(self.read(), self._loop).result()
        return prometheus_families([*SERIES, _OLDEST], values)


def _application(collector: _Collector) -> Any:
    """While the store is away a scrape fails, which Prometheus shows as `up` being 0."""
    client = library("prometheus_client", "prometheus")
    registry = client.CollectorRegistry()
    registry.register(collector)
    serve_metrics = client.make_wsgi_app(registry)

    def application(environ: dict[str, Any], start_response: Any) -> Any:
        try:
            return serve_metrics(environ, start_response)
        except FlowError as error:
            line = output.error_line(str(error))
            click.echo(line, err=True)
            start_response(
                "503 Service Unavailable", [("Content-Type", "text/plain; charset=utf-8")]
            )
            return [line.encode()]

    return application


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        [(self.address_family, _, _, _, address), *_] = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        super().__init__(address, _QuietHandler)  # type: ignore[arg-type]


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


async def serve(catalog: Catalog, host: str, port: int) -> None:
    """Serve until cancelled."""
    application = _application(_Collector(catalog))
    try:
        server = _Server(host, port)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {host}, port {port}: {error}") from None
    with server:
        server.set_app(application)
        click.echo(output.escaped(f"serving metrics on {host}, port {server.server_port}"))
        threading.Thread(target=server.serve_forever, name="aioflow export", daemon=True).start()
        try:
            await asyncio.Event().wait()
        finally:
            server.shutdown()

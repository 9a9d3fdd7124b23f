"""What runs in a worker's process: it loads one function, and answers calls of it."""

import contextlib
import contextvars
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from aioflow._workers.forks import after_fork
from aioflow._workers.process import errors, logs, spans, wire
from aioflow._workers.process.page import Page
from aioflow._workers.process.randomness import reseed_generators
from aioflow._workers.resources import Resource, bound

LOADING_SECONDS = 30.0
"""Unpickling an item may import modules. For this long, that does not count against the timeout."""


class Installation(NamedTuple):
    """The first message."""

    functions: bytes
    """The function, and what makes its resource or None."""
    stream: tuple[int, ...]
    """Tells this process's random numbers from the others'. With zeros, they stay as they are."""
    logging: logs.LogSettings
    forwards_spans: bool
    argv: list[str]
    place: int
    """Its number in the page."""
    page: tuple[int, int | str]
    regions: list[int]
    uses_linux: bool


class _Connection:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # it is not, if the parent has a default timeout
        self._socket.set_inheritable(False)
        self._file = self._socket.makefile("rb")
        self._sending = threading.RLock()  # any thread may log

    def next_header(self) -> wire.Header | None:
        data = self._file.read(wire.HEADER_SIZE)
        return wire.read_header(data) if len(data) == wire.HEADER_SIZE else None

    def body(self, size: int) -> bytes:
        return self._file.read(size)

    def send(self, message: bytes) -> None:
        with self._sending:
            self._socket.sendall(message)

    def send_record(self, kind: int, fields: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # the parent has gone
            self.send(wire.encode(kind, fields))

    def disown(self) -> None:
        """In a fork of this process, which must not keep the socket open or write to it."""
        self._sending = threading.RLock()
        with contextlib.suppress(OSError):  # this is a fork of a fork
            os.close(self._socket.detach())


def main(descriptor: int) -> None:
    _outlive_ctrl_c()
    connection = _Connection(descriptor)
    after_fork(connection.disown)
    if (header := connection.next_header()) is None:
        return
    installation: Installation = wire.decode(connection.body(header[1]))
    _end_with_the_parent(installation.uses_linux)
    try:
        fn, make = _install(installation, connection)
    except BaseException as error:
        connection.send(wire.encode(wire.FAILURE, errors.pack(error)))
        return
    connection.send(wire.encode(wire.RESULT, None))
    if make is None:
        _serve(fn, installation, connection)
        return
    context = contextvars.copy_context()
    resource = Resource(make, context)
    if connection.next_header() is not None and _answer(resource.open, connection):
        context.run(_serve, bound(fn, resource), installation, connection)
        _answer(resource.close, connection)
        connection.next_header()  # an exit that the parent has not asked for would be a death


def _answer(step: Callable[[], None], connection: _Connection) -> bool:
    """Take a step that is no call, tell the parent, and return whether it went well."""
    try:
        step()
        reply, went_well = wire.encode(wire.RESULT, None), True
    except BaseException as error:
        reply, went_well = wire.encode(wire.FAILURE, errors.pack(error)), False
    _flush_output()
    connection.send(reply)
    return went_well


def _outlive_ctrl_c() -> None:
    """The parent decides. Programs inherit an ignored or a blocked signal, but not a handler."""
    signal.signal(signal.SIGINT, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _end_with_the_parent(uses_linux: bool) -> None:
    """Standard input is a pipe that only the parent holds open."""
    lifeline = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        if sys.platform != "win32":
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    if sys.platform == "linux" and uses_linux:  # the kernel does it, whoever holds the GIL
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="aioflow lifeline", daemon=True).start()


def _install(installation: Installation, connection: _Connection) -> tuple[Any, Any]:
    sys.argv[:] = installation.argv
    for region in installation.regions:
        os.set_inheritable(region, False)
    fn, make = pickle.loads(installation.functions)
    logs.forward(installation.logging, partial(connection.send_record, wire.LOG))
    if installation.forwards_spans:
        spans.forward(partial(connection.send_record, wire.SPAN))
    if any(installation.stream):
        reseed_generators(installation.stream)
    return fn, make


def _serve(fn: Callable[[Any], Any], installation: Installation, connection: _Connection) -> None:
    page, place, serial = Page(*installation.page), installation.place, 0
    regions = [wire.Region(*each) for each in enumerate(installation.regions)]
    while (header := connection.next_header()) is not None and header[0] == wire.CALL:
        _, size, number, buffers, _ = header
        serial += 1
        page.set_status(place, serial, time.monotonic() + LOADING_SECONDS)
        body = connection.body(size)
        region = regions[number] if regions else None
        if page.is_shut():
            reply = wire.encode(wire.NOT_STARTED, None)
        else:
            began = time.perf_counter()
            try:
                argument = wire.decode(body, buffers, region)
                page.set_status(place, serial, time.monotonic())
                result = contextvars.copy_context().run(fn, argument)
                reply = wire.encode(wire.RESULT, result, region, time.perf_counter() - began)
            except BaseException as error:
                page.set_flag(place, True)
                seconds = time.perf_counter() - began
                reply = wire.encode(wire.FAILURE, errors.pack(error), seconds=seconds)
            argument = result = None
            _flush_output()
        page.set_status(place, serial, 0)
        connection.send(reply)


def _flush_output() -> None:
    """Or a later kill would lose what this call has printed."""
    try:
        sys.stdout.flush()
    except (AttributeError, OSError, ValueError):  # there is none, or it is closed
        return

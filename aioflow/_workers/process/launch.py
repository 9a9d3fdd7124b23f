"""A worker's process, as its parent sees it: starting it, its socket, and its end."""

import asyncio
import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

from aioflow._workers.calls import call_on_the_loop
from aioflow._workers.forks import after_fork
from aioflow._workers.process import wire
from aioflow._workers.process.page import Page
from aioflow._workers.threads import Thread
from aioflow._workers.worker import GRACE_SECONDS

USES_LINUX = sys.platform == "linux"
"""Whether to use what only Linux has: shared regions, and a kill by the kernel."""
MOST_SENT = 4
"""How many calls a process may have at once. Each has a region."""
_RECEIVE_BYTES = 1 << 18

_PROGRAM = """\
import gc, marshal, sys
gc.disable()
sys.path[:], descriptor = marshal.load(sys.stdin.buffer)
from aioflow._workers.process.child import main
gc.freeze()  # so that neither the start nor the exit searches our own modules for garbage
gc.enable()
main(descriptor)
"""
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
MALLOC_VARIABLES = {"MALLOC_TRIM_THRESHOLD_": str(1 << 27), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
"""Without these, glibc may return a call's memory to the system and fault it in for the next."""


def _environment(processes: int) -> dict[str, str]:
    environment = {**MALLOC_VARIABLES, **os.environ}
    if not any(name in environment for name in _THREAD_VARIABLES):
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        environment |= dict.fromkeys(_THREAD_VARIABLES, str(max(1, cores // processes)))
    return environment


def _in_a_group_of_its_own(descriptor: int, page: Page, regions: list[int]) -> dict[str, Any]:
    """Return arguments for `Popen`. So Ctrl-C does not reach it, and a kill gets its programs."""
    if sys.platform == "win32":
        os.set_handle_inheritable(descriptor, True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [descriptor]})
        return {"startupinfo": handles, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"pass_fds": [descriptor, page.handle, *regions], "start_new_session": True}


class Process(asyncio.BufferedProtocol):
    """Calls `on_messages` as they come, and `on_end` once it has exited and said all."""

    def __init__(
        self,
        name: str,
        page: Page,
        on_messages: Callable[[list[tuple[wire.Header, bytearray]]], None],
        on_end: Callable[[], None],
    ) -> None:
        self._name, self._on_messages, self._on_end = name, on_messages, on_end
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._scratch, self._received = memoryview(bytearray(_RECEIVE_BYTES)), bytearray()
        self._is_connected = self._is_leaving = self._has_exited = self.has_ended = False
        self._exited = threading.Event()
        self._threads: list[Thread] = []
        self.regions: list[wire.Region] = []
        self._transports_socket: socket.socket | None = None
        self._socket, theirs = socket.socketpair()
        try:
            with theirs:
                has_regions = USES_LINUX and hasattr(os, "memfd_create")  # not in every build
                for number in range(MOST_SENT if has_regions else 0):
                    self.regions.append(wire.Region(number, os.memfd_create("aioflow")))
                self._popen = self._start(theirs.fileno(), page)
        except BaseException:
            self._close_descriptors()
            raise
        _processes.add(self)
        self._in_a_thread(self._wait_for_exit)

    def _start(self, descriptor: int, page: Page) -> subprocess.Popen[bytes]:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # noqa: SLF001
        popen: subprocess.Popen[bytes] = subprocess.Popen(
            [sys.executable, *flags, "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            bufsize=0,
            env=_environment(page.processes),
            **_in_a_group_of_its_own(descriptor, page, [each.descriptor for each in self.regions]),
        )
        assert popen.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # it has died, which will be noticed
            popen.stdin.write(marshal.dumps((list(map(str, sys.path)), descriptor)))
        return popen

    async def connect(self) -> None:
        self._socket.setblocking(False)
        self._transports_socket = self._socket.dup()
        await self._loop.connect_accepted_socket(lambda: self, self._transports_socket)

    def send(self, message: bytes) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(message)

    # What the transport calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._is_connected = cast(asyncio.Transport, transport), True

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        received = self._received
        received += self._scratch[:nbytes]
        messages, start, available = [], 0, len(received)
        while (body := start + wire.HEADER_SIZE) <= available:
            header = wire.read_header(received, start)
            if (end := body + header[1]) > available:
                break
            messages.append((header, received[body:end]))
            start = end
        if messages:
            del received[:start]
            self._on_messages(messages)

    def eof_received(self) -> None:
        assert self._transport is not None
        self._transport.abort()  # a close would wait to send what nobody will read

    def connection_lost(self, error: Exception | None) -> None:
        # A write to a dead process ends the transport, though its last replies may be unread.
        with contextlib.suppress(OSError):
            while nbytes := self._socket.recv_into(self._scratch):
                self.buffer_updated(nbytes)
        self._is_connected = False
        if not self._is_leaving:
            self._kill_unless_it_exits()
        self._end_if_all_is_over()

    # Its end

    def leave(self) -> None:
        """Ask it to exit. What its function has left running gets a second to end."""
        if self._transport is not None and self._is_connected:
            self._is_leaving = True
            with contextlib.suppress(OSError):
                self._transport.write_eof()
        self._kill_unless_it_exits()

    def kill(self) -> None:
        """Kill it, with the programs that it has started."""
        if not self._has_exited:
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(OSError):  # they have all gone
            if sys.platform == "win32":
                self._popen.kill()
            else:
                os.killpg(self._popen.pid, signal.SIGKILL)

    def _kill_unless_it_exits(self) -> None:
        def job() -> None:
            if not self._exited.wait(GRACE_SECONDS):
                self._kill_group()

        if not self._has_exited:
            self._in_a_thread(job)

    def _in_a_thread(self, job: Callable[[], None]) -> None:
        thread = Thread(self._name)
        thread.post(job)
        self._threads.append(thread)

    def _wait_for_exit(self) -> None:
        self._popen.wait()
        self._exited.set()
        if not self._is_leaving:
            self._kill_group()
        call_on_the_loop(self._loop, self._note_exit)

    def _note_exit(self) -> None:
        self._has_exited = True
        self._end_if_all_is_over()

    def _end_if_all_is_over(self) -> None:
        if self._has_exited and not self._is_connected and not self.has_ended:
            self.has_ended = True
            self._on_end()

    def how_it_ended(self) -> str:
        code = self._popen.returncode
        if code < 0 and -code in set(signal.Signals):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with code {code}"

    def close(self) -> None:
        """Free all that is left, once it has ended."""
        self.cut_lifeline()
        self._close_descriptors()
        for thread in self._threads:
            thread.stop()
        for thread in self._threads:
            thread.join()

    def cut_lifeline(self) -> None:
        assert self._popen.stdin is not None
        self._popen.stdin.close()

    def _close_descriptors(self) -> None:
        self._socket.close()
        if self._transports_socket is not None:
            self._transports_socket.close()
        while self.regions:
            self.regions.pop().close()


_processes: weakref.WeakSet[Process] = weakref.WeakSet()


def _after_fork() -> None:
    """Or a fork of the parent would keep its workers alive."""
    for process in _processes:
        process.cut_lifeline()


after_fork(_after_fork)

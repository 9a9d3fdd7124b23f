"""How one client of the file wakes another.

Each `connect` block has an address, with which its clients' ids begin, and a datagram socket of
that name in a folder beside the file. A wake-up goes there after the commit. It is also noted in
the table `wake_ups`, which is polled: a sender may be killed first, or a socket be full or missing.
"""

import contextlib
import errno
import os
import socket
import sys

from aioflow._stored.home import disown_socket
from aioflow._stored.sqlite.database import Database
from aioflow._stored.store import NOTICES

WakeUp = tuple[bytes, bytes]
"""A client's id, and a message."""

EVERY_CLIENT = b"*"
HAS_SOCKETS = sys.platform != "win32"
_LARGEST_DATAGRAM = 2048
"""The limit of macOS."""
_MOST_AT_ONCE = 1000


def client_of(channel: bytes) -> bytes:
    return channel.rpartition(b":")[2]


def _address_of(client: bytes) -> str:
    return client.partition(b".")[0].decode()


class WakeUps:
    """`receive` and `disown` are for the loop, and the rest for the worker's thread."""

    def __init__(self, path: str) -> None:
        self._address = os.urandom(6).hex()
        self.client_prefix = self._address.encode() + b"."
        self._folder = self._short_folder = path + "-wake"
        self._folder_descriptor: int | None = None
        self.socket: socket.socket | None = None
        self._polled_until = 0

    # The socket

    def open(self) -> None:
        """Call this with the write lock, so that no socket is swept before it is ready."""
        for _try in range(3):  # the last client to leave removes the folder
            if HAS_SOCKETS and self.socket is None:
                try:
                    self._bind()
                    self._sweep()
                except OSError:
                    self.close()

    def _bind(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        if sys.platform == "linux":  # a socket's path may have only about 100 bytes
            self._folder_descriptor = os.open(self._folder, os.O_RDONLY)
            self._short_folder = f"/proc/self/fd/{self._folder_descriptor}"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self.socket.bind(f"{self._short_folder}/{self._address}")

    def _sweep(self) -> None:
        """Remove the sockets of processes that were killed."""
        for address in os.listdir(self._folder):
            path = f"{self._short_folder}/{address}"
            probe = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            with probe, contextlib.suppress(OSError):
                if probe.connect_ex(path) == errno.ECONNREFUSED:
                    os.unlink(path)

    def close(self) -> None:
        own, self.socket = self.socket, None
        if own is not None:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._short_folder}/{self._address}")
            own.close()
            with contextlib.suppress(OSError):  # others are still there
                os.rmdir(self._folder)
        descriptor, self._folder_descriptor = self._folder_descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def disown(self) -> None:
        """For a forked child."""
        if self.socket is not None:
            disown_socket(self.socket.fileno())

    # Sending

    def note(self, database: Database, wake_ups: list[WakeUp]) -> None:
        rows = [
            (client, message if message in NOTICES else b"", database.now)
            for client, message in wake_ups
            if not client.startswith(self.client_prefix)
        ]
        if rows:
            database.sql.executemany("REPLACE INTO wake_ups VALUES (?, ?, ?)", rows)

    def send(self, wake_ups: list[WakeUp]) -> list[WakeUp]:
        """Return those that are for this block's own clients."""
        own = []
        for client, message in wake_ups:
            if client.startswith(self.client_prefix):
                own.append((client, message))
            elif self.socket is not None:
                fits = len(client) + len(message) < _LARGEST_DATAGRAM
                datagram = b"%s %s" % (client, message if fits else b"")
                with contextlib.suppress(OSError):
                    self.socket.sendto(datagram, f"{self._short_folder}/{_address_of(client)}")
        return own

    def wake_everyone(self) -> bool:
        """Return whether there is another block that may hear it."""
        if self.socket is None:
            return False
        is_heard = False
        with contextlib.suppress(OSError):
            for address in set(os.listdir(self._folder)) - {self._address}:
                with contextlib.suppress(OSError):
                    self.socket.sendto(EVERY_CLIENT, f"{self._short_folder}/{address}")
                    is_heard = True
        return is_heard

    # Receiving

    def receive(self) -> list[WakeUp]:
        assert self.socket is not None
        received: list[WakeUp] = []
        with contextlib.suppress(OSError):  # there is no more
            while len(received) < _MOST_AT_ONCE:
                client, _, message = self.socket.recv(_LARGEST_DATAGRAM).partition(b" ")
                received.append((client, message))
        return received

    def poll(self, database: Database) -> list[WakeUp]:
        """Return those noted since the last poll. One that comes twice only costs a tick."""
        rows = database.sql.execute(
            "SELECT client, notice, time FROM wake_ups "
            "WHERE client > ? AND client < ? AND time > ?",
            (self.client_prefix, self.client_prefix + b"\xff", self._polled_until),
        ).fetchall()
        self._polled_until = max((time for _, _, time in rows), default=self._polled_until)
        return [(client, notice) for client, notice, _ in rows]

"""Handing bytes to processes on this host, on Linux.

A segment is a sealed `memfd`. It has no name in any file system, only its owner's user can open
it through /proc, and the kernel frees it with its last holder, so it cannot outlive a crash.
"""

import asyncio
import functools
import mmap
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .encoding import Bytes

_STEP = 1 << 24


@functools.cache
def host() -> str | None:
    """Return what processes that can share memory have in common, or None if this one cannot."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    except OSError:
        return None


class Segment:
    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("shared memory needs Linux")
        token = os.urandom(12).hex()
        self._fd = os.memfd_create(f"aioflow-{token}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.fchmod(self._fd, 0o600)
        self.address = f"{os.getpid()} {self._fd} {token}"

    async def fill(self, parts: Sequence[Bytes]) -> None:
        import fcntl

        for whole in parts:
            part = memoryview(whole)
            while part:
                part = part[os.write(self._fd, part[:_STEP]) :]
                await asyncio.sleep(0)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE
        fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, seals)

    def close(self) -> None:
        os.close(self._fd)


def attach(address: bytes) -> memoryview:
    """Map a segment, copy-on-write. An address that names anything else is refused."""
    pid, fd, token = address.decode().split()
    path, expected = f"/proc/{int(pid)}/fd/{int(fd)}", f"/memfd:aioflow-{token} (deleted)"
    if os.readlink(path) == expected:
        with open(path, "rb", buffering=0) as file:
            if os.readlink(f"/proc/self/fd/{file.fileno()}") == expected:  # it may have been reused
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    raise OSError(f"{path} is not the sender's segment")

"""Handing bytes to processes on this host, on Linux.

A segment is a `memfd` of a sealed size. It has no name in any file system, only its owner's user
can open it through /proc, and the kernel frees it with its last holder, so it cannot outlive a
crash. A receiver holds a shared `flock` for as long as its mapping lives, and the sender writes
to a segment again only when there is none.
"""

import asyncio
import contextlib
import functools
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

if sys.platform == "linux":
    import fcntl

_STEP = 1 << 24
_KEPT = 2
"""Receivers tend to hold one value while they get the next."""


@functools.cache
def host() -> str | None:
    """Return what processes that can share memory have in common, or None if this one cannot."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    except OSError:
        return None


class Segment:
    def __init__(self, size: int) -> None:
        if sys.platform != "linux":
            raise OSError("shared memory needs Linux")
        if not (hasattr(os, "memfd_create") and hasattr(fcntl, "F_ADD_SEALS")):
            raise OSError("this Python was built without memfd")
        token = os.urandom(12).hex()
        self._fd = os.memfd_create(f"aioflow-{token}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.fchmod(self._fd, 0o600)
        os.ftruncate(self._fd, size)
        fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        self.size, self.address = size, f"{os.getpid()} {self._fd} {token}"
        self._mapping: mmap.mmap | None = None
        self._has_pages = False

    async def fill(self, parts: Sequence[bytes | memoryview]) -> None:
        """New pages are quicker to write to as a file, and those that exist through a mapping."""
        if self._has_pages and self._mapping is None:
            self._mapping = mmap.mmap(self._fd, self.size)
        if self._mapping is not None:
            self._mapping.seek(0)
        write = self._mapping.write if self._mapping else functools.partial(os.write, self._fd)
        for whole in parts:
            part = memoryview(whole)
            while part:
                part = part[write(part[:_STEP]) :]
                await asyncio.sleep(0)
        self._has_pages = True

    def is_mapped(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
        os.close(self._fd)


class Segments:
    """A sender's segments. New pages cost more than filling them, so the last are kept a while."""

    def __init__(self, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        self._kept: dict[Segment, asyncio.TimerHandle] = {}
        self._closed = False

    @contextlib.contextmanager
    def use(self, size: int) -> Iterator[Segment]:
        """Lend a segment that nobody maps. After a failed round a receiver may yet, so it goes."""
        segment = next((s for s in self._kept if s.size == size and not s.is_mapped()), None)
        if segment is None:
            segment = Segment(size)
        else:
            self._kept.pop(segment).cancel()
        try:
            yield segment
        except BaseException:
            segment.close()
            raise
        loop = asyncio.get_running_loop()
        self._kept[segment] = loop.call_later(self._keep_seconds, self._drop, segment)
        if self._closed or len(self._kept) > _KEPT:
            self._drop(next(iter(self._kept)))

    def _drop(self, segment: Segment) -> None:
        self._kept.pop(segment).cancel()
        segment.close()

    def close(self) -> None:
        self._closed = True
        for segment in list(self._kept):
            self._drop(segment)


def attach(address: bytes) -> memoryview:
    """Map a segment, copy-on-write. An address that names anything else is refused."""
    pid, fd, token = address.decode().split()
    path, expected = f"/proc/{int(pid)}/fd/{int(fd)}", f"/memfd:aioflow-{token} (deleted)"
    if os.readlink(path) == expected:
        with open(path, "rb", buffering=0) as file:
            if os.readlink(f"/proc/self/fd/{file.fileno()}") == expected:  # it may have been reused
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the mapping inherits it
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    raise OSError(f"{path} is not the sender's segment")

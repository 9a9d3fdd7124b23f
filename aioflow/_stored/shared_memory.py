"""Handing bytes to processes on this host, on Linux.

A segment is a `memfd` of a sealed size. It has no name in any file system, only its owner's user
can open it through /proc, and the kernel frees it with its last holder, so it cannot outlive a
crash. A receiver holds a shared `flock` for as long as it may read, and the sender writes to a
segment again only when there is none.
"""

import asyncio
import contextlib
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

if sys.platform == "linux":
    import fcntl

K = TypeVar("K")
V = TypeVar("V")
_STEP = 1 << 24
_KEPT = 2
"""Receivers tend to hold one value while they get the next."""
_MOST_MAPPINGS = 32
"""Each takes a file descriptor."""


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

    def is_held(self) -> bool:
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


class _Kept(Generic[K, V]):
    """The last few values that were used. Each is dropped once it has been unused for a while."""

    def __init__(self, most: int, seconds: float, on_drop: Callable[[V], None] | None) -> None:
        self._most, self._seconds, self._on_drop = most, seconds, on_drop
        self.by_key: dict[K, V] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}

    def take(self, key: K) -> V:
        self._timers.pop(key).cancel()
        return self.by_key.pop(key)

    def keep(self, key: K, value: V) -> None:
        if key in self.by_key:
            self._drop(key)
        self.by_key[key] = value
        self._timers[key] = asyncio.get_running_loop().call_later(self._seconds, self._drop, key)
        self._trim()

    def close(self) -> None:
        self._most = 0
        self._trim()

    def _trim(self) -> None:
        while len(self.by_key) > self._most:
            self._drop(next(iter(self.by_key)))

    def _drop(self, key: K) -> None:
        value = self.take(key)
        if self._on_drop is not None:
            self._on_drop(value)


class Segments:
    """A sender's segments. New pages cost more than filling them, so the last are kept a while."""

    def __init__(self, keep_seconds: float) -> None:
        self._kept = _Kept[str, Segment](_KEPT, keep_seconds, Segment.close)

    @contextlib.contextmanager
    def use(self, size: int) -> Iterator[Segment]:
        """Lend a segment that nobody holds. After a failed round a receiver may yet, so it goes."""
        kept = self._kept.by_key.values()
        free = next((each for each in kept if each.size == size and not each.is_held()), None)
        segment = Segment(size) if free is None else self._kept.take(free.address)
        try:
            yield segment
        except BaseException:
            segment.close()
            raise
        self._kept.keep(segment.address, segment)

    def close(self) -> None:
        self._kept.close()


class Mappings:
    """A receiver's read-only mappings. Mapping pages costs as much as reading them twice, and
    senders reuse their segments, so the last are kept a while."""

    def __init__(self, keep_seconds: float) -> None:
        self._kept = _Kept[bytes, memoryview](_MOST_MAPPINGS, keep_seconds, None)

    @contextlib.contextmanager
    def hold(self, address: bytes) -> Iterator[memoryview]:
        """Give a segment's bytes, which may change once the block has ended."""
        with _open_and_lock(address) as file:
            if address in self._kept.by_key:
                mapping = self._kept.take(address)
            else:
                self._drop_closed()
                mapping = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            try:
                yield mapping
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # or a new mapping would keep the lock
                self._kept.keep(address, mapping)

    def _drop_closed(self) -> None:
        """Free the segments that their senders have given up, as when the sizes vary."""
        for address in list(self._kept.by_key):
            try:
                _path_of(address)
            except OSError:
                self._kept.take(address)

    def close(self) -> None:
        self._kept.close()


def attach(address: bytes) -> memoryview:
    """Map a segment, copy-on-write. The mapping inherits the lock, and holds it for its life."""
    with _open_and_lock(address) as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


@contextlib.contextmanager
def _open_and_lock(address: bytes) -> Iterator[BinaryIO]:
    with open(_path_of(address), "rb", buffering=0) as file:
        token = address.split()[2]
        _path_of(b"%d %d %s" % (os.getpid(), file.fileno(), token))  # the number may be reused
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        yield file


def _path_of(address: bytes) -> str:
    """An address that names anything but a segment is refused."""
    pid, fd, token = address.decode().split()
    path = f"/proc/{int(pid)}/fd/{int(fd)}"
    if os.readlink(path) != f"/memfd:aioflow-{token} (deleted)":
        raise OSError(f"{path} is not the sender's segment")
    return path

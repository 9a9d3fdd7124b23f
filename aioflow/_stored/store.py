"""What the client needs of the place where objects are kept.

A store runs the scripts in `lua/`, keeps blobs, wakes clients and lists objects. Every request is
safe to repeat, and a store does so for up to `Home.grace` before it raises `BackendError`.
"""

import math
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple, Protocol

from aioflow._base.errors import BackendError

Chunk = tuple[bytes, bytes | memoryview]
"""A key, and up to 1 MB of a blob. It expires unless a script adopts it."""
UNADOPTED_MS = 600_000
"""How long the chunks of a client that died in mid-upload stay."""
FIRST_PAGE = 16
"""How many members `sorted_items` fetches at first."""
NOTICES = b"reset", b"deleted"
"""The wake-ups that say something which the next tick will not."""


class Tick(NamedTuple):
    """One run of an object's script, with what goes in the same round trip."""

    script: str
    prefix: bytes
    argument: bytes
    adds_data: bool
    chunks: list[Chunk]
    """To be stored first."""
    preview_key: bytes | None
    """To be read and deleted afterwards."""


class TickSource(Protocol):
    """A session, as its store sees it."""

    def next_tick(self, is_first_try: bool, store_is_full: bool, store_was_away: bool) -> Tick:
        """Called just before each try is sent.

        `store_was_away` says that other clients may not have been able to tick just now, even if
        this one did not try to.
        """

    def answered(self, reply: bytes | int, preview: bytes | None) -> None: ...

    def not_run(self) -> None:
        """Hear that the last try has surely changed nothing."""

    def refused(self, error: BackendError) -> None:
        """Hear that the store will not run ticks for now, and has stopped trying."""

    def give_up(self, error: BackendError) -> bool:
        """Hear that the store has been away for a whole `grace`. Return whether to stop trying."""

    def abort(self, error: BackendError) -> None: ...

    def hear(self, message: bytes) -> None:
        """Take a wake-up. An empty one also comes whenever some may have been missed."""


class Ticker(Protocol):
    """Runs one session's ticks, and brings its wake-ups."""

    failures: int
    """Above 0 while the store has been failing, or slow, to answer."""

    def is_in_an_outage(self) -> bool:
        """Whether so many have failed that a client that leaves should not wait for the next."""

    def submit(self) -> None:
        """Have the next tick run."""

    def listen(self, channel: bytes | None) -> None:
        """Listen on this channel alone, or on none."""

    async def wait_until_listening(self) -> None: ...


class Connection(Protocol):
    """The way to one object's data."""

    client_prefix: bytes
    """What the ids of this store's clients must start with."""
    path: str | None
    """It tells a file from its copy. A server has nothing like it, but many addresses."""

    @property
    def name(self) -> str:
        """How messages refer to the store."""

    async def check(self) -> bool:
        """Get ready for a new client, or refuse a store that could lose data.

        Return whether the store has only just come back.
        """

    async def run(self, script: str, prefix: bytes, *args: object) -> Any: ...

    def ticker(self, source: TickSource) -> Ticker: ...

    def silence(self) -> str:
        """Say why a call may have had no answer."""

    def full(self) -> BackendError:
        """Return the error for a write that there was no room for."""

    async def sweep(self, prefix: bytes) -> None:
        """Delete the keys that this object's earlier incarnations have left."""

    # Blobs

    async def put_chunks(self, chunks: Sequence[Chunk]) -> None: ...

    def drop_chunks(self, keys: Sequence[bytes]) -> None:
        """Do so in the background, if it can be done."""

    async def read_chunks(self, spans: Sequence[tuple[bytes, int, int]]) -> list[bytes]:
        """Each span is a key, a start and a stop."""

    async def chunk_lengths(self, keys: Sequence[bytes]) -> list[int]: ...

    # Looking, with no script, so that the right to read is enough

    async def fields(self, key: bytes, names: Sequence[bytes]) -> list[bytes | None]: ...

    def hash_items(self, key: bytes) -> AsyncIterator[tuple[bytes, bytes]]: ...

    def list_items(self, key: bytes) -> AsyncIterator[bytes]: ...

    def sorted_items(
        self, key: bytes, above: float = -math.inf, up_to: float = math.inf
    ) -> AsyncIterator[tuple[bytes, float]]:
        """Yield the members whose scores are in this range, with those. The first few are cheap."""

    async def count_sorted(self, key: bytes, up_to: float = math.inf) -> int:
        """Count the members whose scores are no higher."""

    async def time(self) -> float:
        """Return the ms of the scripts' clock."""


Runs = Sequence[tuple[Connection, bytes, Sequence[object]]]
"""Each is the way to an object, its prefix, and a script's arguments."""


class Store(Protocol):
    async def start(self) -> None: ...

    async def close(self) -> None:
        """Called once the `Home` is closed, even if `start` failed."""

    def connect(self) -> Connection: ...

    def objects(
        self, container: str, fields: Sequence[bytes]
    ) -> AsyncIterator[tuple[bytes, list[bytes | None]]]:
        """Yield each object's prefix, and these fields of its `meta`. One may come twice."""

    async def sweep(self, container: str) -> None:
        """Delete the keys of the objects that no longer exist."""

    def run_blocking(self, script: str, runs: Runs) -> None:
        """From one other thread, try once to run a script with each prefix and its arguments."""

    def close_blocking(self) -> None:
        """Close what that thread has used."""

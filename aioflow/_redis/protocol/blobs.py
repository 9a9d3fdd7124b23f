"""Moving bytes: small ones inside a tick, large ones beside it as a blob in 1 MB chunks.

A piece is `[rows, bytes]`, or `[rows, blob, offset, length]`. Its rows are equally long.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from aioflow._base.errors import ResourceExhaustedError
from aioflow._redis.codec.values import Bytes, check_size
from aioflow._redis.transport.network import Command, Network, Route

Piece = list[Any]

CHUNK = 1 << 20
MAX_PIECES = 100_000
_INLINE_PIECE = 1 << 10
_INLINE_CALL = 1 << 18
_WINDOW = 4
"""Chunks per round trip."""
_UNCLAIMED_MS = 600_000
"""How long the chunks of a client that died in mid-upload stay."""


class Payload:
    """The pieces of one write, and the blob that the large ones share."""

    def __init__(self, label: str, items: Sequence[tuple[int, Sequence[Bytes]]]) -> None:
        if len(items) > MAX_PIECES:
            raise ResourceExhaustedError(
                f"{label}: {len(items)} keys or objects are over the limit of {MAX_PIECES} for "
                "one call on Redis"
            )
        self.pieces: list[Piece] = []
        self.parts: list[Bytes] = []
        self.nbytes = inline = 0
        for rows, parts in items:
            size = sum(map(len, parts))
            if not size or (size < _INLINE_PIECE and inline < _INLINE_CALL):
                self.pieces.append([rows, b"".join(parts)])
                inline += size
            else:
                self.pieces.append([rows, None, self.nbytes, size])
                self.parts += parts
                self.nbytes += size
        self.weight = inline + min(self.nbytes, CHUNK)
        """About how many bytes this adds to a tick."""
        self.chunks = -(-self.nbytes // CHUNK)
        self.fields: dict[str, Any] = {"pieces": self.pieces}
        if self.nbytes:
            check_size(label, self.nbytes)
            self.blob = b"%s.%d" % (os.urandom(12).hex().encode(), self.chunks)
            self.fields |= {"blob": self.blob, "bytes": self.nbytes}
            for piece in self.pieces:
                piece[1] = self.blob if piece[1] is None else piece[1]

    def cut(self) -> Iterator[Bytes]:
        """Yield the blob's chunks."""
        pending: list[Bytes] = []
        room = CHUNK
        for whole in self.parts:
            part = memoryview(whole)
            while len(part) >= room:
                yield b"".join([*pending, part[:room]]) if pending else part[:room]
                part, pending, room = part[room:], [], CHUNK
            pending += [part] if part else []
            room -= len(part)
        if pending:
            yield b"".join(pending)


class Blobs:
    """The blobs of one object."""

    def __init__(self, network: Network, route: Route, base: bytes) -> None:
        self._network, self._route, self._base = network, route, base
        self.preview: tuple[bytes, bytes] | None = None
        """The name and content of a blob that came with the last tick."""

    def _key(self, blob: bytes, chunk: int) -> bytes:
        return b"%sblob:%s:%d" % (self._base, blob, chunk)

    def stores(self, payload: Payload) -> Iterator[Command]:
        """Yield the commands that store a blob. It expires unless a tick adopts it."""
        for number, chunk in enumerate(payload.cut()):
            yield b"SET", self._key(payload.blob, number), chunk, b"NX", b"PX", _UNCLAIMED_MS

    async def upload(self, payload: Payload) -> None:
        commands = self.stores(payload)
        try:
            while window := list(islice(commands, _WINDOW)):
                await self._network.request(self._route, *window)
        except BaseException:
            self.abandon(payload)
            raise

    def abandon(self, payload: Payload) -> None:
        keys = [self._key(payload.blob, number) for number in range(payload.chunks)]
        self._network.send(self._route, (b"UNLINK", *keys))

    async def fetch(self, pieces: Sequence[Piece]) -> tuple[Bytes, list[int]]:
        """Return the bytes of the pieces, one after another, and the length of each."""
        if len(pieces) == 1:
            [piece] = pieces
            if len(piece) == 2:
                return piece[1], [len(piece[1])]
            if self.preview is not None and self.preview[0] == piece[1]:
                content = memoryview(self.preview[1])[piece[2] : piece[2] + piece[3]]
                self.preview = None
                return content, [len(content)]
        sizes = [len(piece[1]) if len(piece) == 2 else piece[3] for piece in pieces]
        if all(len(piece) == 2 for piece in pieces):
            return b"".join([piece[1] for piece in pieces]), sizes
        spans = list(self._spans(pieces, sizes))
        if sum(sizes) > CHUNK:
            await self._verify(spans)
        data = np.empty(sum(sizes), np.uint8).data
        offset = 0
        for piece, size in zip(pieces, sizes, strict=True):
            if len(piece) == 2:
                data[offset : offset + size] = piece[1]
            offset += size
        for window in _windows(spans):
            reads = [(b"GETRANGE", key, start, stop - 1) for key, start, stop, _ in window]
            replies = await self._network.request(self._route, *reads)
            for (_, start, stop, at), reply in zip(window, replies, strict=True):
                if len(reply) != stop - start:
                    raise ValueError("a chunk is missing or short")
                data[at : at + len(reply)] = reply
        return data, sizes

    def _spans(self, pieces: Sequence[Piece], sizes: list[int]) -> Iterator[list[Any]]:
        """Yield `[chunk key, start, stop, offset in the result]`, with neighbours merged."""
        span: list[Any] = []
        offset = 0
        for piece, size in zip(pieces, sizes, strict=True):
            done = 0 if len(piece) > 2 else size
            if done < size and not 0 <= piece[2] <= (1 << 31) - size:
                raise ValueError("a piece lies outside any blob")
            while done < size:
                number, start = divmod(piece[2] + done, CHUNK)
                key, step = self._key(piece[1], number), min(size - done, CHUNK - start)
                follows = span and span[3] + span[2] - span[1] == offset + done
                if follows and span[0] == key and span[2] == start:
                    span[2] += step
                else:
                    span = [key, start, start + step, offset + done]
                    yield span
                done += step
            offset += size

    async def _verify(self, spans: list[list[Any]]) -> None:
        """Check that the bytes are there, and are each read once, before allocating for them."""
        ends: dict[bytes, int] = {}
        for key, start, stop, _ in sorted(spans):
            if start < ends.get(key, 0):
                raise ValueError("two pieces overlap")
            ends[key] = stop
        lengths = await self._network.request(self._route, *((b"STRLEN", key) for key in ends))
        if any(length < end for length, end in zip(lengths, ends.values(), strict=True)):
            raise ValueError("a chunk is missing or short")


def _windows(spans: list[list[Any]]) -> Iterator[list[list[Any]]]:
    window, size = [], 0
    for span in spans:
        window.append(span)
        size += span[2] - span[1]
        if size >= _WINDOW * CHUNK:
            yield window
            window, size = [], 0
    if window:
        yield window


def split(data: Bytes, sizes: list[int]) -> list[Bytes]:
    """Undo the joining of `fetch`."""
    parts, offset = [], 0
    for size in sizes:
        parts.append(data[offset : offset + size])
        offset += size
    return parts

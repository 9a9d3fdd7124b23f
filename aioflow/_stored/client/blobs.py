"""Storing and fetching blobs, which travel beside the ticks in chunks of 1 MB."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from aioflow._stored.codec.payloads import CHUNK, Payload, Piece, size_of
from aioflow._stored.codec.values import Bytes
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.store import Chunk, Connection

_WINDOW = 4
"""Chunks per round trip."""
_PREVIEW_TICKS = 64
"""For how many ticks after the last preview it is worth asking for another."""


class Blobs:
    """The blobs of one object.

    A *preview* is a copy of a granted chunk under a key that the client knows in advance, so that
    it can be fetched in the same round trip as the tick.
    """

    def __init__(self, connection: Connection, keys: ObjectKeys) -> None:
        self._connection, self._keys = connection, keys
        self._preview: tuple[bytes, bytes] | None = None
        self._ticks_to_ask = 0

    # Storing

    def _chunks(self, payload: Payload) -> Iterator[Chunk]:
        for number, data in enumerate(payload.cut()):
            yield self._keys.chunk(payload.blob, number), data

    def small_chunks(self, payloads: list[Payload]) -> list[Chunk]:
        """Return the blobs that go with a tick. Larger ones need an `upload`."""
        small = [
            each
            for whole in payloads
            for each in (whole, *whole.with_own_blobs)
            if each.chunks == 1
        ]
        return [chunk for each in small for chunk in self._chunks(each)]

    async def upload(self, payload: Payload) -> None:
        chunks = self._chunks(payload)
        try:
            while window := list(islice(chunks, _WINDOW)):
                await self._connection.put_chunks(window)
        except BaseException:
            self.abandon(payload)
            raise

    def abandon(self, payload: Payload) -> None:
        numbers = range(payload.chunks)
        self._connection.drop_chunks([self._keys.chunk(payload.blob, n) for n in numbers])

    # Previews

    def preview_key(self, client: bytes, awaits_a_grant: Callable[[], bool]) -> bytes | None:
        is_worth_asking = self._ticks_to_ask > 0 and awaits_a_grant()
        return self._keys.key(b"preview:" + client) if is_worth_asking else None

    def note_preview(self, blob: bytes | bool, content: bytes | None) -> None:
        self._ticks_to_ask = _PREVIEW_TICKS if blob else self._ticks_to_ask - 1
        self._preview = None
        if isinstance(blob, bytes) and content is not None:
            self._preview = blob, content

    # Fetching

    def at_hand(self, pieces: Sequence[Piece]) -> Bytes | None:
        """Return the bytes of the pieces, one after another, unless some must be fetched."""
        if all(len(piece) == 2 for piece in pieces):
            return b"".join([piece[1] for piece in pieces])
        if len(pieces) == 1 and self._preview is not None and self._preview[0] == pieces[0][1]:
            [(_, _, offset, length)] = pieces
            content, self._preview = memoryview(self._preview[1]), None
            return content[offset : offset + length]
        return None

    async def fetch(self, pieces: Sequence[Piece]) -> Bytes:
        sizes = list(map(size_of, pieces))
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
            replies = await self._connection.read_chunks([tuple(span[:3]) for span in window])
            for (_, start, stop, at), reply in zip(window, replies, strict=True):
                if len(reply) != stop - start:
                    raise ValueError("a chunk is missing or short")
                data[at : at + len(reply)] = reply
        return data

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
                key, step = self._keys.chunk(piece[1], number), min(size - done, CHUNK - start)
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
        lengths = await self._connection.chunk_lengths(list(ends))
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

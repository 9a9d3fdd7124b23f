"""A write's bytes, as pieces: small ones go inside a tick, and large ones share a blob.

A piece is `[rows, bytes]`, or `[rows, blob, offset, length]`. Its rows are equally long.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from aioflow._base.errors import ResourceExhaustedError
from aioflow._stored.codec.values import Bytes, NewerParts, check_size

Piece = list[Any]

CHUNK = 1 << 20
MAX_PIECES = 100_000
_INLINE_PIECE = 1 << 10
_INLINE_CALL = 1 << 18


class Payload:
    """The pieces of one write, and the blob that the large ones share."""

    with_own_blobs: Sequence["Payload"] = ()
    """Those of its pieces that have a blob to themselves."""

    def __init__(self, label: str, items: Sequence[tuple[int, Sequence[Bytes]]]) -> None:
        if len(items) > MAX_PIECES:
            raise ResourceExhaustedError(
                f"{label}: {len(items)} keys or objects are over the limit of {MAX_PIECES} for "
                "one call on Redis or SQLite"
            )
        self.pieces: list[Piece] = []
        self.parts: list[Bytes] = []
        self.nbytes = inline = 0
        self.format = 1
        """The oldest stored format that can hold it."""
        for rows, parts in items:
            if type(parts) is NewerParts:
                self.format = max(self.format, parts.format)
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
        if self.nbytes:
            check_size(label, self.nbytes)
            self.blob = b"%s.%d" % (os.urandom(12).hex().encode(), self.chunks)
            for piece in self.pieces:
                piece[1] = self.blob if piece[1] is None else piece[1]

    @classmethod
    def with_a_blob_each(
        cls, label: str, items: Sequence[tuple[int, Sequence[Bytes]]]
    ) -> "Payload":
        """So that none keeps another alive. If there are several, they must fit in one chunk."""
        singles = [cls(label, [item]) for item in items]
        if len(singles) == 1:
            return singles[0]
        whole = cls(label, [])
        whole.pieces = [each.pieces[0] for each in singles]
        whole.with_own_blobs = [each for each in singles if each.nbytes]
        whole.weight = sum(each.weight for each in singles)
        whole.format = max(each.format for each in singles)
        return whole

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


def size_of(piece: Piece) -> int:
    return len(piece[1]) if len(piece) == 2 else int(piece[3])


def split(data: Bytes, sizes: list[int]) -> list[Bytes]:
    """Return the parts that `data` joins."""
    parts, offset = [], 0
    for size in sizes:
        parts.append(data[offset : offset + size])
        offset += size
    return parts


def separate(data: Bytes, sizes: list[int]) -> list[Bytes]:
    """Split `data` into parts that are copied as they are decoded, so none keeps the rest alive."""
    return [data] if len(sizes) == 1 else split(memoryview(data).toreadonly(), sizes)

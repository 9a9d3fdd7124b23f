"""Looking at stored elements with commands that only read: it takes no element and no lease."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgpack

from aioflow._base.errors import BackendError
from aioflow._elements.user_types import UserTypes
from aioflow._stored.catalog import Catalog, Record, kind_of
from aioflow._stored.client.blobs import Blobs
from aioflow._stored.codec.payloads import Piece, size_of, split
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import decode_key
from aioflow._stored.objects.kind import KeyedKind
from aioflow._stored.objects.queue import QueueKind
from aioflow._stored.redis.jobs import Route

Row = dict[str, Any]
_PAGE = 100


class _Named:
    """Stands for a value of one of the writer's own classes."""

    def __init__(self, name: str, parts: Any) -> None:
        self._name, self._parts = name, parts

    def __repr__(self) -> str:
        parts = self._parts[0] if isinstance(self._parts, list) else self._parts
        if isinstance(parts, dict):
            return f"{self._name}({', '.join(f'{k}={v!r}' for k, v in parts.items())})"
        return f"{self._name}({parts!r})"


class _AnyType(UserTypes):
    def build(self, name: str, parts: Any) -> Any:
        return _Named(name, parts)


class Peek:
    def __init__(self, catalog: Catalog, record: Record) -> None:
        self._kind = kind_of(record, catalog.container, _AnyType(), catalog.network.grace)
        self._route = Route(catalog.network)
        self._blobs = Blobs(self._route, record.keys)
        self._base = b"%s%s:" % (record.keys.prefix, record.keys.incarnation)

    async def count_dead_letters(self) -> int:
        count = 0
        async for piece, _, _ in self._dead_pieces():
            count += piece[0]
        return count

    async def _dead_pieces(self) -> AsyncIterator[list[Any]]:
        """Yield `[piece, attempts, reason]`, for those taken in and those only buried."""
        for command, key in ((b"ZRANGE", b"dead:letters:rows"), (b"LRANGE", b"buried")):
            async for entry in self._range(command, key):
                yield entry[-3:]

    async def elements(self, limit: int) -> AsyncGenerator[Row, None]:
        """Yield a queue's elements, or the complete keys of a barrier or a map."""
        kind = self._kind
        if isinstance(kind, QueueKind):
            async for _, piece, *attempts in self._range(b"ZRANGE", b"rows"):
                for value in await self._values(kind, piece, limit):
                    yield {"value": value, **({"attempts": attempts[0]} if attempts else {})}
        elif isinstance(kind, KeyedKind) and kind.names.kind == "Barrier":
            async for _, _, key, pieces in self._range(b"ZRANGE", b"ready"):
                yield await self._keyed(kind, key, pieces)
        elif isinstance(kind, KeyedKind):
            async for row in self._entries(kind, complete=True):
                yield row

    async def dead_letters(self, limit: int) -> AsyncGenerator[Row, None]:
        if isinstance(self._kind, QueueKind):
            async for piece, attempts, reason in self._dead_pieces():
                why = reason.decode("utf-8", "replace")
                for value in await self._values(self._kind, piece, limit):
                    yield {"value": value, "attempts": attempts, "reason": why}

    async def incomplete(self) -> AsyncGenerator[Row, None]:
        if isinstance(self._kind, KeyedKind):
            async for row in self._entries(self._kind, complete=False):
                yield row

    async def _range(self, command: bytes, key: bytes) -> AsyncIterator[Any]:
        start = 0
        while True:
            [page] = await self._route.request(
                (command, self._base + key, start, start + _PAGE - 1)
            )
            for packed in page:
                yield msgpack.unpackb(packed, raw=True)
            if len(page) < _PAGE:
                return
            start += _PAGE

    async def _entries(self, kind: KeyedKind, complete: bool) -> AsyncIterator[Row]:
        cursor = None
        while cursor != b"0":
            scan = b"HSCAN", self._base + b"entries", cursor or 0, b"COUNT", _PAGE
            [(cursor, page)] = await self._route.request(scan)
            for key, packed in zip(page[::2], page[1::2], strict=True):
                entry = msgpack.unpackb(packed, raw=True, strict_map_key=False)
                if (b"complete" in entry) == complete:
                    yield await self._keyed(kind, key, entry[b"parts"])

    async def _keyed(self, kind: KeyedKind, key: bytes, pieces: list[Any]) -> Row:
        parts, missing = {}, []
        for name, rows, piece in zip(kind.schema.names, kind.rows, pieces, strict=True):
            if piece:
                [[parts[name]]] = await self._cells(rows, piece, 1, width=1)
            else:
                missing.append(name)
        if missing:
            return {"key": decode_key(key), "value": parts, "missing": missing}
        return {"key": decode_key(key), "value": kind.schema.pack(list(parts.values()))}

    async def _values(self, kind: QueueKind, piece: Piece, limit: int) -> list[Any]:
        rows = await self._cells(kind.rows, piece, limit, kind.schema.width)
        return list(map(kind.schema.pack, rows))

    async def _cells(self, rows: Rows, piece: Piece, limit: int, width: int) -> list[list[Any]]:
        """Decode the first rows of a piece."""
        count, size = min(piece[0], limit), size_of(piece) // piece[0]
        try:
            if len(piece) == 2:
                data = piece[1]
            else:
                data = await self._blobs.fetch([[count, piece[1], piece[2], count * size]])
            return [rows.decode(row) for row in split(data, [size] * count)]
        except BackendError:
            raise
        except Exception as error:  # it is corrupt, or was read and deleted meanwhile
            return [[_Named("Unreadable", repr(error))] * width]

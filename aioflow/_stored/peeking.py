"""Looking at stored elements by reading alone: it takes no element and no lease."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgpack

from aioflow._base.errors import BackendError
from aioflow._elements.component import Component
from aioflow._elements.user_types import UserTypes
from aioflow._objects.barrier import BarrierSettings
from aioflow._objects.map_settings import MapSettings
from aioflow._objects.queue_settings import QueueSettings
from aioflow._objects.topic import TopicSettings
from aioflow._stored.catalog import QUEUES, Catalog, Record
from aioflow._stored.client.blobs import Blobs
from aioflow._stored.codec.entries import Entry
from aioflow._stored.codec.payloads import Piece, size_of, split
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import decode_key
from aioflow._stored.subscriptions import SubscriptionRecord, first_entries

Row = dict[str, Any]


class _Named:
    """Stands for a value of one of the writer's own classes."""

    def __init__(self, name: str, parts: object) -> None:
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
    """For a queue, a barrier, a map, or one subscription of a topic."""

    def __init__(
        self, catalog: Catalog, record: Record, subscription: SubscriptionRecord | None
    ) -> None:
        settings = record.settings(catalog.container)
        assert isinstance(settings, QueueSettings | BarrierSettings | MapSettings | TopicSettings)
        self._schema, self._record, self._subscription = settings.schema, record, subscription
        self._keys = (subscription or record).keys
        self._connection = catalog.connect()
        self._times = catalog.times_of(record)
        self._blobs = Blobs(self._connection, record.keys)

    async def count_dead_letters(self) -> int:
        return sum([piece[0] async for piece, _, _ in self._dead_pieces()])

    async def _dead_pieces(self) -> AsyncIterator[list[Any]]:
        """Yield `[piece, attempts, reason]`, for those taken in and those only buried."""
        async for entry in self._sorted(b"dead:letters:rows"):
            yield entry[1:4]
        async for packed in self._connection.list_items(self._keys.key(b"buried")):
            yield msgpack.unpackb(packed, raw=True)[:3]

    async def elements(self, limit: int) -> AsyncGenerator[Row, None]:
        """Yield a queue's elements, or the complete keys of a barrier or a map."""
        if self._subscription or self._keys.kind in QUEUES:
            for entry in await self._first_entries(limit):
                attempts = {"attempts": entry.attempts} if entry.attempts else {}
                for value in await self._values(entry.piece, limit):
                    yield {"value": value, **attempts}
        elif self._keys.kind == "Barrier":
            async for _, _, key, pieces in self._sorted(b"ready"):
                yield await self._keyed(key, pieces)
        else:
            async for row in self.entries(complete=True):
                yield row

    async def _first_entries(self, limit: int) -> list[Entry]:
        if self._subscription is None:
            return await self._times.first_entries(limit)
        return await first_entries(self._connection, self._record.keys, self._subscription, limit)

    async def dead_letters(self, limit: int) -> AsyncGenerator[Row, None]:
        async for piece, attempts, reason in self._dead_pieces():
            why = reason.decode("utf-8", "replace")
            for value in await self._values(piece, limit):
                yield {"value": value, "attempts": attempts, "reason": why}

    async def entries(self, complete: bool) -> AsyncGenerator[Row, None]:
        async for key, packed in self._connection.hash_items(self._keys.key(b"entries")):
            entry = msgpack.unpackb(packed, raw=True, strict_map_key=False)
            if (b"complete" in entry) == complete:
                yield await self._keyed(key, entry[b"parts"])

    async def _sorted(self, name: bytes) -> AsyncIterator[list[Any]]:
        async for packed, _ in self._connection.sorted_items(self._keys.key(name)):
            yield msgpack.unpackb(packed, raw=True)

    async def _keyed(self, key: bytes, pieces: list[Any]) -> Row:
        schema, parts, missing = self._schema, {}, []
        for name, component, piece in zip(schema.names, schema.components, pieces, strict=True):
            if piece:
                [[parts[name]]] = await self._cells([component], piece, 1)
            else:
                missing.append(name)
        if missing:
            return {"key": decode_key(key), "value": parts, "missing": missing}
        return {"key": decode_key(key), "value": schema.pack(list(parts.values()))}

    async def _values(self, piece: Piece, limit: int) -> list[Any]:
        rows = await self._cells(self._schema.components, piece, limit)
        return list(map(self._schema.pack, rows))

    async def _cells(
        self, components: list[Component], piece: Piece, limit: int
    ) -> list[list[Any]]:
        """Decode the first rows of a piece."""
        rows = Rows(self._schema.label, components, _AnyType())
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
            return [[_Named("Unreadable", repr(error))] * len(components)]

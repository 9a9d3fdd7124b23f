"""Writing elements to a stored queue or topic."""

from collections.abc import Sequence
from typing import Any

from aioflow._objects.front import Storage, writers_sources
from aioflow._objects.queue_settings import QueueSettings
from aioflow._objects.topic import TopicSettings
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Request
from aioflow._stored.codec.payloads import CHUNK, Payload
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import Bytes
from aioflow._stored.objects.calls import StoredCalls

Checked = tuple[Payload, Request]
"""A write's bytes, and a start on its request."""


def _extend(request: Any, lists: Any) -> None:
    for name, items in lists.items():
        request.setdefault(name, []).extend(items)


class ElementWrites(StoredCalls):
    settings: QueueSettings | TopicSettings
    write_name = "enqueue()"
    shares_blobs = True
    """Whether the values of a bulk write may share one, which then stays whole for any of them."""
    _describes_elements = False

    def prepare(self) -> None:
        self._schema = self.settings.schema
        self._rows = Rows(self.label, self._schema.components, self.types)

    def feeds(self, source: Storage[Any]) -> bool:
        """Whether what is written here comes out of `source`."""
        return False

    def _encode(self, value: object) -> list[Bytes]:
        return self._rows.encode(self._schema.check(value) if self._schema.typed else [value])

    def _checked(self, value: object) -> Checked:
        payload = Payload(self.label, [(1, self._encode(value))])
        if not self._describes_elements:
            return payload, {}
        return payload, self._describe([self._schema.own(value)])

    def _describe(self, elements: list[Any]) -> Request:
        """Return what the store must know of checked elements, which it cannot read."""
        return {}

    def enqueue_op(self, row: Checked) -> Call:
        payload, request = row
        request["op"], request["rows"] = "enqueue", 1
        return self._enqueue(request, payload)

    def _enqueue(self, request: Request, payload: Payload) -> Call:
        if (sources := writers_sources.get()) and any(map(self.feeds, sources)):
            request["over_capacity"] = True
        return self.write(self.write_name, request, payload)

    async def enqueue_some(self, values: Sequence[object]) -> int:
        pieces: list[tuple[int, list[Bytes]]] = []
        request: Request = {"op": "enqueue", "some": True}
        nbytes = 0
        for value in values:
            try:
                parts = self._encode(value)
                nbytes += sum(map(len, parts))
                if pieces and nbytes > CHUNK:
                    break
                if self._describes_elements:
                    _extend(request, self._describe([self._schema.own(value)]))
            except Exception:
                if not pieces:
                    raise
                break  # that value comes first in the next call, and fails
            pieces.append((1, parts))
            if nbytes >= CHUNK:
                break
        request["rows"] = len(pieces)
        make_payload = Payload if self.shares_blobs else Payload.with_a_blob_each
        return await self.send(self._enqueue(request, make_payload(self.label, pieces)), None) or 1

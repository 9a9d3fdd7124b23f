"""The stored staging map."""

from collections.abc import Hashable, Sequence
from typing import Any

from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError
from aioflow._base.statistics import MapStatistics
from aioflow._objects.map_settings import Indices, MapSettings
from aioflow._objects.staging_map import MapFront, MapStorage
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.codec.values import Bytes, decode_key, encode_key
from aioflow._stored.objects.keyed import KeyedObject
from aioflow._stored.objects.reads import Decoder, Read

_Staged = tuple[Hashable, dict[int, object]]


class StoredMap(KeyedObject, MapStorage):
    """A grant is `[key, a piece for each place that was asked for]`."""

    settings: MapSettings
    settings_type, front_type, statistics_type = MapSettings, MapFront, MapStatistics

    def check(self, key: Hashable, values: object, indices: Indices) -> _Staged:
        return key, self.settings.check(values, indices, copy=False)

    def stage_op(self, staged: _Staged) -> Call:
        key, parts = staged
        request: Request = {
            "op": "stage",
            "keys": [encode_key(self.label, key)],
            "places": [place + 1 for place in parts],
            "sizes": [min(self.settings.weigh(*part), 1 << 49) for part in parts.items()],
        }
        rows = [(1, self.rows[place].encode([cell])) for place, cell in parts.items()]
        return self.write(f"stage({brief(key)})", request, Payload(self.label, rows))

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        settings = self.settings
        if code is Code.LARGE:
            return settings.too_large(decode_key(request["keys"][0]), detail)
        refuse = settings.already_staged if code is Code.TWICE else settings.already_taken
        return refuse(decode_key(detail))

    def unstage_op(self, key: Hashable, places: Sequence[int]) -> Read:
        return self._read(f"unstage({brief(key)})", {"key": encode_key(self.label, key)}, places)

    def peek_op(self, key: Hashable, places: Sequence[int]) -> Read:
        request: Request = {"key": encode_key(self.label, key), "peek": True}
        return self._read(f"peek({brief(key)})", request, places)

    def unstage_no_key_op(self, places: Sequence[int]) -> Read:
        return self._read("unstage_no_key()", {}, places)

    def _read(self, what: str, request: Request, places: Sequence[int]) -> Read:
        def decode(held: list[Any], data: Bytes, sizes: list[int]) -> Any:
            cells = self.cells(places, data, sizes)
            if "peek" in request:
                cells = list(map(self.settings.read_only, places, cells))
            values = self.settings.pack(places, cells)
            return values if "key" in request else (decode_key(held[0]), values)

        request["op"], request["places"] = "read", [place + 1 for place in places]
        return Read(self, what, request, Decoder(lambda held: held[1], decode))

    async def clear(self) -> None:
        await self.change({"op": "clear"})

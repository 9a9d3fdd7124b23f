"""The values of a collective round, which stay readable until this member acknowledges them."""

import contextlib

import msgpack

from aioflow._base.errors import BackendError
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import FollowUp
from aioflow._stored.codec.payloads import Piece, size_of, split
from aioflow._stored.codec.values import Bytes
from aioflow._stored.objects.slices import Slice
from aioflow._stored.shared_memory import Mappings

Source = Piece | memoryview


class Gathered:
    def __init__(self, call: Call, mappings: Mappings) -> None:
        self._call, self._session, self._mappings = call, call.session, mappings
        self._held = contextlib.ExitStack()
        self._mapped: dict[bytes, memoryview] = {}
        self._sources: list[Source] = []
        self.all_are_after_0_2 = False

    # Before the round commits

    def map(self, addresses: list[bytes]) -> None:
        for address in set(addresses) - self._mapped.keys():
            self._mapped[address] = self._held.enter_context(self._mappings.hold(address))

    def unmap(self) -> None:
        self._held.close()
        self._mapped, self._sources = {}, []

    # After that

    @property
    def number(self) -> int:
        """The store's name for the round."""
        assert self._call.verdict is not None
        return int(self._call.verdict.value)

    async def locate(self) -> None:
        gathered = self._session.keys.key(b"gathered")
        [packed] = await self._session.connection.fields(gathered, [b"%d" % self.number])
        if packed is None:
            raise self._lost()
        sources = msgpack.unpackb(packed, raw=True)
        if sources[-1] is True:
            self.all_are_after_0_2 = sources.pop()
        self._sources = [each if isinstance(each, list) else self._mapped[each] for each in sources]

    def is_in_memory(self) -> bool:
        return all(isinstance(source, memoryview) for source in self._sources)

    async def read(self, only: Slice | None = None) -> list[Bytes]:
        """Return the encoded values by rank, or one slice of each."""
        sources = self._sources if only is None else [_cut(each, only) for each in self._sources]
        pieces = [source for source in sources if isinstance(source, list)]
        try:
            data = await self._session.blobs.fetch(pieces)
        except ValueError:
            raise self._lost() from None
        fetched = iter(split(data, list(map(size_of, pieces))))
        return [next(fetched) if isinstance(each, list) else each for each in sources]

    def _lost(self) -> BackendError:
        return BackendError(
            f"{self._session.label}: {self._call.what} lost its result, since the group was reset "
            "or deleted, or this client was taken for dead"
        )

    def acknowledge(self) -> None:
        self.unmap()
        self._session.follow_up(FollowUp.ACKNOWLEDGE, self._call)


def _cut(source: Source, only: Slice) -> Source:
    if isinstance(source, memoryview):
        return source[only.start : only.stop]
    if len(source) == 2:
        return [source[0], source[1][only.start : only.stop]]
    rows, blob, offset, _ = source
    return [rows, blob, offset + only.start, only.stop - only.start]

"""What time has done to a queue since its last tick, found by reading alone.

This follows `queue_times.lua`. Little is overdue while any client is connected.
"""

import heapq
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

import msgpack

from aioflow._stored.codec.entries import Entry
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.store import Connection

_MOST_READ = 2000
"""Of more overdue entries than this, only the number is asked for."""


class Overdue(NamedTuple):
    """Counts of elements that no client has yet come to move."""

    due: int
    """Those whose delay is over. They may have expired too."""
    expired: int

    def counts(self, state: Mapping[str, Any]) -> dict[str, int]:
        """Return the statistics that the next tick will give. One may have run meanwhile."""
        gathered = state["size"] if state["readers"] and not state.get("is_ranked") else 0
        return {
            "size": max(0, state["size"] - gathered + self.due - self.expired),
            "delayed": max(0, state.get("retrying", 0) - self.due),
            "dropped": state.get("dropped", 0) + self.expired,
        }


NOTHING_OVERDUE = Overdue(0, 0)


class QueueTimes:
    def __init__(self, connection: Connection, keys: ObjectKeys, state: Mapping[str, Any]) -> None:
        self._connection, self._keys, self._state = connection, keys, state
        self._now = self._expired_up_to = -math.inf

    async def _read_clock(self) -> None:
        self._now = await self._connection.time()
        self._expired_up_to = self._now - self._state.get("ttl", math.inf)

    async def _entries(self, name: bytes, **scores: float) -> AsyncIterator[Entry]:
        async for packed, _ in self._connection.sorted_items(self._keys.key(name), **scores):
            yield Entry(*msgpack.unpackb(packed, raw=True))

    def _has_expired(self, entry: Entry) -> bool:
        return entry.first_due <= self._expired_up_to

    async def _due(self, most: float = math.inf) -> AsyncIterator[Entry]:
        """Yield the entries whose delay is over and that have not expired, the earliest first."""
        async for entry in self._entries(b"retrying", above=self._expired_up_to, up_to=self._now):
            if (most := most - 1) < 0:
                return
            if not self._has_expired(entry):
                yield entry

    async def _count_rows(self, name: bytes, rows_in_all: int, up_to: float) -> int:
        """If there are many entries, they are taken to have equally many rows."""
        key = self._keys.key(name)
        entries = await self._connection.count_sorted(key, up_to) if up_to > -math.inf else 0
        if entries <= _MOST_READ:
            return (
                sum([each.rows async for each in self._entries(name, up_to=up_to)])
                if entries
                else 0
            )
        return rows_in_all * entries // max(entries, await self._connection.count_sorted(key))

    async def overdue(self) -> Overdue:
        delayed, size = self._state.get("retrying", 0), self._state["size"]
        if not delayed and "ttl" not in self._state:
            return NOTHING_OVERDUE
        await self._read_clock()
        due = await self._count_rows(b"retrying", delayed, self._now)
        expired = await self._count_rows(b"dated", size, self._expired_up_to)
        if due > _MOST_READ:  # this misses the retries that have expired lately
            expired += await self._count_rows(b"retrying", delayed, self._expired_up_to)
        elif due and "ttl" in self._state:
            expired += max(0, due - sum([entry.rows async for entry in self._due()]))
        return Overdue(due, expired)

    async def first_entries(self, limit: int) -> list[Entry]:
        """Those whose delay is over take their places, as they will once a client comes."""
        await self._read_clock()
        found = {each.position: each async for each in self._due()}
        wanted = len(found) + limit
        async for entry in self._entries(b"rows"):
            if not self._has_expired(entry):
                found[entry.position] = entry
            if len(found) == wanted:
                break
        return heapq.nsmallest(limit, found.values(), key=lambda entry: entry.place)

    async def oldest_seconds(self) -> float | None:
        """Return for how long the oldest readable element has been due; None if nothing says."""
        await self._read_clock()
        first_due, first_position = math.inf, math.inf
        async for entry in self._candidates_for_oldest():
            if entry.first_due is False:
                first_position = min(first_position, entry.position)
            else:
                first_due = min(first_due, entry.first_due)
        if first_position < math.inf:
            if (arrival := await self._arrival_of(first_position)) is None:
                return None
            first_due = min(first_due, arrival)
        return max(0, (self._now - first_due) / 1000)

    async def _candidates_for_oldest(self) -> AsyncIterator[Entry]:
        """If any entry in `rows` has no date, the first has none."""
        async for entry in self._due(_MOST_READ):
            yield entry
        for first in self._entries(b"rows"), self._entries(b"dated", above=self._expired_up_to):
            async for entry in first:
                if not self._has_expired(entry):
                    yield entry
                break

    async def _arrival_of(self, position: float) -> float | None:
        """One that came before the first note is taken to have come then."""
        arrival = None
        async for noted, time in self._connection.sorted_items(self._keys.key(b"arrivals")):
            if arrival is not None and int(noted) > position:
                break
            arrival = time
        return arrival

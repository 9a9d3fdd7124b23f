"""A topic's subscriptions, found by reading alone. This follows `subscriptions.lua`."""

from typing import Any, NamedTuple

import msgpack

from aioflow._base.statistics import Statistics
from aioflow._stored.codec.entries import Entry
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.objects.queue import QueueCalls
from aioflow._stored.queue_times import QueueTimes
from aioflow._stored.states import counts_in
from aioflow._stored.store import Connection

_PAGE = 500


class SubscriptionRecord(NamedTuple):
    name: str | None
    id: int
    keys: ObjectKeys
    state: dict[str, Any]
    unseen: range
    """The positions in the log that it has yet to take in."""
    statistics: Statistics

    @property
    def client(self) -> str | None:
        """Whose it is, if it has no name."""
        return self.state.get("client_name")

    @property
    def settings(self) -> dict[str, Any]:
        state = self.state
        return {
            "capacity": state.get("capacity"),
            "overflow": state.get("overflow", "wait"),
            "max_attempts": state.get("max_attempts"),
            "retry_after_ms": state.get("retry_after"),
        }


async def subscriptions_of(
    connection: Connection, topic_keys: ObjectKeys, topic: dict[str, Any]
) -> list[SubscriptionRecord]:
    """Return the named ones by name, and then the others by age. `topic` is its state."""
    names = {
        msgpack.unpackb(packed)[0]: name.decode("utf-8", "surrogatepass")
        async for name, packed in connection.hash_items(topic_keys.key(b"names"))
    }
    states = {
        int(number): msgpack.unpackb(packed, unicode_errors="replace")
        async for number, packed in connection.hash_items(topic_keys.key(b"subscriptions"))
    }
    found = []
    for number, state in states.items():
        if not state.get("is_removed"):
            keys = topic_keys.of_subscription(number)
            unseen = range(state["seen"], topic["total_in"] if state.get("is_fed") else 0)
            overdue = await QueueTimes(connection, keys, state).overdue()
            caught_up = state | {
                count: state[count] + len(unseen) for count in ("size", "total_in")
            }
            counts = {"capacity": None, **counts_in(caught_up), **overdue.counts(caught_up)}
            statistics = QueueCalls.statistics_from(counts)
            found.append(
                SubscriptionRecord(names.get(number), number, keys, state, unseen, statistics)
            )
    return sorted(found, key=lambda each: (each.name is None, each.name or "", each.id))


async def first_entries(
    connection: Connection, topic_keys: ObjectKeys, subscription: SubscriptionRecord, limit: int
) -> list[Entry]:
    """Return up to so many, with the log's values in place of the runs."""
    entries: list[Entry] = []

    async def add_from_the_log(run: range) -> None:
        positions = [b"%d" % position for position in run[: limit - len(entries)]]
        for start in range(0, len(positions), _PAGE):
            page = await connection.fields(topic_keys.key(b"log"), positions[start : start + _PAGE])
            # One that is missing was read meanwhile.
            entries.extend(Entry(0, msgpack.unpackb(each, raw=True)) for each in page if each)

    times = QueueTimes(connection, subscription.keys, subscription.state)
    for entry in await times.first_entries(limit):
        match entry.piece:
            case [rows, b"log", start, _]:
                await add_from_the_log(range(start, start + rows))
            case _ if len(entries) < limit:
                entries.append(entry)
    await add_from_the_log(subscription.unseen)
    return entries

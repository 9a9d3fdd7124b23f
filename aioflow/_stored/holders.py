"""Who holds the elements of a queue, a barrier or a subscription, found by reading alone."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgpack

from aioflow._stored.keys import ObjectKeys
from aioflow._stored.store import Connection


class Holder(NamedTuple):
    client: str
    """Its `client_name`, or its random id if its release gives none."""
    elements: int
    seconds: float | None
    """For how long it has held the oldest. Plain reads, and older releases, note no time."""


async def holders_of(
    connection: Connection, keys: ObjectKeys, subscription: int | None
) -> list[Holder]:
    """Return the clients that hold elements, the longest hold first.

    For a topic, that is those of the subscription with this id, or else of any.
    """
    packed_calls = {
        name: packed async for name, packed in connection.hash_items(keys.key(b"calls"))
    }
    now = await connection.time()
    names: dict[bytes, bytes] = {}
    grants: defaultdict[bytes, list[dict[bytes, Any]]] = defaultdict(list)
    for packed in packed_calls.values():
        call = msgpack.unpackb(packed, raw=True, strict_map_key=False)
        if b"client_name" in call:
            names[call[b"client"]] = call[b"client_name"]
        elif (
            b"held" in call
            and call.get(b"rows")
            and subscription in (None, call.get(b"subscription"))
        ):
            grants[call[b"client"]].append(call)
    holders = []
    for client, calls in grants.items():
        ages = [max(0, now - call[b"given_at"]) / 1000 for call in calls if b"given_at" in call]
        elements = sum(call[b"rows"] for call in calls)
        holders.append(
            Holder(names.get(client, client).decode(), elements, max(ages, default=None))
        )
    return sorted(holders, key=lambda holder: (-(holder.seconds or 0), holder.client))

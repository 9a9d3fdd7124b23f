"""What a container holds: each object's record, which is read without joining the object."""

import ast
import contextlib
import json
import os
import re
from typing import Any, NamedTuple

import msgpack
import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._objects.backend import ObjectInfo, info, not_found
from aioflow._objects.queue_settings import unknown_key_function
from aioflow._objects.settings import Settings, require_same
from aioflow._stored import keys
from aioflow._stored.home import Home
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.objects.barrier import StoredBarrier
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.broadcast import StoredGroup
from aioflow._stored.objects.queue import StoredPriorityQueue, StoredQueue
from aioflow._stored.objects.staging_map import StoredMap
from aioflow._stored.objects.topic import StoredTopic
from aioflow._stored.queue_times import NOTHING_OVERDUE, Overdue, QueueTimes
from aioflow._stored.states import counts_in, first_state
from aioflow._stored.store import Connection, Store
from aioflow._stored.subscriptions import SubscriptionRecord, subscriptions_of

KINDS: dict[str, type[StoredObject]] = {
    "FIFOQueue": StoredQueue,
    "PriorityQueue": StoredPriorityQueue,
    "Barrier": StoredBarrier,
    "StagingMap": StoredMap,
    "BroadcastGroup": StoredGroup,
    "Topic": StoredTopic,
}
QUEUES = "FIFOQueue", "PriorityQueue"
_NEWEST_FORMAT = 3
_META = b"format", b"settings", b"incarnation", b"state", b"state2", b"state3"


class Record(NamedTuple):
    """An object's `meta`."""

    shared: dict[str, Any]
    """Its settings, as it was created."""
    keys: ObjectKeys
    state: dict[str, Any]
    overdue: Overdue = NOTHING_OVERDUE

    @property
    def shared_name(self) -> str:
        return keys.name_in(self.keys.prefix)

    @property
    def capacity(self) -> int | None:
        return (self.state if self.state.get("resized") else self.shared).get("capacity")

    def info(self) -> ObjectInfo:
        """This counts as `statistics` in `calls.lua` does."""
        kind, state = self.keys.kind, self.state
        counts = counts_in(state) | {"capacity": self.capacity}
        if kind in QUEUES:
            counts |= self.overdue.counts(state)
        elif kind == "StagingMap":
            counts["size"], counts["leased"] = state["size"] - state["held"], 0
        return info(self.shared_name, self.shared, KINDS[kind].statistics_from(counts))

    def settings(self, container: str) -> Settings[Any]:
        """Return what a client that gave the stored settings would have."""
        options = {name: value for name, value in self.shared.items() if value is not None}
        kind = options.pop("kind")
        args: tuple[object, ...] = _declared(
            options.pop("dtypes", None), options.pop("shapes", None)
        )
        if kind in QUEUES:
            args = options.pop("capacity", None), *args
            options["unique_by"] = unknown_key_function if "unique_by" in options else None
        elif kind == "BroadcastGroup":
            args = (options.pop("group_size"),)
        options |= {"shared_name": self.shared_name, "container": container}
        return KINDS[kind].settings_type(kind, *args, options)


def _declared(dtypes: Any, shapes: Any) -> tuple[Any, Any]:
    """Undo `Schema.settings`."""
    if dtypes is None:
        return None, None
    if isinstance(dtypes, str):
        return _dtype(dtypes), shapes
    if dtypes[0].startswith(("[", "{")) or ": " not in dtypes[0]:
        return list(map(_dtype, dtypes)), shapes
    named = dict(map(_name_and_dtype, dtypes))
    return named, dict(zip(named, shapes, strict=True))


def _dtype(text: str) -> Any:
    return np.dtype(ast.literal_eval(text)) if text.startswith(("[", "{")) else text


def _name_and_dtype(text: str) -> tuple[Any, Any]:
    """The name is a literal, and may itself hold the separator."""
    for separator in re.finditer(": ", text):
        with contextlib.suppress(SyntaxError, ValueError):
            return ast.literal_eval(text[: separator.start()]), _dtype(text[separator.end() :])
    raise InvalidArgumentError(
        f"the component {brief(text)} cannot be declared from what is stored: open the object "
        "by its own method, with its dtypes"
    )


def _parse(label: str, prefix: bytes, fields: list[Any]) -> Record:
    version, shared, incarnation, *states = fields
    try:
        if int(version) > _NEWEST_FORMAT:
            raise BackendError(
                f"{label} is stored in format version {int(version)}, and this release of aioflow "
                f"reads versions up to {_NEWEST_FORMAT}: upgrade it"
            )
        shared = dict(json.loads(shared))
        state = msgpack.unpackb(states[int(version) - 1], unicode_errors="replace")
        return Record(shared, ObjectKeys(shared["kind"], prefix, bytes(incarnation)), dict(state))
    except (TypeError, ValueError, LookupError):
        raise BackendError(f"{label}: what is stored under its name is corrupt") from None


def _oldest_format(settings: Settings[Any]) -> int:
    if settings.names.kind in ("PriorityQueue", "Topic"):
        return 3
    return max(
        each.format_for(name, settings.options[name]) for name, each in settings.declared.items()
    )


class Catalog:
    def __init__(self, home: Home, store: Store, container: str) -> None:
        self._home, self._store, self.container = home, store, container

    def connect(self) -> Connection:
        self._home.require_home("this back end")
        return self._store.connect()

    async def records(self) -> list[Record]:
        self._home.require_home("this back end")
        found = {}
        async for prefix, fields in self._store.objects(self.container, _META):
            if any(fields):
                name = keys.name_in(prefix)
                found[name] = _parse(brief(name), prefix, fields)
        return [await self.brought_up_to_date(found[name]) for name in sorted(found)]

    async def brought_up_to_date(self, record: Record) -> Record:
        if record.keys.kind not in QUEUES:
            return record
        return record._replace(overdue=await self.times_of(record).overdue())

    async def oldest_seconds(self, record: Record) -> float | None:
        """Return None unless it is a queue, and the time is known."""
        return await self.times_of(record).oldest_seconds() if record.keys.kind in QUEUES else None

    async def subscriptions(self, record: Record) -> list[SubscriptionRecord]:
        """Return none unless it is a topic."""
        if record.keys.kind != "Topic":
            return []
        return await subscriptions_of(self.connect(), record.keys, record.state)

    def times_of(self, record: Record) -> QueueTimes:
        return QueueTimes(self.connect(), record.keys, record.state)

    async def find(self, shared_name: str) -> Record:
        prefix = keys.prefix_of(self.container, arguments.text("shared_name", shared_name))
        fields = await self.connect().fields(prefix + b"meta", _META)
        if not any(fields):
            raise not_found(shared_name, self.container)
        return _parse(brief(shared_name), prefix, fields)

    async def create_or_find(self, connection: Connection, settings: Settings[Any]) -> Record:
        prefix = keys.prefix_of(self.container, settings.names.shared_name or "")
        shared, state = json.dumps(settings.shared), msgpack.packb(first_state(settings))
        incarnation, version = os.urandom(8).hex(), _oldest_format(settings)
        fields = await connection.run("open", prefix, version, shared, incarnation, state)
        record = _parse(settings.label, prefix, fields)
        require_same(record.shared, record.capacity, settings)
        return record

    async def delete(self, shared_name: str) -> None:
        prefix, connection = (await self.find(shared_name)).keys.prefix, self.connect()
        await connection.run("reset", prefix, b"deleted")
        await connection.sweep(prefix)

    async def reset(self) -> None:
        self._home.require_home("this back end")
        async for prefix, _ in self._store.objects(self.container, _META[:1]):
            await self.connect().run("reset", prefix, b"reset")
        await self._store.sweep(self.container)

"""What a container holds, read without joining any object: looking changes nothing."""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

import msgpack
import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import BackendError, InvalidArgumentError
from aioflow._base.names import Names
from aioflow._base.statistics import KeyedStatistics, MapStatistics, Statistics
from aioflow._elements.schema import Schema
from aioflow._elements.user_types import UserTypes
from aioflow._objects import catalog
from aioflow._objects.barrier import barrier_schema
from aioflow._objects.expiry import KeySettings
from aioflow._objects.queue import retry_settings
from aioflow._objects.staging_map import MapParts, map_limits
from aioflow._stored.client import keys
from aioflow._stored.client.keys import ObjectKeys
from aioflow._stored.objects.barrier import BarrierKind
from aioflow._stored.objects.broadcast import GroupKind
from aioflow._stored.objects.kind import Kind, snapshot
from aioflow._stored.objects.queue import QueueKind
from aioflow._stored.objects.staging_map import MapKind
from aioflow._stored.redis.connections import Command
from aioflow._stored.redis.jobs import Route
from aioflow._stored.redis.network import Network
from aioflow._stored.redis.server import find_nodes, scan

NEWEST_FORMAT = 3
_STATISTICS = {"FIFOQueue": Statistics, "StagingMap": MapStatistics}


class Record(NamedTuple):
    """An object's `meta`."""

    settings: dict[str, Any]
    """As it was created."""
    keys: ObjectKeys
    state: dict[str, Any]

    @property
    def shared_name(self) -> str:
        return keys.name_in(self.keys.prefix)

    @property
    def capacity(self) -> int | None:
        return (self.state if self.state.get("resized") else self.settings).get("capacity")

    def info(self) -> catalog.ObjectInfo:
        """This counts as `statistics` in `calls.lua` does."""
        kind, state = self.keys.kind, self.state
        counts = {
            **state,
            "capacity": self.capacity,
            "waiting_writers": state["writers"],
            "waiting_readers": state["readers"],
            "leased": state["held"],
        }
        if kind == "FIFOQueue" and state["readers"]:
            counts["size"] = 0
        elif kind == "StagingMap":
            counts["size"], counts["leased"] = state["size"] - state["held"], 0
        statistics = snapshot(_STATISTICS.get(kind, KeyedStatistics), counts)
        return catalog.info(self.shared_name, self.settings, statistics)


def kind_of(record: Record, container: str, types: UserTypes, grace: float) -> Kind:
    """Return what a client that gave the stored settings would have."""
    settings, get = record.settings, record.settings.get
    names = Names(record.keys.kind, None, record.shared_name, container)
    if names.kind == "BroadcastGroup":
        return GroupKind(names, settings["group_size"], types, keep_seconds=grace)
    declared = _declared(get("dtypes"), get("shapes"))
    if names.kind == "FIFOQueue":
        retries = retry_settings(get("max_attempts"), get("retry_after_ms") or 0)
        return QueueKind(names, get("capacity"), Schema(names.label, *declared), retries, types)
    times = KeySettings(get("ttl_ms"), None, get("remember_ms"))
    if names.kind == "Barrier":
        schema = barrier_schema(names.label, *declared)
        return BarrierKind(names, schema, {"capacity": get("capacity")}, times, types)
    limits = map_limits(get("capacity"), get("memory_limit"), settings["ordered"])
    return MapKind(names, MapParts(names.label, *declared, None), limits, times, types)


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


def read_meta(prefix: bytes) -> Command:
    states = b"state", b"state2", b"state3"
    return b"HMGET", prefix + b"meta", b"format", b"settings", b"incarnation", *states


def parse_meta(label: str, prefix: bytes, fields: list[Any]) -> Record:
    version, settings, incarnation, *states = fields
    try:
        if int(version) > NEWEST_FORMAT:
            raise BackendError(
                f"{label} is stored in format version {int(version)}, and this release of aioflow "
                f"reads versions up to {NEWEST_FORMAT}: upgrade it"
            )
        settings = dict(json.loads(settings))
        packed = msgpack.unpackb(states[int(version) - 1], unicode_errors="replace")
        return Record(
            settings, ObjectKeys(settings["kind"], prefix, bytes(incarnation)), dict(packed)
        )
    except (TypeError, ValueError, LookupError):
        raise BackendError(f"{label}: what is stored under its name is corrupt") from None


class Catalog:
    def __init__(self, network: Network, container: str) -> None:
        self.network, self.container = network, container

    async def records(self) -> list[Record]:
        self.network.require_home("this back end")
        found = {}  # a scan may give a key twice
        pattern = keys.container_pattern(self.container) + b"}:meta"
        for node in await find_nodes(self.network):
            async for groups in scan(Route(self.network, node), pattern):
                prefixes = [prefix for prefix, incarnation in groups if incarnation is None]
                if not prefixes:
                    continue
                replies = await Route(self.network, node).request(*map(read_meta, prefixes))
                for prefix, fields in zip(prefixes, replies, strict=True):
                    if any(fields):
                        name = keys.name_in(prefix)
                        found[name] = parse_meta(brief(name), prefix, fields)
        return [found[name] for name in sorted(found)]

    async def find(self, shared_name: str) -> Record:
        self.network.require_home("this back end")
        prefix = keys.prefix_of(self.container, arguments.text("shared_name", shared_name))
        [fields] = await Route(self.network).request(read_meta(prefix))
        if not any(fields):
            raise catalog.not_found(shared_name, self.container)
        return parse_meta(brief(shared_name), prefix, fields)

"""What differs between the kinds of stored object, besides their methods."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from aioflow._base.errors import BackendError, FlowError
from aioflow._base.names import Names
from aioflow._base.statistics import KeyedStatistics, Statistics
from aioflow._elements.schema import Schema
from aioflow._elements.user_types import UserTypes
from aioflow._objects.expiry import KeySettings, OnExpire
from aioflow._stored.client.messages import Code, Request
from aioflow._stored.codec.payloads import split
from aioflow._stored.codec.rows import Rows
from aioflow._stored.codec.values import Bytes

_COUNTS = (
    *("size", "closed", "waiting_writers", "waiting_readers", "total_in", "total_out"),
    *("incomplete", "expired", "nbytes", "leased", "dropped", "dead", "capacity"),
)
_FORMAT_2_SETTINGS = ("max_attempts", "retry_after_ms", "remember_ms")


def snapshot(cls: type[Statistics], counts: dict[str, Any]) -> Statistics:
    wanted = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: count for name, count in counts.items() if name in wanted})


class Kind:
    """An object's checked settings, and the meaning of its verdicts."""

    on_expire: OnExpire | None = None
    statistics_type: type[Statistics] = KeyedStatistics

    def __init__(
        self, names: Names, settings: dict[str, Any], limits: dict[str, Any], types: UserTypes
    ) -> None:
        self.names, self.label, self.types = names, names.label, types
        self.capacity: int | None = settings.get("capacity")
        """As last heard: it can be resized."""
        self.settings = {"kind": names.kind, **settings}
        self.limits = limits
        """What the scripts need to know of the settings."""

    def statistics(self, counts: list[Any]) -> Statistics:
        """Take those of the scripts' counts that this kind's statistics have."""
        named = {"capacity": self.capacity, **dict(zip(_COUNTS, counts, strict=False))}
        self.capacity = named["capacity"] = named["capacity"] or None
        return snapshot(self.statistics_type, named)

    def format(self) -> int:
        """Return the oldest stored format that has these settings."""
        return 1 if all(self.settings.get(name) is None for name in _FORMAT_2_SETTINGS) else 2

    def refusal(self, request: Request, code: Code, detail: Any) -> FlowError:
        """Return the error for a verdict that is particular to this kind."""
        return BackendError(f"{self.label}: unknown verdict {code.value!r}")

    def lateness(self, detail: Any) -> str:
        return ""

    def watches_keys(self) -> bool:
        """Whether keys can expire, or be reported, only while this client stays."""
        return self.on_expire is not None or bool(self.limits.get("ttl"))

    def release(self) -> None:
        """Let go of what was kept for this client, whose session has ended."""

    def adopt_callbacks(self, other: Any) -> None:
        self.on_expire = self.on_expire or other.on_expire


class KeyedKind(Kind):
    """A barrier or a map: each component is stored by itself, and keys may expire."""

    def __init__(
        self,
        names: Names,
        schema: Schema,
        limits: dict[str, Any],
        keys: KeySettings,
        types: UserTypes,
    ) -> None:
        times = {"ttl": keys.ttl_ms, "remember": keys.remember_ms}
        settings = {**schema.settings(), **limits, **keys.settings()}
        super().__init__(names, settings, {**limits, **times, "width": schema.width}, types)
        self.schema, self.on_expire = schema, keys.on_expire
        self.rows = [Rows(names.label, [component], types) for component in schema.components]

    def cells(self, places: Sequence[int], data: Bytes, sizes: list[int]) -> list[Any]:
        parts = separate(data, sizes)
        return [self.rows[p].decode(part)[0] for p, part in zip(places, parts, strict=True)]


def separate(data: Bytes, sizes: list[int]) -> list[Bytes]:
    """Split `data` into parts that are copied as they are decoded, so none keeps the rest alive."""
    return [data] if len(sizes) == 1 else split(memoryview(data).toreadonly(), sizes)

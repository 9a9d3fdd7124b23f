"""What differs between the kinds of stored object, besides their methods."""

from collections.abc import Sequence
from typing import Any

from aioflow._base.errors import BackendError, FlowError
from aioflow._contract.expiry import OnExpire, check_ttl
from aioflow._contract.names import Names
from aioflow._contract.statistics import KeyedStatistics, Statistics
from aioflow._elements.schema import Schema
from aioflow._redis.codec.payloads import split
from aioflow._redis.codec.rows import Rows
from aioflow._redis.codec.values import Bytes
from aioflow._redis.protocol.messages import Code, Request


class Kind:
    """An object's checked settings, and the meaning of its verdicts."""

    on_expire: OnExpire | None = None

    def __init__(self, names: Names, settings: dict[str, Any], limits: dict[str, Any]) -> None:
        self.names, self.label = names, names.label
        self.settings = {"kind": names.kind, **settings}
        self.limits = limits
        """What the scripts need to know of the settings."""

    def statistics(self, counts: list[Any]) -> Statistics:
        return KeyedStatistics(counts[0], self.settings.get("capacity"), *counts[1:8])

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
        ttl_ms: float | None,
        on_expire: OnExpire | None,
    ) -> None:
        ttl_ms = check_ttl(ttl_ms, on_expire)
        settings = {**schema.settings(), **limits, "ttl_ms": ttl_ms}
        super().__init__(names, settings, {**limits, "width": schema.width, "ttl": ttl_ms})
        self.schema, self.on_expire = schema, on_expire
        self.rows = [Rows(names.label, [component]) for component in schema.components]

    def cells(self, places: Sequence[int], data: Bytes, sizes: list[int]) -> list[Any]:
        parts = separate(data, sizes)
        return [self.rows[p].decode(part)[0] for p, part in zip(places, parts, strict=True)]


def separate(data: Bytes, sizes: list[int]) -> list[Bytes]:
    """Split `data` into parts that are copied as they are decoded, so none keeps the rest alive."""
    return [data] if len(sizes) == 1 else split(memoryview(data).toreadonly(), sizes)

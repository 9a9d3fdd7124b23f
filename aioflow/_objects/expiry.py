"""The reports of keys that ended before they were read, for barriers and maps."""

import logging
import math
from asyncio import get_running_loop
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError

_log = logging.getLogger("aioflow")


@dataclass(frozen=True)
class Expired:
    """A key that ran out of time, or that a cancelling close dropped."""

    key: Any
    """The key."""
    parts: dict[Any, Any]
    """The values that had arrived, by component name or position."""
    missing: tuple[Any, ...]
    """The components that had not."""


OnExpire = Callable[[Expired], object]


class KeySettings:
    """How long a barrier or a map keeps, and then remembers, its keys."""

    def __init__(
        self, ttl_ms: float | None, on_expire: OnExpire | None, remember_ms: float | None
    ) -> None:
        arguments.callback("on_expire", on_expire)
        self.on_expire = on_expire
        ttl = math.inf if ttl_ms is None else arguments.amount("ttl_ms", ttl_ms)
        if ttl == 0:
            raise InvalidArgumentError(
                "ttl_ms=0 would end every key at once: use None for no limit"
            )
        self.ttl_ms = ttl if ttl < 10**18 else None
        self.remember_ms = None
        if remember_ms is not None:
            self.remember_ms = min(arguments.amount("remember_ms", remember_ms), 1e15)

    def settings(self) -> dict[str, Any]:
        return {"ttl_ms": self.ttl_ms, "remember_ms": self.remember_ms}


def expired(key: Hashable, names: list[Any], parts: dict[int, Any]) -> Expired:
    """Return the report of a key whose parts are given by position."""
    missing = tuple(name for place, name in enumerate(names) if place not in parts)
    return Expired(key, {names[place]: parts[place] for place in sorted(parts)}, missing)


def report(label: str, on_expire: OnExpire | None, ended: Sequence[Expired]) -> None:
    """Tell of keys that ended together: each to `on_expire`, or all in one warning."""
    if on_expire is not None:
        for each in ended:
            _call(label, on_expire, each)
    elif len(ended) == 1:
        [only] = ended
        _log.warning("%s dropped key %s, missing %s", label, brief(only.key), list(only.missing))
    elif ended:
        keys = brief([each.key for each in ended])
        _log.warning("%s dropped %d keys: %s; on_expire would get each", label, len(ended), keys)


def _call(label: str, on_expire: OnExpire, ended: Expired) -> None:
    try:
        on_expire(ended)
    except Exception as error:
        message = f"on_expire of {label} raised"
        try:
            loop = get_running_loop()
        except RuntimeError:
            _log.error(message, exc_info=error)
        else:
            loop.call_exception_handler({"message": message, "exception": error})

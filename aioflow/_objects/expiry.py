"""Keys that expire, in barriers and maps: their options, and the reports of them."""

import logging
from asyncio import get_running_loop
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._objects.settings import Option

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


def time_to_live(name: str, milliseconds: object) -> float | None:
    ttl = arguments.amount(name, milliseconds)
    if ttl == 0:
        raise InvalidArgumentError(f"{name}=0 would end everything at once: use None for no limit")
    return ttl if ttl < 10**18 else None


def time_to_remember(name: str, milliseconds: object) -> float:
    return min(arguments.amount(name, milliseconds), arguments.FOR_EVER_MS)


class KeyOptions(TypedDict, total=False):
    """How long a barrier or a map keeps, and then remembers, its keys."""

    ttl_ms: Annotated[float | None, Option(None, time_to_live)]
    on_expire: Annotated[OnExpire | None, Option(None, arguments.callback, is_shared=False)]
    remember_ms: Annotated[float | None, Option(None, time_to_remember, stored_format=2)]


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

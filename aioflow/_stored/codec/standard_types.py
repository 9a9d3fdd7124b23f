"""The standard library's times, UUIDs and decimals, as plain data."""

import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.user_types import UnreadableError


def _zone_parts(zone: Any) -> Any:
    if zone is None:
        return None
    if type(zone) is timezone:
        return list(zone.__getinitargs__())  # type: ignore[attr-defined]
    if type(zone) is zoneinfo.ZoneInfo and zone.key is not None:
        return zone.key
    raise InvalidArgumentError(
        f"the time zone {brief(zone)} would not come back from Redis as it is; "
        "use datetime.timezone or a zoneinfo.ZoneInfo with a key"
    )


def _zone(parts: Any) -> Any:
    if not isinstance(parts, str):
        return parts and timezone(*parts)
    try:
        return zoneinfo.ZoneInfo(parts)
    except zoneinfo.ZoneInfoNotFoundError:
        raise UnreadableError(f"this host does not know its time zone {brief(parts)}") from None


def _time_parts(value: time) -> list[Any]:
    clock = value.hour, value.minute, value.second, value.microsecond
    return [*clock, _zone_parts(value.tzinfo), value.fold]


def _time(*parts: Any) -> time:
    hour, minute, second, microsecond, zone, fold = parts
    return time(hour, minute, second, microsecond, _zone(zone), fold=fold)


FORMS: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    datetime: (lambda value: [value.date(), value.timetz()], datetime.combine),
    date: (lambda value: [value.year, value.month, value.day], date),
    time: (_time_parts, _time),
    timedelta: (lambda value: [value.days, value.seconds, value.microseconds], timedelta),
    UUID: (lambda value: [value.hex], UUID),
    Decimal: (lambda value: [str(value)], Decimal),
}
"""For each type, how to take a value apart, and what takes those parts."""
BUILDERS = {cls.__name__: build for cls, (_, build) in FORMS.items()}

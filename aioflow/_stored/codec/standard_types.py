"""The standard library's times, UUIDs and decimals, as plain data."""

import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.user_types import UnreadableError, is_pydantics


def _zone_parts(value: datetime | time) -> object:
    zone: Any = value.tzinfo
    if zone is None:
        return None
    if type(zone) is timezone:
        return list(zone.__getinitargs__())  # type: ignore[attr-defined]
    if type(zone) is zoneinfo.ZoneInfo and _key_gives_the_same_time(zone, value):
        return zone.key
    if is_pydantics(type(zone), "TzInfo"):  # a fixed offset
        return [zone.utcoffset(None)]
    raise InvalidArgumentError(
        f"the time zone {brief(zone)} would not come back from storage as it is; "
        "use datetime.timezone or zoneinfo.ZoneInfo(key)"
    )


def _key_gives_the_same_time(zone: zoneinfo.ZoneInfo, value: datetime | time) -> bool:
    """A zone that was read from a file may have no key, or any key."""
    try:
        by_key = zoneinfo.ZoneInfo(zone.key)
    except (LookupError, OSError, TypeError, ValueError):
        return False
    if by_key is zone:
        return True
    read = value.replace(tzinfo=by_key)
    return (read.utcoffset(), read.tzname()) == (value.utcoffset(), value.tzname())


def _zone(parts: Any) -> Any:
    if not isinstance(parts, str):
        return parts and timezone(*parts)
    try:
        return zoneinfo.ZoneInfo(parts)
    except zoneinfo.ZoneInfoNotFoundError:
        raise UnreadableError(f"this host does not know its time zone {brief(parts)}") from None


def _datetime_parts(value: datetime) -> list[Any]:
    if type(value.tzinfo) is zoneinfo.ZoneInfo:
        _zone_parts(value)  # its offset depends on the date, which the time alone lacks
    return [value.date(), value.timetz()]


def _time_parts(value: time) -> list[Any]:
    clock = value.hour, value.minute, value.second, value.microsecond
    return [*clock, _zone_parts(value), value.fold]


def _time(*parts: Any) -> time:
    hour, minute, second, microsecond, zone, fold = parts
    return time(hour, minute, second, microsecond, _zone(zone), fold=fold)


FORMS: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    datetime: (_datetime_parts, datetime.combine),
    date: (lambda value: [value.year, value.month, value.day], date),
    time: (_time_parts, _time),
    timedelta: (lambda value: [value.days, value.seconds, value.microseconds], timedelta),
    UUID: (lambda value: [value.hex], UUID),
    Decimal: (lambda value: [str(value)], Decimal),
}
"""For each type, how to take a value apart, and what takes those parts."""
BUILDERS = {cls.__name__: build for cls, (_, build) in FORMS.items()}

"""Listing, resizing and deleting named objects, as far as it is the same on every back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import BrokenError, InvalidArgumentError, NotFoundError
from aioflow._base.statistics import Statistics


class ObjectInfo(NamedTuple):
    """One object of a container."""

    kind: str
    """Its class, as in "FIFOQueue"."""
    shared_name: str
    """The name by which it is opened."""
    settings: dict[str, Any]
    """The settings with which it was made, and its current capacity."""
    statistics: Statistics
    """Its state when it was listed."""


def info(shared_name: str, settings: Mapping[str, Any], statistics: Statistics) -> ObjectInfo:
    current = {name: value for name, value in settings.items() if name != "kind"}
    if "capacity" in current:
        current["capacity"] = statistics.capacity
    return ObjectInfo(settings["kind"], shared_name, current, statistics)


def not_found(shared_name: str, container: str) -> NotFoundError:
    return NotFoundError(f"container {brief(container)} has no object {brief(shared_name)}")


def deleted(label: str) -> BrokenError:
    return BrokenError(f"{label} was deleted", "being deleted")


def new_capacity(label: str, settings: Mapping[str, Any], capacity: Any) -> int | None:
    if "capacity" not in settings:
        raise InvalidArgumentError(f"{label} has no capacity to change")
    is_map = "memory_limit" in settings
    return arguments.limit(f"{label}: capacity", capacity, zero_is_unbounded=is_map)


def to_match(
    settings: Mapping[str, Any], other_capacity: int | None, wanted: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return the settings to compare with. A resized object has two capacities that will do."""
    accepted = "capacity" in settings and wanted.get("capacity") == other_capacity
    return {**settings, "capacity": other_capacity} if accepted else settings

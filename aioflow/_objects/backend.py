"""What `connect` gives, whatever keeps its objects. `aioflow.abc.Backend` has the contract."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError, NotFoundError
from aioflow._base.statistics import Statistics
from aioflow._objects.barrier import BarrierOptions
from aioflow._objects.broadcast import group_name
from aioflow._objects.map_settings import MapOptions
from aioflow._objects.queue_settings import PriorityOptions, QueueOptions
from aioflow._objects.settings import Handling, Settings, spelled_out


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


def new_capacity(settings: Settings[Any], capacity: object) -> int | None:
    if "capacity" not in settings.shared:
        raise InvalidArgumentError(f"{settings.label} has no capacity to change")
    is_map = "memory_limit" in settings.shared
    return arguments.limit(f"{settings.label}: capacity", capacity, zero_is_unbounded=is_map)


class Backend:
    """A subclass supplies `_create`, and `list`, `open`, `resize`, `delete` and `reset`."""

    def __init__(self, container: str) -> None:
        self._container = container

    async def _create(self, kind: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Make an object with its constructor's arguments, or open it if it exists."""
        raise NotImplementedError

    def _named(self, shared_name: object, options: Mapping[str, object]) -> dict[str, object]:
        name = arguments.text("shared_name", shared_name)
        naming = {"shared_name": name, "container": self._container}
        if given := naming.keys() & options.keys():
            raise TypeError(f"unexpected keyword argument {min(given)!r}: the back end sets it")
        return {**naming, **options}

    @spelled_out
    async def fifo_queue(
        self,
        shared_name: str,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[QueueOptions],
    ) -> Any:
        named = self._named(shared_name, options)
        return await self._create("FIFOQueue", (capacity, dtypes, shapes), named)

    @spelled_out
    async def priority_queue(
        self,
        shared_name: str,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[PriorityOptions],
    ) -> Any:
        named = self._named(shared_name, options)
        return await self._create("PriorityQueue", (capacity, dtypes, shapes), named)

    @spelled_out
    async def barrier(
        self, shared_name: str, dtypes: Any, shapes: Any = None, **options: Unpack[BarrierOptions]
    ) -> Any:
        return await self._create("Barrier", (dtypes, shapes), self._named(shared_name, options))

    @spelled_out
    async def staging_map(
        self,
        shared_name: str,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[MapOptions],
    ) -> Any:
        return await self._create("StagingMap", (dtypes, shapes), self._named(shared_name, options))

    @spelled_out
    async def broadcast_group(
        self, group_size: int, group_key: int | str, **options: Unpack[Handling]
    ) -> Any:
        named = self._named(arguments.text("group_key", group_name(group_key, None)), options)
        return await self._create("BroadcastGroup", (group_size,), named)

    @spelled_out
    async def topic(
        self, shared_name: str, dtypes: Any = None, shapes: Any = None, **options: Unpack[Handling]
    ) -> Any:
        return await self._create("Topic", (dtypes, shapes), self._named(shared_name, options))

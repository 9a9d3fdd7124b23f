"""`StagingMap` in one process: its rules and operations as the storage under its front."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, Unpack

from aioflow._base import arguments
from aioflow._base.statistics import MapStatistics
from aioflow._base.variables import K, V
from aioflow._memory.primitive import Primitive, for_threads
from aioflow._memory.staging_map.operations import AwaitReply, Peek, Stage, Unstage, UnstageNoKey
from aioflow._memory.staging_map.rules import MapRules
from aioflow._memory.staging_map.store import Entry
from aioflow._objects.map_settings import Indices, MapOptions, MapSettings
from aioflow._objects.settings import Naming, spelled_out
from aioflow._objects.staging_map import BlockingStagingMap, MapFront, MapStorage
from aioflow._waiting.seam import NOT_YET


class MemoryMap(MapRules, MapStorage):
    def check(self, key: Hashable, values: object, indices: Indices) -> Entry:
        settings, schema = self.settings, self.settings.schema
        arguments.key(self.label, key)
        if indices is None and schema.single:
            cell = schema.components[0].own(values) if schema.typed else values
            nbytes = settings.weigh(0, cell)
            return Entry(key, {0: cell}, {0: nbytes}, nbytes)
        cells = settings.check(values, indices)
        sizes = {place: settings.weigh(place, cell) for place, cell in cells.items()}
        return Entry(key, cells, sizes, sum(sizes.values()))

    def try_stage(self, staged: Entry) -> bool:
        if self.gives_aside(staged):
            return True
        if has_room := self.can_put(staged):
            self.add(staged)
        return has_room

    def try_unstage(self, key: Hashable, places: Sequence[int]) -> Any:
        return self.take(key, places) if self.can_take(key) else NOT_YET

    def try_peek(self, key: Hashable, places: Sequence[int]) -> Any:
        return self.view(key, places) if self.can_take(key) else NOT_YET

    def try_unstage_no_key(self, places: Sequence[int]) -> Any:
        entry = self.first_unclaimed()
        return NOT_YET if entry is None else (entry.key, self.take(entry.key, places))

    def stage_op(self, staged: Entry) -> Stage:
        return Stage(self, staged)

    def unstage_op(self, key: Hashable, places: Sequence[int]) -> Unstage:
        may_wait_aside = places is self.settings.everything and self.lock is None
        return (AwaitReply if may_wait_aside else Unstage)(self, key, places)

    def peek_op(self, key: Hashable, places: Sequence[int]) -> Peek:
        return Peek(self, key, places)

    def unstage_no_key_op(self, places: Sequence[int]) -> UnstageNoKey:
        return UnstageNoKey(self, places)

    async def discard(self, key: Hashable) -> bool:
        arguments.key(self.label, key)
        return self.exclusively(self.drop_key, key)

    async def clear(self) -> None:
        self.exclusively(self.drop_all)


class _Options(MapOptions, Naming, total=False):
    pass


class StagingMap(Primitive[MapStatistics], MapFront[K, V]):
    """Holds values by key until a reader takes them. A key may be staged in parts.

    After `close`, new keys are refused while the missing parts of known keys still go in.

    Args:
        dtypes: The type of an element: one dtype, or a list or dict of them. With `None`, it
            holds any objects, by reference.
        shapes: The shape of each component, in the same structure as `dtypes`.
        capacity: The most complete keys that it holds. `None` or 0 means no limit.
        memory_limit: The most bytes that it holds. `None` or 0 means no limit.
        ordered: Whether `unstage_no_key` takes the smallest key, instead of the oldest.
        sizeof: A function that gives the bytes of a value that is neither an array nor text.
        ttl_ms: How long after its first part a key expires, complete or not.
        on_expire: A plain function that gets an `Expired` for each key that expires.
        remember_ms: Drop a part that its key already has, or whose key completed or expired within
            this time. Without it, a repeated part is an error.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    _flow_storage: MemoryMap

    @spelled_out
    def __init__(self, dtypes: Any = None, shapes: Any = None, **options: Unpack[_Options]) -> None:
        super().__init__(MemoryMap(MapSettings(type(self).__name__, dtypes, shapes, options)))

    def stage_nowait(self, key: K, values: Any, *, indices: Indices = None) -> None:
        """As `stage`, but raise `WouldBlockError` in place of waiting."""
        storage = self._flow_storage
        staged = storage.check(key, values, indices)
        if storage.lock or not storage.try_stage(staged):
            self._now(storage.stage_op(staged))

    @cached_property
    def blocking(self) -> BlockingStagingMap[K, V]:
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingStagingMap(*for_threads(self))

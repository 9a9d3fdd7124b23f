"""`Barrier` in one process: its rules and operations as the storage under its front."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any, Unpack

from aioflow._base import arguments
from aioflow._base.statistics import KeyedStatistics
from aioflow._base.variables import K, V
from aioflow._elements.casting import Array
from aioflow._memory.barrier.operations import Borrow, Insert, InsertMany, Take, TakeMany
from aioflow._memory.barrier.rules import BarrierRules
from aioflow._memory.primitive import Primitive, for_threads
from aioflow._objects.barrier import (
    BarrierFront,
    BarrierOptions,
    BarrierSettings,
    BarrierStorage,
    BlockingBarrier,
    Taken,
    TakenBatch,
)
from aioflow._objects.settings import Naming, spelled_out
from aioflow._waiting.seam import LoanTerms


class MemoryBarrier(BarrierRules, BarrierStorage):
    def check(self, place: int, key: Hashable, value: object) -> object:
        arguments.key(self.label, key)
        component = self.schema.components[place]
        return component.check(value) if component.fixed else component.own(value)

    def try_insert(self, place: int, key: Hashable, cell: object) -> bool:
        if has_room := self.can_put(place, key):
            self.insert(place, key, cell)
        return has_room

    def try_insert_many(self, place: int, keys: list[Hashable], block: Array) -> bool:
        if (located := self.can_put_many(place, keys)) is not None:
            self.insert_many(place, located, block)
        return located is not None

    def try_take(self) -> Taken | None:
        return self.take() if self.can_take(1) else None

    def try_take_many(self, count: int) -> TakenBatch | None:
        return self.take_many(count) if self.can_take(count) else None

    def insert_op(self, place: int, key: Hashable, cell: object) -> Insert:
        return Insert(self, place, [key], cell)

    def insert_many_op(self, place: int, keys: list[Hashable], block: Array) -> InsertMany:
        return InsertMany(self, place, keys, block)

    def read_op(self) -> Take:
        return Take(self)

    def take_many_op(
        self, count: int, small: bool, awaits_incomplete: bool, linger: float | None
    ) -> TakeMany:
        return TakeMany(self, count, small, awaits_incomplete, linger)

    def borrow_op(self, terms: LoanTerms) -> Borrow:
        return Borrow(self, terms)

    async def discard(self, key: Hashable) -> bool:
        arguments.key(self.label, key)
        return self.exclusively(self.drop_key, key)


class _Options(BarrierOptions, Naming, total=False):
    pass


class Barrier(Primitive[KeyedStatistics], BarrierFront[K, V]):
    """Joins the components of each key as they arrive, in any order, from any number of tasks.

    Ready keys leave in order of first insertion. After `close`, new keys are refused while the
    missing components of known keys still go in.

    Args:
        dtypes: The components: a list of dtypes, or a dict from names to dtypes.
        shapes: The shape of each component, in the same structure. Batches need them.
        capacity: The most keys that it holds, complete or not, or `None` for no limit.
        ttl_ms: How long after its first part an incomplete key expires.
        on_expire: A plain function that gets an `Expired` for each key that expires.
        remember_ms: Drop a part that its key already has, or whose key completed or expired within
            this time. Without it, a repeated part is an error.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    _flow_storage: MemoryBarrier

    @spelled_out
    def __init__(self, dtypes: Any, shapes: Any = None, **options: Unpack[_Options]) -> None:
        super().__init__(
            MemoryBarrier(BarrierSettings(type(self).__name__, dtypes, shapes, options))
        )

    def insert_nowait(self, component: int | str, key: K, value: Any) -> None:
        """As `insert`, but raise `WouldBlockError` in place of waiting."""
        storage, place = self._flow_storage, self._schema.position(component)
        cell = storage.check(place, key, value)
        if storage.lock or not storage.try_insert(place, key, cell):
            self._now(storage.insert_op(place, key, cell))

    @cached_property
    def blocking(self) -> BlockingBarrier[K, V]:
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingBarrier(*for_threads(self))

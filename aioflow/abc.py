"""What in-process and stored objects both offer, for annotations.

The methods behave as on the in-process classes of the same names. These protocols may gain
methods, so implement them at your own risk.
"""

import builtins as _builtins
import typing as _t
from collections.abc import AsyncIterator, Generator, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, Unpack, overload, runtime_checkable

from aioflow._base.statistics import KeyedStatistics, MapStatistics, Statistics
from aioflow._base.variables import B, ReadBatch as _Batch, T
from aioflow._objects.backend import ObjectInfo
from aioflow._objects.barrier import BarrierOptions, Taken, TakenBatch
from aioflow._objects.broadcast import GroupMember
from aioflow._objects.map_settings import Indices, MapOptions
from aioflow._objects.queue import DeadLetter
from aioflow._objects.queue_settings import Overflow, PriorityOptions, QueueOptions
from aioflow._objects.settings import Handling, spelled_out

__all__ = [
    "Backend",
    "Barrier",
    "BroadcastGroup",
    "FIFOQueue",
    "StagingMap",
    "Subscription",
    "Topic",
]

_V = _t.TypeVar("_V")
_One = _t.TypeVar("_One", covariant=True)
_Many = _t.TypeVar("_Many", covariant=True)


class _Closable(Protocol):
    async def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None: ...
    async def is_closed(self) -> bool: ...


class _Writable(_Closable, Protocol):
    def writer(
        self, *, of: int = 1, name: str | None = None
    ) -> AbstractAsyncContextManager[_t.Self]: ...


class _Leasable(Protocol[_One, _Many]):
    @overload
    def lease(
        self, n: None = None, *, timeout_ms: float | None = None, max_hold_ms: float | None = None
    ) -> AbstractAsyncContextManager[_One]: ...
    @overload
    def lease(
        self, n: int, *, timeout_ms: float | None = None, max_hold_ms: float | None = None
    ) -> AbstractAsyncContextManager[_Many]: ...
    def lease(
        self,
        n: int | None = None,
        *,
        timeout_ms: float | None = None,
        max_hold_ms: float | None = None,
    ) -> Any: ...


class _QueueReads(_Closable, _Leasable[T, _Batch], Protocol[T, _Batch]):
    async def dequeue(self, *, timeout_ms: float | None = None) -> T: ...
    async def dequeue_many(self, n: int, /, *, timeout_ms: float | None = None) -> _Batch: ...
    async def dequeue_up_to(
        self, n: int, /, *, linger_ms: float | None = None, timeout_ms: float | None = None
    ) -> _Batch: ...
    def batches(self, n: int, *, linger_ms: float | None = None) -> AsyncIterator[_Batch]: ...
    @property
    def dead_letters(self) -> "FIFOQueue[DeadLetter[T]]": ...
    async def size(self) -> int: ...
    async def statistics(self) -> Statistics: ...
    def __await__(self) -> Generator[Any, None, T]: ...
    def __aiter__(self) -> AsyncIterator[T]: ...


@runtime_checkable
class FIFOQueue(_Writable, _QueueReads[T, B], Protocol[T, B]):
    """The part of `aioflow.FIFOQueue` that works on every back end, for annotations.

    It lacks the `_nowait` calls, `closed`, `blocking` and `async with`.
    """

    async def enqueue(
        self, value: T, *, timeout_ms: float | None = None, delay_ms: float = 0
    ) -> None: ...
    async def enqueue_many(
        self, values: B, *, timeout_ms: float | None = None, delay_ms: float = 0
    ) -> None: ...
    async def join(self, timeout_ms: float | None = None) -> None: ...


@runtime_checkable
class Subscription(_QueueReads[T, _Batch], Protocol[T, _Batch]):
    """The part of `aioflow.Subscription` that works on every back end, for annotations.

    It lacks the `_nowait` calls, `closed` and `blocking`. Read it inside its `async with` block.
    """

    async def __aenter__(self) -> _t.Self: ...
    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: object
    ) -> None: ...


@runtime_checkable
class Topic(_Writable, Protocol[T]):
    """The part of `aioflow.Topic` that works on every back end, for annotations.

    It lacks the `_nowait` calls, `closed`, `blocking` and `async with`.
    """

    async def publish(self, value: T, *, timeout_ms: float | None = None) -> None: ...
    def subscribe(
        self,
        capacity: int | None = None,
        overflow: Overflow = "wait",
        *,
        name: str | None = None,
        max_attempts: int | None = None,
        retry_after_ms: float | Sequence[float] = 0,
    ) -> Subscription[T, Any]: ...
    async def unsubscribe(self, name: str) -> None: ...
    async def statistics(self) -> Statistics: ...


@runtime_checkable
class Barrier(_Writable, _Leasable[Taken, TakenBatch], Protocol):
    """The part of `aioflow.Barrier` that works on every back end, for annotations.

    It lacks the `_nowait` calls, `closed`, `blocking` and `async with`.
    """

    async def insert(
        self, component: int | str, key: Hashable, value: Any, *, timeout_ms: float | None = None
    ) -> None: ...
    async def insert_many(
        self,
        component: int | str,
        keys: Iterable[Hashable],
        values: Any,
        *,
        timeout_ms: float | None = None,
    ) -> None: ...
    async def take(self, *, timeout_ms: float | None = None) -> Taken: ...
    async def take_many(
        self,
        num_elements: int,
        *,
        allow_small_batch: bool = False,
        wait_for_incomplete: bool = False,
        linger_ms: float | None = None,
        timeout_ms: float | None = None,
    ) -> TakenBatch: ...
    def batches(self, n: int, *, linger_ms: float | None = None) -> AsyncIterator[TakenBatch]: ...
    async def discard(self, key: Hashable) -> bool: ...
    async def ready_size(self) -> int: ...
    async def incomplete_size(self) -> int: ...
    async def statistics(self) -> KeyedStatistics: ...
    def __await__(self) -> Generator[Any, None, Taken]: ...
    def __aiter__(self) -> AsyncIterator[Taken]: ...


@runtime_checkable
class StagingMap(_Writable, Protocol):
    """The part of `aioflow.StagingMap` that works on every back end, for annotations.

    It lacks the `_nowait` calls, `closed`, `blocking` and `async with`.
    """

    async def stage(
        self,
        key: Hashable,
        values: Any,
        *,
        indices: Indices = None,
        timeout_ms: float | None = None,
    ) -> None: ...
    async def unstage(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any: ...
    async def peek(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any: ...
    async def unstage_no_key(
        self, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> tuple[Any, Any]: ...
    async def discard(self, key: Hashable) -> bool: ...
    async def clear(self) -> None: ...
    async def size(self) -> int: ...
    async def incomplete_size(self) -> int: ...
    async def statistics(self) -> MapStatistics: ...
    def __await__(self) -> Generator[Any, None, tuple[Any, Any]]: ...
    def __aiter__(self) -> AsyncIterator[tuple[Any, Any]]: ...


@runtime_checkable
class BroadcastGroup(_Closable, Protocol):
    """The part of `aioflow.BroadcastGroup` that works on every back end, for annotations.

    It lacks the `_nowait` calls, `closed`, `blocking` and `async with`.
    """

    async def send(
        self,
        value: _V,
        instance_key: Hashable,
        *,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> _V: ...
    async def recv(
        self,
        instance_key: Hashable,
        *,
        dtype: Any = None,
        shape: Any = None,
        communication_hint: str = "auto",
        timeout_seconds: float | None = None,
        timeout_ms: float | None = None,
    ) -> Any: ...
    def member(self, rank: int) -> AbstractAsyncContextManager[GroupMember]: ...
    async def statistics(self) -> KeyedStatistics: ...


@runtime_checkable
class Backend(Protocol):
    """What `connect` gives. Each method creates the named object, or opens the existing one."""

    @spelled_out
    async def fifo_queue(
        self,
        shared_name: str,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[QueueOptions],
    ) -> FIFOQueue[Any, Any]:
        """Create or open a queue. The settings are those of `aioflow.FIFOQueue`."""

    @spelled_out
    async def priority_queue(
        self,
        shared_name: str,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[PriorityOptions],
    ) -> FIFOQueue[Any, Any]:
        """Create or open a priority queue. The settings are those of `aioflow.PriorityQueue`."""

    @spelled_out
    async def barrier(
        self, shared_name: str, dtypes: Any, shapes: Any = None, **options: Unpack[BarrierOptions]
    ) -> Barrier:
        """Create or open a barrier. The settings are those of `aioflow.Barrier`."""

    @spelled_out
    async def staging_map(
        self,
        shared_name: str,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[MapOptions],
    ) -> StagingMap:
        """Create or open a map. The settings are those of `aioflow.StagingMap`."""

    @spelled_out
    async def broadcast_group(
        self, group_size: int, group_key: int | str, **options: Unpack[Handling]
    ) -> BroadcastGroup:
        """Create or open a group. The settings are those of `aioflow.BroadcastGroup`."""

    @spelled_out
    async def topic(
        self, shared_name: str, dtypes: Any = None, shapes: Any = None, **options: Unpack[Handling]
    ) -> Topic[Any]:
        """Create or open a topic. The settings are those of `aioflow.Topic`."""

    async def list(self) -> "_builtins.list[ObjectInfo]":
        """Describe every object in the container, by name. It changes nothing."""

    async def open(self, shared_name: str) -> Any:
        """Open an existing object, with the settings that it has, or raise `NotFoundError`."""

    async def resize(self, shared_name: str, capacity: int | None) -> None:
        """Change an object's capacity, for every client. Nothing is dropped."""

    async def delete(self, shared_name: str) -> None:
        """Remove an object and its data. Calls on its handles raise `BrokenError`."""

    async def reset(self) -> None:
        """Cancel, close and forget every object in the container."""

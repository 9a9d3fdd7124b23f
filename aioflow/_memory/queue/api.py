"""The four in-process queues. Each is a choice of buffer under the same rules."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack, overload

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.statistics import Statistics
from aioflow._base.variables import B, T
from aioflow._memory.primitive import Primitive, for_threads
from aioflow._memory.queue.columns import fifo_buffer
from aioflow._memory.queue.reordering import HeapBuffer, ShuffleBuffer
from aioflow._memory.queue.storage import MemoryQueue
from aioflow._memory.queue.tracked import new_queue
from aioflow._objects.queue import (
    NO_DELAY,
    AnyQueue,
    BlockingQueue,
    DeadLetter,
    QueueFront,
    QueueReader,
    QueueStorage,
)
from aioflow._objects.queue_settings import (
    PriorityOptions,
    PrioritySettings,
    QueueOptions,
    QueueSettings,
)
from aioflow._objects.settings import ConstructorOptions, Naming, Option, spelled_out
from aioflow._waiting.seam import NOT_YET

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import DTypeLike

    DTypes = DTypeLike | Sequence[Any] | Mapping[str, Any]


class _FifoOptions(QueueOptions, Naming, total=False):
    pass


class _PriorityOptions(PriorityOptions, Naming, total=False):
    pass


class _Shuffling(TypedDict, total=False):
    min_after_dequeue: Annotated[int, Option(0, arguments.count)]
    seed: Annotated[int | None, Option(None, arguments.integer)]


class _ShuffleOptions(_Shuffling, ConstructorOptions, total=False):
    pass


class LocalReader(Primitive[Statistics], QueueReader[T, B]):
    _flow_storage: MemoryQueue

    def __init__(self, storage: MemoryQueue) -> None:
        super().__init__(storage)
        if storage.counts_attempts:
            storage.dead_letters(self._wrap_dead_letters)

    def dequeue_nowait(self) -> T:
        """As `dequeue`, but raise `WouldBlockError` in place of waiting."""
        storage = self._flow_storage
        element: T = NOT_YET if storage.lock else storage.try_take()
        return self._now(storage.read_op()) if element is NOT_YET else element

    def _wrap_dead_letters(self, storage: QueueStorage) -> AnyQueue:
        return _DeadLetters(storage)

    if TYPE_CHECKING:

        @property
        def dead_letters(self) -> "FIFOQueue[DeadLetter[T]]":
            """The elements that have used up `max_attempts`. It closes when this queue ends."""


class _Queue(LocalReader[T, B], QueueFront[T, B]):
    """All four have dead letters, so that each is an `aioflow.abc.FIFOQueue`."""

    _flow_storage: MemoryQueue

    def enqueue_nowait(self, value: T, *, delay_ms: float = 0) -> None:
        """As `enqueue`, but raise `WouldBlockError` in place of waiting."""
        storage = self._flow_storage
        if delay_ms is not NO_DELAY and (delay := arguments.delay(delay_ms)):
            self._now(storage.delayed_op(value, delay))
            return
        row = value if self._check is None else self._check(value)
        if storage.lock or not storage.try_put(row):
            self._now(storage.enqueue_op(row))

    @cached_property
    def blocking(self) -> BlockingQueue[T, B]:
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingQueue(*for_threads(self))


class FIFOQueue(_Queue[T, B]):
    """A first-in, first-out queue of Python objects or, with `dtypes`, of copied arrays.

    `await queue` takes one element, and `async for` takes them until it is closed and empty.
    `async with queue` closes it at the end of the block.

    Args:
        capacity: The most elements that it holds, or `None` for no limit.
        dtypes: The type of an element: one dtype, or a list or dict of them. With `None`, it
            holds any objects, by reference.
        shapes: The shape of each component, in the same structure as `dtypes`.
        overflow: What a write to a full queue does: "wait", "drop_oldest" or "drop_newest".
        max_attempts: After this many failed leases, an element goes to `dead_letters`.
        retry_after_ms: How long an element stays away after a failed lease. With a sequence, the
            pause after each failed attempt; the last repeats.
        ttl_ms: An element that nobody has read this long after it was first due is dropped.
        unique_by: A function that gives an element's key. A write is dropped if an element with
            that key is queued, delayed or leased.
        remember_ms: A write is also dropped if its key was accepted within this time.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    @overload
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: None = None,
        shapes: None = None,
        **options: Unpack[_FifoOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "FIFOQueue[Any, Any]",
        capacity: int | None = None,
        dtypes: "DTypes" = ...,
        shapes: Any = None,
        **options: Unpack[_FifoOptions],
    ) -> None: ...
    @spelled_out
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[_FifoOptions],
    ) -> None:
        settings = QueueSettings(type(self).__name__, capacity, dtypes, shapes, options)
        super().__init__(new_queue(settings, fifo_buffer(settings.schema)))


class _DeadLetters(FIFOQueue[Any, Any]):
    def __init__(self, storage: Any) -> None:
        _Queue.__init__(self, storage)

    @property
    def dead_letters(self) -> FIFOQueue[DeadLetter[Any]]:
        return self  # nothing dies twice


class PaddingFIFOQueue(_Queue[Any, Any]):
    """A FIFO queue whose `None` dimensions are padded, per batch, with 0, False or "".

    It has the methods of `FIFOQueue`, and its arguments mean the same.
    """

    @spelled_out
    def __init__(
        self, capacity: int | None, dtypes: Any, shapes: Any, **options: Unpack[ConstructorOptions]
    ) -> None:
        kind = type(self).__name__
        if dtypes is None:
            raise InvalidArgumentError(f"{kind} needs dtypes and shapes in order to pad")
        settings = QueueSettings(
            kind, capacity, dtypes, shapes, options, ConstructorOptions, is_ragged=True
        )
        settings.schema.require_shapes("with None for the dimensions to pad")
        super().__init__(MemoryQueue(settings, fifo_buffer(settings.schema)))


class PriorityQueue(_Queue[T, B]):
    """A queue that gives the smallest first component first, and ties in order of arrival.

    Without `dtypes`, the priority is the first item of a tuple or list, or else the element.
    It has the methods of `FIFOQueue`, and all its arguments but `overflow`.
    """

    @overload
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: None = None,
        shapes: None = None,
        **options: Unpack[_PriorityOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "PriorityQueue[Any, Any]",
        capacity: int | None = None,
        dtypes: "DTypes" = ...,
        shapes: Any = None,
        **options: Unpack[_PriorityOptions],
    ) -> None: ...
    @spelled_out
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[_PriorityOptions],
    ) -> None:
        settings = PrioritySettings(type(self).__name__, capacity, dtypes, shapes, options)
        super().__init__(new_queue(settings, HeapBuffer(settings.schema)))


class RandomShuffleQueue(_Queue[T, B]):
    """A queue that gives its elements in random order.

    Until it is closed, a read leaves at least `min_after_dequeue` behind, to mix with later ones.
    With a `seed`, the same writes and reads give the same order. It has the methods of `FIFOQueue`,
    and its other arguments mean the same.
    """

    @overload
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: None = None,
        shapes: None = None,
        **options: Unpack[_ShuffleOptions],
    ) -> None: ...
    @overload
    def __init__(
        self: "RandomShuffleQueue[Any, Any]",
        capacity: int | None = None,
        dtypes: "DTypes" = ...,
        shapes: Any = None,
        **options: Unpack[_ShuffleOptions],
    ) -> None: ...
    @spelled_out
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        **options: Unpack[_ShuffleOptions],
    ) -> None:
        kind = type(self).__name__
        settings = QueueSettings(kind, capacity, dtypes, shapes, options, _ShuffleOptions)
        floor, seed = settings.shared["min_after_dequeue"], settings.shared["seed"]
        super().__init__(MemoryQueue(settings, ShuffleBuffer(settings.schema, seed)))
        if floor >= self._flow_storage.capacity:
            raise InvalidArgumentError(
                f"{settings.label}: min_after_dequeue={floor} must be less than capacity={capacity}"
            )

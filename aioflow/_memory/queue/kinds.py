"""The four queues. Each is a choice of buffer under the rules in `rules`."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.names import Names
from aioflow._base.variables import B, T
from aioflow._elements.schema import Schema
from aioflow._memory.queue.api import BlockingQueue, Queue
from aioflow._memory.queue.buffers import DequeBuffer
from aioflow._memory.queue.columns import fifo_buffer
from aioflow._memory.queue.dropping import DroppingRules
from aioflow._memory.queue.reordering import HeapBuffer, ShuffleBuffer
from aioflow._memory.queue.retries import RetryRules
from aioflow._objects.queue import DeadLetter, Overflow, check_overflow, retry_settings

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import DTypeLike

    DTypes = DTypeLike | Sequence[Any] | Mapping[str, Any]


class _Naming(TypedDict, total=False):
    thread_safe: bool
    name: str | None
    shared_name: str | None
    container: str


class _FifoSettings(_Naming, total=False):
    overflow: Overflow
    max_attempts: int | None
    retry_after_ms: float


class _Queue(Queue[T, B]):
    """All four have dead letters, so that each is an `aioflow.abc.FIFOQueue`."""

    _rules: RetryRules

    @property
    def dead_letters(self) -> "FIFOQueue[DeadLetter[T]]":
        """The elements that have used up `max_attempts`. It closes when this queue has ended."""
        return self._rules.exclusively(self._open_dead_letters)

    @cached_property
    def blocking(self) -> "BlockingQueue[T, B]":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingQueue(*self.__for_threads__())

    def _open_dead_letters(self) -> "FIFOQueue[DeadLetter[T]]":
        rules = self._rules
        if rules.dead_letters is None:
            name = f"{rules.names.name} dead letters" if rules.names.name else "dead letters"
            names = Names("FIFOQueue", name, None, rules.names.container)
            letters = RetryRules(names, None, DequeBuffer(Schema(names.label, None, None)))
            letters.use_lock(rules.lock)
            rules.dead_letters, rules.dead_letters_queue = letters, _DeadLetters(letters)
            rules.serve_watchers()
        queue: FIFOQueue[DeadLetter[T]] = rules.dead_letters_queue
        return queue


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
        retry_after_ms: How long an element stays away after a failed lease.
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
        **settings: Unpack[_FifoSettings],
    ) -> None: ...
    @overload
    def __init__(
        self: "FIFOQueue[Any, Any]",
        capacity: int | None = None,
        dtypes: "DTypes" = ...,
        shapes: Any = None,
        **settings: Unpack[_FifoSettings],
    ) -> None: ...
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        overflow: Overflow = "wait",
        max_attempts: int | None = None,
        retry_after_ms: float = 0,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        buffer = fifo_buffer(Schema(names.label, dtypes, shapes))
        retries = retry_settings(max_attempts, retry_after_ms)
        kind = RetryRules if check_overflow(overflow) == "wait" else DroppingRules
        super().__init__(kind(names, capacity, buffer, overflow=overflow, **retries), thread_safe)
        if max_attempts is not None:
            self._open_dead_letters()


class _DeadLetters(FIFOQueue[Any, Any]):
    def __init__(self, rules: RetryRules) -> None:
        Queue.__init__(self, rules, thread_safe=False)


class PaddingFIFOQueue(_Queue[Any, Any]):
    """A FIFO queue whose `None` dimensions are padded, per batch, with 0, False or "".

    It has the methods of `FIFOQueue`, and its arguments mean the same.
    """

    def __init__(
        self,
        capacity: int | None,
        dtypes: Any,
        shapes: Any,
        *,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        if dtypes is None:
            raise InvalidArgumentError(f"{names.label} needs dtypes and shapes in order to pad")
        schema = Schema(names.label, dtypes, shapes, ragged=True)
        schema.require_shapes("with None for the dimensions to pad")
        super().__init__(RetryRules(names, capacity, fifo_buffer(schema)), thread_safe)


class PriorityQueue(_Queue[T, B]):
    """A queue that gives the smallest first component first, and ties in order of arrival.

    Without `dtypes`, the priority is the first item of a tuple or list, or else the element.
    It has the methods of `FIFOQueue`, and its arguments mean the same.
    """

    @overload
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: None = None,
        shapes: None = None,
        **naming: Unpack[_Naming],
    ) -> None: ...
    @overload
    def __init__(
        self: "PriorityQueue[Any, Any]",
        capacity: int | None = None,
        dtypes: "DTypes" = ...,
        shapes: Any = None,
        **naming: Unpack[_Naming],
    ) -> None: ...
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        schema = Schema(names.label, dtypes, shapes)
        if schema.components[0].shape:
            raise InvalidArgumentError(
                f"{schema.components[0].label} is the priority, so its shape must be ()"
            )
        super().__init__(RetryRules(names, capacity, HeapBuffer(schema)), thread_safe)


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
        *,
        min_after_dequeue: int = 0,
        seed: int | None = None,
        **naming: Unpack[_Naming],
    ) -> None: ...
    @overload
    def __init__(
        self: "RandomShuffleQueue[Any, Any]",
        capacity: int | None = None,
        dtypes: "DTypes" = ...,
        shapes: Any = None,
        *,
        min_after_dequeue: int = 0,
        seed: int | None = None,
        **naming: Unpack[_Naming],
    ) -> None: ...
    def __init__(
        self,
        capacity: int | None = None,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        min_after_dequeue: int = 0,
        seed: int | None = None,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        floor = arguments.count("min_after_dequeue", min_after_dequeue)
        seed = None if seed is None else arguments.integer("seed", seed)
        buffer = ShuffleBuffer(Schema(names.label, dtypes, shapes), seed)
        super().__init__(
            RetryRules(names, capacity, buffer, min_after_dequeue=floor, seed=seed), thread_safe
        )
        if floor >= self._rules.capacity:
            raise InvalidArgumentError(
                f"{names.label}: min_after_dequeue={floor} must be less than capacity={capacity}"
            )

"""The four queues. Each is a choice of buffer under the rules in `rules`."""

from typing import TYPE_CHECKING, Any, TypedDict, Unpack, overload

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._base.variables import B, T
from aioflow._contract.names import Names
from aioflow._contract.queue import DeadLetter, Overflow, check_overflow, retry_settings
from aioflow._elements.schema import Schema
from aioflow._local.queue.api import Queue
from aioflow._local.queue.buffers import DequeBuffer, HeapBuffer, ShuffleBuffer
from aioflow._local.queue.columns import column_buffer
from aioflow._local.queue.dropping import DroppingRules
from aioflow._local.queue.retries import RetryRules

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import DTypeLike

    DTypes = DTypeLike | Sequence[Any] | Mapping[str, Any]


class _Naming(TypedDict, total=False):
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
    _dead_letters: "FIFOQueue[DeadLetter[T]] | None" = None

    @property
    def dead_letters(self) -> "FIFOQueue[DeadLetter[T]]":
        """The elements that have used up `max_attempts`. It closes when this queue has ended."""
        return self._dead_letters or self._open_dead_letters()

    def _open_dead_letters(self) -> "FIFOQueue[DeadLetter[T]]":
        rules = self._rules
        name = f"{rules.names.name} dead letters" if rules.names.name else "dead letters"
        self._dead_letters = FIFOQueue(name=name, container=rules.names.container)
        rules.dead_letters = self._dead_letters.__port__()
        rules.look_out()
        return self._dead_letters


class FIFOQueue(_Queue[T, B]):
    """A first-in, first-out queue of Python objects or, with `dtypes`, of copied arrays.

    When it is full a writer waits, unless `overflow` says which row to drop. An element whose lease
    fails comes back after `retry_after_ms`, or goes to `dead_letters` after `max_attempts`.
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
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        schema = Schema(names.label, dtypes, shapes)
        columnar = schema.typed and schema.fixed
        buffer = column_buffer(schema) if columnar else DequeBuffer(schema)
        retries = retry_settings(max_attempts, retry_after_ms)
        kind = RetryRules if check_overflow(overflow) == "wait" else DroppingRules
        super().__init__(kind(names, capacity, buffer, overflow=overflow, **retries))
        if max_attempts is not None:
            self._open_dead_letters()


class PaddingFIFOQueue(_Queue[Any, Any]):
    """A FIFO queue whose `None` dimensions are padded, per batch, with 0, False or ""."""

    def __init__(
        self,
        capacity: int | None,
        dtypes: Any,
        shapes: Any,
        *,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        if dtypes is None:
            raise InvalidArgumentError(f"{names.label} needs dtypes and shapes in order to pad")
        schema = Schema(names.label, dtypes, shapes, ragged=True)
        schema.require_shapes("with None for the dimensions to pad")
        super().__init__(RetryRules(names, capacity, DequeBuffer(schema)))


class PriorityQueue(_Queue[T, B]):
    """A queue that gives the smallest first component first, and ties in order of arrival.

    Without `dtypes`, the priority is the first item of a tuple or list, or else the element.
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
        super().__init__(RetryRules(names, capacity, HeapBuffer(schema)))


class RandomShuffleQueue(_Queue[T, B]):
    """A queue that gives its elements in random order.

    Until it is closed, a read leaves at least `min_after_dequeue` behind, to mix with later ones.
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
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        floor = arguments.count("min_after_dequeue", min_after_dequeue)
        seed = None if seed is None else arguments.integer("seed", seed)
        buffer = ShuffleBuffer(Schema(names.label, dtypes, shapes), seed)
        super().__init__(RetryRules(names, capacity, buffer, min_after_dequeue=floor, seed=seed))
        if floor >= self._rules.capacity:
            raise InvalidArgumentError(
                f"{names.label}: min_after_dequeue={floor} must be less than capacity={capacity}"
            )

"""`Topic` and `Subscription` in one process."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from aioflow._base.statistics import Statistics
from aioflow._base.variables import B, T
from aioflow._memory.primitive import Primitive, for_threads
from aioflow._memory.queue.api import LocalReader
from aioflow._memory.topic.rules import SubscriptionRules, TopicRules
from aioflow._objects.queue import BlockingSubscription
from aioflow._objects.queue_settings import Overflow
from aioflow._objects.settings import ConstructorOptions, spelled_out
from aioflow._objects.topic import BlockingTopic, SubscriptionFront, TopicFront, TopicSettings


class Subscription(SubscriptionFront[T, B], LocalReader[T, B]):
    """The read side of a FIFO queue that a topic writes to. `Topic.subscribe` makes one.

    Closing it, or leaving its `async with` block, unsubscribes. If it has a name, that only ends
    the reads through this handle. It has `FIFOQueue`'s methods for reading, leasing, closing and
    statistics, and its `dead_letters`.
    """

    _flow_storage: SubscriptionRules

    def __init__(self, rules: SubscriptionRules, thread_safe: bool) -> None:
        super().__init__(rules)

    @cached_property
    def blocking(self) -> BlockingSubscription[T, B]:
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingSubscription(*for_threads(self))


class Topic(Primitive[Statistics], TopicFront[T]):
    """Gives each published value to every subscription that exists at that moment.

    Args:
        dtypes: The type of an element: one dtype, or a list or dict of them. With `None`, it
            holds any objects, by reference.
        shapes: The shape of each component, in the same structure as `dtypes`.
        thread_safe: Whether threads and several loops may share it. Threads use `blocking`.
        name: A name for messages and metrics.
        shared_name: Making an object with this name again, in this process, gives the same one.
        container: A namespace for `shared_name`.
    """

    _flow_storage: TopicRules

    @spelled_out
    def __init__(
        self, dtypes: Any = None, shapes: Any = None, **options: Unpack[ConstructorOptions]
    ) -> None:
        super().__init__(TopicRules(TopicSettings(type(self).__name__, dtypes, shapes, options)))

    def _wrap_subscription(self, storage: Any) -> Subscription[T, Any]:
        return Subscription(storage, storage.is_thread_safe)

    if TYPE_CHECKING:

        def subscribe(
            self,
            capacity: int | None = None,
            overflow: Overflow = "wait",
            *,
            name: str | None = None,
            max_attempts: int | None = None,
            retry_after_ms: float | Sequence[float] = 0,
        ) -> Subscription[T, Any]: ...

    def publish_nowait(self, value: T) -> None:
        """As `publish`, but raise `WouldBlockError` in place of waiting."""
        self._now(self._flow_storage.publish_op(self._flow_storage.check(value)))

    @cached_property
    def blocking(self) -> BlockingTopic[T]:
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingTopic(*for_threads(self))

"""`Topic` and `Subscription`: their arguments and their methods."""

from functools import cached_property
from typing import Any, Generic

from aioflow._base import arguments
from aioflow._base.names import Names
from aioflow._base.statistics import Statistics
from aioflow._base.variables import B, T
from aioflow._elements.schema import Schema
from aioflow._memory.primitive import Primitive
from aioflow._memory.queue.api import BlockingSubscription, QueueReader
from aioflow._memory.queue.buffers import SharedElementBuffer
from aioflow._memory.topic.rules import (
    DroppingSubscriptionRules,
    Publish,
    SubscriptionRules,
    TopicRules,
)
from aioflow._objects.queue import Overflow, check_overflow
from aioflow._objects.writers import Writable
from aioflow._waiting.threads.blocking import (
    BlockingObject,
    BlockingWritable,
    Runner,
)


class Subscription(QueueReader[T, B]):
    """The read side of a FIFO queue that a topic writes to. `Topic.subscribe` makes one.

    Closing it, or leaving its `async with` block, unsubscribes. It has `FIFOQueue`'s methods for
    reading, leasing, closing and statistics.
    """

    @cached_property
    def blocking(self) -> "BlockingSubscription[T, B]":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingSubscription(*self.__for_threads__())


class Topic(Primitive[Statistics], Writable, Generic[T]):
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

    _rules: TopicRules

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        thread_safe: bool = False,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        self._schema = Schema(names.label, dtypes, shapes)
        super().__init__(TopicRules(names, self._schema), thread_safe)

    def subscribe(
        self, capacity: int | None = None, overflow: Overflow = "wait"
    ) -> Subscription[T, Any]:
        """Return a queue of all that is published from now on.

        When it is full the publishers wait, unless `overflow` says which value to drop.
        """
        topic = self._rules
        kind = (
            SubscriptionRules if check_overflow(overflow) == "wait" else DroppingSubscriptionRules
        )
        names = Names("Subscription", topic.names.name, None, topic.names.container)
        rules = kind(names, capacity, SharedElementBuffer(self._schema), overflow=overflow)
        rules.use_lock(topic.lock)
        topic.exclusively(topic.subscribe, rules)
        return Subscription(rules, thread_safe=False)

    async def publish(self, value: T, *, timeout_ms: float | None = None) -> None:
        """Wait until every subscription has room, then give each the value.

        A typed value is copied once, and its arrays are shared read-only.

        Raises:
            ClosedError: The topic is closed.

        Cancellation:
            A call that is cancelled or times out gives the value to none.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        rules, writing = self._rules, self._writing
        shared = self._frozen(value) if self._schema.typed else value
        if writing.budget and rules.can_put():
            writing.budget -= 1
            rules.put(shared)
        else:
            await writing.run(Publish(rules, shared), timeout)

    def publish_nowait(self, value: T) -> None:
        """As `publish`, but raise `WouldBlockError` in place of waiting."""
        self._now(Publish(self._rules, self._frozen(value) if self._schema.typed else value))

    def _frozen(self, value: T) -> Any:
        schema = self._schema
        cells = schema.unpack(schema.own(value))
        return schema.pack(
            [c.read_only(cell) for c, cell in zip(schema.components, cells, strict=True)]
        )

    @cached_property
    def blocking(self) -> "BlockingTopic[T]":
        """The same calls for plain threads. It needs `thread_safe=True`."""
        return BlockingTopic(*self.__for_threads__())


class BlockingTopic(BlockingObject[Statistics], BlockingWritable, Generic[T]):
    """`topic.blocking`: `publish`, `subscribe`, `writer`, `close` and `statistics`, for threads."""

    def __init__(self, target: Topic[T], runner: Runner) -> None:
        super().__init__(target, runner)
        self.publish = runner.twin(target.publish)

    def subscribe(
        self, capacity: int | None = None, overflow: Overflow = "wait"
    ) -> BlockingSubscription[T, Any]:
        async def subscribe() -> BlockingSubscription[T, Any]:
            subscription: Subscription[T, Any] = self._target.subscribe(capacity, overflow)
            return subscription.blocking

        return self._runner.call_whole(subscribe)

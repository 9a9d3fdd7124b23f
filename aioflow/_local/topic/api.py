"""`Topic` and `Subscription`: their arguments and their methods."""

from typing import Any, Generic

from aioflow._base import arguments
from aioflow._base.variables import B, T
from aioflow._contract.names import Names
from aioflow._contract.queue import Overflow, check_overflow
from aioflow._contract.statistics import Statistics
from aioflow._contract.writers import Writable
from aioflow._elements.schema import Schema
from aioflow._local.primitive import Primitive
from aioflow._local.queue.api import QueueReader
from aioflow._local.queue.buffers import DequeBuffer
from aioflow._local.topic.rules import (
    DroppingSubscriptionRules,
    Publish,
    SubscriptionRules,
    TopicRules,
)
from aioflow._waiting.nowait_driver import run_now


class Subscription(QueueReader[T, B]):
    """The read side of a FIFO queue that a topic writes to. `Topic.subscribe` makes one.

    Closing it, or leaving its `async with` block, unsubscribes.
    """


class Topic(Primitive[Statistics], Writable, Generic[T]):
    """Gives each published value to every subscription that exists at that moment."""

    _rules: TopicRules

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        names = Names(type(self).__name__, name, shared_name, container)
        self._schema = Schema(names.label, dtypes, shapes)
        super().__init__(TopicRules(names, self._schema))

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
        rules = kind(names, capacity, DequeBuffer(self._schema), overflow=overflow)
        topic.subscribe(rules)
        return Subscription(rules)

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
        if writing.budget and rules.admits():
            writing.budget -= 1
            rules.put(shared)
        else:
            await writing.run(Publish(rules, shared), timeout)

    def publish_nowait(self, value: T) -> None:
        """As `publish`, but raise `WouldBlockError` in place of waiting."""
        run_now(Publish(self._rules, self._frozen(value) if self._schema.typed else value))

    def _frozen(self, value: T) -> Any:
        schema = self._schema
        cells = schema.unpack(schema.own(value))
        return schema.pack(
            [c.read_only(cell) for c, cell in zip(schema.components, cells, strict=True)]
        )

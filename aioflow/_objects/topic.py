"""A topic: its storage's protocol, its methods and its twin. So far only `_memory` keeps one."""

from collections.abc import Mapping
from typing import Any, Generic, Protocol

from aioflow._base import arguments
from aioflow._base.statistics import Statistics
from aioflow._base.variables import T
from aioflow._elements.schema import Schema
from aioflow._objects.blocking import BlockingFront, BlockingWritable, twin
from aioflow._objects.front import Storage, Writable
from aioflow._objects.queue import BlockingSubscription
from aioflow._objects.queue_settings import Overflow
from aioflow._objects.settings import Handling, Settings
from aioflow._waiting.seam import Operation


class TopicSettings(Settings[Handling]):
    def __init__(
        self, kind: str, dtypes: object, shapes: object, options: Mapping[str, object]
    ) -> None:
        super().__init__(kind, Handling, options)
        self.schema = Schema(self.label, dtypes, shapes)
        self.shared |= self.schema.settings()


class TopicStorage(Storage[Statistics], Protocol):
    settings: TopicSettings

    def check(self, value: object) -> object:
        """Check a value, and return what the subscriptions share."""

    def try_publish(self, shared: object) -> bool: ...

    def publish_op(self, shared: object) -> Operation[object]: ...


class TopicFront(Writable[Statistics], Generic[T]):
    _flow_storage: TopicStorage

    async def publish(self, value: T, *, timeout_ms: float | None = None) -> None:
        """Wait until every subscription has room, then give each the value.

        A typed value is copied once, and its arrays are shared read-only.

        Raises:
            ClosedError: The topic is closed.

        Cancellation:
            A call that is cancelled or times out gives the value to none.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        storage, writing = self._flow_storage, self._writing
        shared = storage.check(value)
        if writing.budget and storage.try_publish(shared):
            writing.budget -= 1
        else:
            await writing.run(storage.publish_op(shared), timeout)


class BlockingTopic(BlockingFront[Statistics], BlockingWritable, Generic[T]):
    """`topic.blocking`: `publish`, `subscribe`, `writer`, `close` and `statistics`, for threads."""

    publish = twin(TopicFront[T].publish)

    def subscribe(
        self, capacity: int | None = None, overflow: Overflow = "wait"
    ) -> BlockingSubscription[T, Any]:
        async def subscribe() -> Any:
            return self._target.subscribe(capacity, overflow).blocking

        subscription: BlockingSubscription[T, Any] = self._flow_runner.call_whole(subscribe)
        return subscription

"""A topic, wherever it is kept: its storage's protocol, its methods and its twin."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, Self

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import NotFoundError
from aioflow._base.statistics import Statistics
from aioflow._base.variables import B, T
from aioflow._elements.schema import Schema
from aioflow._objects.blocking import BlockingFront, BlockingWritable, twin
from aioflow._objects.front import Writable, WritableStorage
from aioflow._objects.queue import NO_DELAY, BlockingSubscription, QueueReader, ReaderStorage
from aioflow._objects.queue_settings import Overflow, QueueSettings, SubscriptionOptions
from aioflow._objects.settings import Handling, Settings, require_same
from aioflow._waiting.seam import Operation
from aioflow._workers.blocks import Block, PlainWith


class TopicSettings(Settings[Handling]):
    def __init__(
        self, kind: str, dtypes: object, shapes: object, options: Mapping[str, object]
    ) -> None:
        super().__init__(kind, Handling, options)
        self.schema = Schema(self.label, dtypes, shapes)
        self.shared |= self.schema.settings()


class SubscriptionSettings(QueueSettings):
    def __init__(
        self,
        topic: TopicSettings,
        name: str | None,
        capacity: int | None,
        options: Mapping[str, object],
    ) -> None:
        self.subscription_name = None if name is None else arguments.text("name", name)
        parts = [part for part in (topic.names.name, name) if part is not None]
        naming = {"name": "/".join(parts) if parts else None, "container": topic.names.container}
        super().__init__(
            "Subscription", capacity, None, None, {**options, **naming}, SubscriptionOptions
        )
        self.schema, self.names.is_shared = topic.schema, name is not None

    def require_same_as(self, existing: Mapping[str, Any]) -> None:
        require_same(existing, existing["capacity"], self, what=self.label)


class SubscriptionStorage(ReaderStorage, Protocol):
    async def begin(self) -> None:
        """Hear that its block is entered."""
        return None

    async def end(self, error: BaseException | None) -> None:
        """Hear that its block is left."""

    def close_when_collected(self, front: object) -> None:
        """For one that begins before its block, since Ctrl-C can come in between."""
        return None


class TopicStorage(WritableStorage[Statistics], Protocol):
    settings: TopicSettings

    def check(self, value: object) -> Any:
        """Check a value, and return it in the storage's own form."""

    def try_publish(self, checked: Any) -> bool:
        return False

    def publish_op(self, checked: Any) -> Operation[object]: ...

    def subscribe(self, settings: SubscriptionSettings) -> SubscriptionStorage: ...

    async def unsubscribe(self, name: str) -> bool:
        """Return whether there was such a subscription."""


class SubscriptionFront(QueueReader[T, B]):
    _flow_storage: SubscriptionStorage

    async def __aenter__(self) -> Self:
        await self._flow_storage.begin()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._flow_storage.end(error)


class TopicFront(Writable[Statistics], Generic[T]):
    _flow_storage: TopicStorage

    async def publish(self, value: T, *, timeout_ms: float | None = None) -> None:
        """Wait until every subscription has room, then give each the value.

        A typed value is copied once, and in one process its arrays are shared read-only.

        Raises:
            ClosedError: The topic is closed.

        Cancellation:
            A call that is cancelled or times out gives the value to none.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        storage, writing = self._flow_storage, self._writing
        checked = storage.check(value)
        if writing.budget and storage.try_publish(checked):
            writing.budget -= 1
        else:
            await writing.run(storage.publish_op(checked), timeout)

    def subscribe(
        self,
        capacity: int | None = None,
        overflow: Overflow = "wait",
        *,
        name: str | None = None,
        max_attempts: int | None = None,
        retry_after_ms: float | Sequence[float] = 0,
    ) -> SubscriptionFront[T, Any]:
        """Return a queue of all that is published from now on. Use it in an `async with` block.

        On Redis or SQLite it begins only when that block is entered.

        Args:
            capacity: The most values that it holds, or `None` for no limit.
            overflow: What a publish does when it is full: "wait", "drop_oldest" or "drop_newest".
            name: With a name, it outlives its block and collects values until `unsubscribe`. All
                who give that name share it, and each value goes to one of them.
            max_attempts: After this many failed leases, a value goes to its `dead_letters`.
            retry_after_ms: How long a value stays away after a failed lease, as in `FIFOQueue`.

        Raises:
            InvalidArgumentError: That name exists with other settings.
        """
        options = {
            "overflow": overflow,
            "max_attempts": max_attempts,
            "retry_after_ms": retry_after_ms,
        }
        settings = SubscriptionSettings(self._flow_storage.settings, name, capacity, options)
        return self._wrap_subscription(self._flow_storage.subscribe(settings))

    def _wrap_subscription(self, storage: SubscriptionStorage) -> SubscriptionFront[T, Any]:
        return SubscriptionFront(storage)

    async def unsubscribe(self, name: str) -> None:
        """End a named subscription and its readers, and discard its backlog and dead letters.

        Raises:
            NotFoundError: No subscription has that name.

        Cancellation:
            It happens whole or not at all. In one process it never suspends.
        """
        if not await self._flow_storage.unsubscribe(arguments.text("name", name)):
            label = self._flow_storage.settings.label
            raise NotFoundError(f"{label} has no subscription {brief(name)}")


ORIGINAL_PUBLISH = TopicFront.publish


class BlockingTopic(BlockingFront[Statistics], BlockingWritable, Generic[T]):
    """`topic.blocking`: a twin of each method of `Topic`, for plain threads.

    The arguments, results and errors are the same. Use a plain `with` for its blocks.
    """

    publish = twin(TopicFront[T].publish)
    unsubscribe = twin(TopicFront[T].unsubscribe, waits=False)

    def subscribe(
        self,
        capacity: int | None = None,
        overflow: Overflow = "wait",
        *,
        name: str | None = None,
        max_attempts: int | None = None,
        retry_after_ms: float | Sequence[float] = 0,
    ) -> BlockingSubscription[T, Any]:
        given = {"name": name, "max_attempts": max_attempts, "retry_after_ms": retry_after_ms}
        # An override of `subscribe` may lack the newer arguments.
        is_plain = name is None and max_attempts is None and retry_after_ms is NO_DELAY

        def subscribe(topic: Any) -> object:
            subscription = topic.subscribe(capacity, overflow, **({} if is_plain else given))
            if isinstance(subscription, SubscriptionFront):
                subscription._flow_storage.close_when_collected(subscription)
            return subscription

        return _WatchedSubscription(*self._flow_runner.derive(subscribe))


class _WatchedSubscription(PlainWith, BlockingSubscription[T, Any]):  # type: ignore[misc]
    """Its block ends whatever interrupts it, or it would hold the publishers back for good."""

    def __enter__(self) -> Self:
        runner = self._flow_runner
        if self._block is not None and self._block.is_open:
            return super().__enter__()
        try:
            self._block = Block(runner.current(self._target), runner.call_whole, runner.call_whole)
            self._block.enter()
        except KeyboardInterrupt as interruption:  # in one process, it has begun already
            self._exit_with_no_open_block(interruption)
            raise
        return self

    def _exit_with_no_open_block(self, error: BaseException | None) -> None:
        BlockingSubscription.__exit__(self, error and type(error), error, None)

"""A value goes to every subscription or to none.

Invariants:
- A publisher waits only if it is not first, or if a subscription that makes it wait is full.
- While one waits, each such subscription is in `_full`, and tells of every change.
- Room that is held for woken publishers counts as taken, so `_full` is stale once one has left.
- The subscriptions are closed once the topic is, and no publisher is left.
"""

import weakref
from functools import partial
from typing import Any

from aioflow._base.closing import deleted
from aioflow._base.statistics import Statistics
from aioflow._memory.queue.buffers import SharedElementBuffer
from aioflow._memory.queue.dropping import DroppingQueue
from aioflow._memory.queue.storage import MemoryQueue
from aioflow._memory.storage import MemoryStorage
from aioflow._memory.topic.attachment import (
    AttachedBorrow,
    AttachedDequeue,
    AttachedDequeueMany,
    Attachment,
)
from aioflow._objects.front import Storage, writers_sources
from aioflow._objects.queue import AnyQueue, WrapQueue
from aioflow._objects.topic import (
    SubscriptionSettings,
    SubscriptionStorage,
    TopicSettings,
    TopicStorage,
)
from aioflow._waiting.line import Line, WaitingCall
from aioflow._waiting.rules import Rules, Waiter
from aioflow._waiting.seam import Caller
from aioflow._waiting.tracking import track
from aioflow._workers.errands import in_the_background


class SubscriptionRules(MemoryQueue, SubscriptionStorage):
    settings: SubscriptionSettings
    topic: "TopicRules | None" = None
    _has_block_ended = False
    _finalizer: "weakref.finalize[Any, Any] | None" = None

    def __init__(self, settings: SubscriptionSettings) -> None:
        super().__init__(settings, SharedElementBuffer(settings.schema))
        if settings.subscription_name is not None:
            self.dequeue_type, self.dequeue_many_type = AttachedDequeue, AttachedDequeueMany
            self.borrow_type = AttachedBorrow

    async def end(self, error: BaseException | None) -> None:
        self._has_block_ended = True
        self.close_nowait(True, error)

    def close_when_collected(self, front: object) -> None:
        close = partial(self.close_nowait, True, None)
        self._finalizer = weakref.finalize(front, in_the_background, close)
        self._finalizer.atexit = False

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        letters = super().dead_letters(wrap)
        letters._flow_storage.settings.names.is_shared = self.names.is_shared
        return letters

    def is_over(self) -> bool:
        return self._has_block_ended or super().is_over()

    def serve_watchers(self) -> None:
        super().serve_watchers()
        if self.topic is not None:
            self.topic.review(self)

    def guard(self) -> None:
        if self.topic is not None:
            Rules.guard(self.topic)
        super().guard()

    def after_close(self) -> None:
        if self._finalizer is not None:  # it could swallow a Ctrl-C
            self._finalizer.detach()
        topic, self.topic = self.topic, None
        super().after_close()
        if topic is not None:
            topic.remove(self)


class DroppingSubscriptionRules(SubscriptionRules, DroppingQueue):
    pass


class TopicRules(MemoryStorage[Statistics], TopicStorage):
    settings: TopicSettings
    writers: Line[WaitingCall]

    def __init__(self, settings: TopicSettings) -> None:
        super().__init__(settings, Line(), Line())
        self._schema = settings.schema
        self._subscriptions: dict[SubscriptionRules, None] = {}
        self._named: dict[str, SubscriptionRules] = {}
        self._full: set[SubscriptionRules] = set()
        self._held_when_full = 0
        self._all_were_guarded = False
        """Whether the last `guard` passed for every subscription."""
        self._published = self._handed_over = self._dropped = 0

    def subscribe(self, settings: SubscriptionSettings) -> SubscriptionStorage:
        waits = settings.options["overflow"] == "wait"
        new = (SubscriptionRules if waits else DroppingSubscriptionRules)(settings)
        new.use_lock(self.lock)
        subscription = self.exclusively(self._add_or_find, new)
        if settings.subscription_name is None:
            return subscription
        if subscription is new:
            track(subscription)
        settings.require_same_as(subscription.settings.shared)
        return Attachment(subscription)

    def _add_or_find(self, subscription: SubscriptionRules) -> SubscriptionRules:
        """This takes constant time, unless the topic was last used by another thread."""
        last_thread = self.thread
        super().guard()
        if self.thread != last_thread or not self._all_were_guarded:
            self.guard()
        if (name := subscription.settings.subscription_name) is not None:
            if name in self._named:
                return self._named[name]
            self._named[name] = subscription
        self._subscriptions[subscription] = None
        if self._has_ended():
            self._end(subscription)
        else:
            subscription.topic = self
        return subscription

    async def unsubscribe(self, name: str) -> bool:
        return self.exclusively(self._unsubscribe, name)

    def _unsubscribe(self, name: str) -> bool:
        super().guard()
        if (subscription := self._named.get(name)) is None:
            return False
        subscription.close_in_step(cancel=True, error=None)
        del self._named[name]
        self._subscriptions.pop(subscription, None)
        subscription.discard()
        return True

    def delete(self) -> None:
        self.guard()
        self.writers.fail_all(lambda: deleted(self.label))
        subscriptions, self._subscriptions, self._named = self._subscriptions, {}, {}
        for each in subscriptions:
            each.delete()
        super().delete()

    def reset(self) -> None:
        super().reset()
        for each in list(self._subscriptions):
            each.reset()

    def remove(self, subscription: SubscriptionRules) -> None:
        self._subscriptions.pop(subscription, None)
        self._full.discard(subscription)
        if not self._has_ended():
            self.settle()

    def review(self, subscription: SubscriptionRules) -> None:
        if subscription not in self._full:
            return
        if subscription.room() > self.writers.held:
            self._full.remove(subscription)
            self.settle()
        else:
            self._watch(subscription)

    def _watch(self, subscription: SubscriptionRules) -> None:
        subscription.watched = True
        subscription.stop_fast_reads()

    def guard(self) -> None:
        super().guard()
        self._all_were_guarded = False
        for subscription in self._subscriptions:
            if subscription.thread != self.thread:
                subscription.guard()
        self._all_were_guarded = True

    def check(self, value: object) -> object:
        schema = self._schema
        if not schema.typed:
            return value
        cells = zip(schema.components, schema.unpack(schema.own(value)), strict=True)
        return schema.pack([component.read_only(cell) for component, cell in cells])

    def publish_op(self, shared: object) -> "Publish":
        feeds_its_writer = any(map(self._feeds, writers_sources.get()))
        return (PublishOverCapacity if feeds_its_writer else Publish)(self, shared)

    def _feeds(self, source: Storage[Any]) -> bool:
        queue = source.subscription if isinstance(source, Attachment) else source
        return queue in self._subscriptions

    def try_publish(self, shared: object) -> bool:
        if self.closure.closed:
            raise self.closure.refused_write()
        self.guard()
        held = self.writers.held
        for each in self._subscriptions:
            if each.size + held >= each.fast_write_below and each.room() <= held:
                return False
        if self.writers.waiting:
            return False
        self.put(shared)
        return True

    def put(self, value: Any) -> None:
        self._full.clear()  # or one of them could wake a publisher while the others lack the value
        self._published += 1
        self._handed_over += len(self._subscriptions)
        is_dict = self._schema.named
        for each in self._subscriptions:
            row = value.copy() if is_dict else value
            if each.size < each.fast_write_below:
                each.put(row, True)
            else:
                dropped = each.dropped
                each.put(row)
                self._dropped += each.dropped - dropped

    def serve(self, line: Line[Any]) -> None:
        writers = self.writers
        if writers.held < self._held_when_full:
            self._full.clear()
        while writers.waiting and not self._full:
            self._held_when_full = writers.held
            self._full = {each for each in self._subscriptions if each.room() <= writers.held}
            for each in self._full:
                self._watch(each)
            if not self._full:
                writers.grant(next(iter(writers.waiting)), 1)

    def settle(self) -> None:
        self.serve(self.writers)
        if not self.writers.waiting:
            self._full.clear()
        if self._has_ended():
            for each in self._subscriptions:
                self._end(each)

    def _has_ended(self) -> bool:
        return self.closure.closed and not self.writers.count()

    def _end(self, subscription: SubscriptionRules) -> None:
        subscription.topic = None
        subscription.close_in_step(self.closure.cancelled, self.closure.cause)

    def leftovers(self) -> int:
        return 0  # each subscription answers for its own

    def statistics(self) -> Statistics:
        backlog = max((each.size for each in list(self._subscriptions)), default=0)
        counts = self.counts(backlog, self._published, self._handed_over)
        return Statistics(*counts, dropped=self._dropped)


class Publish(Waiter[None]):
    rules: TopicRules
    can_be_put_off = True

    def __init__(self, rules: TopicRules, value: object) -> None:
        self.rules, self.line, self.value = rules, rules.writers, value

    def call(self) -> str:
        return "publish()"

    def validate(self) -> None:
        if self.rules.closure.closed:
            raise self.rules.closure.refused_write()

    def move(self) -> None:
        self.rules.put(self.value)
        self.rules.settle()


class PublishOverCapacity(Publish):
    def enlist(self, caller: Caller) -> None:
        self.enlist_over_capacity(caller)

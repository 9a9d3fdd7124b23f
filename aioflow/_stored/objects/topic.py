"""The stored topic, and its subscriptions, which use its session."""

import contextlib
import dataclasses
import json
import weakref
from typing import Any

from aioflow._base.errors import BackendError, BrokenError, FlowError, OutOfRangeError
from aioflow._base.statistics import Statistics
from aioflow._objects.front import Storage
from aioflow._objects.queue import AnyQueue, WrapQueue
from aioflow._objects.queue_settings import QueueSettings
from aioflow._objects.topic import (
    SubscriptionSettings,
    SubscriptionStorage,
    TopicFront,
    TopicSettings,
    TopicStorage,
)
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, Request, Verdict
from aioflow._stored.codec.payloads import MAX_PIECES
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.queue import LetterCalls, QueueCalls, letters_settings
from aioflow._stored.objects.reads import GRANT_ITSELF, Borrow, Read
from aioflow._stored.objects.writes import Checked, ElementWrites
from aioflow._stored.states import first_state
from aioflow._waiting.seam import LoanTerms

_NO_SUBSCRIPTION = 0
"""An id that none has. The store answers for it as for one that has ended."""


def _encode_name(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")


class StoredTopic(ElementWrites, StoredObject, TopicStorage):
    settings: TopicSettings
    settings_type, front_type, statistics_type = TopicSettings, TopicFront, Statistics
    write_name, shares_blobs = "publish()", False

    def prepare(self) -> None:
        super().prepare()
        self.parts: weakref.WeakSet[_Part] = weakref.WeakSet()

    def feeds(self, source: Storage[Any]) -> bool:
        return isinstance(source, StoredSubscription) and self.is_same_object(source.topic)

    def check(self, value: object) -> Checked:
        return self._checked(value)

    def publish_op(self, checked: Checked) -> Call:
        return self.enqueue_op(checked)

    def subscribe(self, settings: SubscriptionSettings) -> "StoredSubscription":
        return StoredSubscription(self, settings)

    async def unsubscribe(self, name: str) -> bool:
        request: Request = {"op": "unsubscribe", "subscription_name": _encode_name(name)}
        return bool(await self.change(request))

    def note_closed(self, reason: bytes | bool) -> None:
        was_closed = self.closure.closed
        super().note_closed(reason)
        for part in () if was_closed else list(self.parts):
            part.note_closed(False)  # one that was closed before has no share in the reason


class _Part(QueueCalls):
    """A queue that lives inside a topic."""

    def __init__(self, topic: StoredTopic, settings: QueueSettings) -> None:
        super().__init__(settings, topic.session, topic.types)
        self.topic, topic_front = topic, topic.front()
        self.front = lambda: topic_front
        self.closure.closed = topic.closure.closed
        topic.parts.add(self)

    def prepare(self) -> None:
        """Each value is a piece of its own, with a count of its own."""
        super().prepare()
        self.has_costly_entries = True
        self._rows.most_rows = min(self._rows.most_rows, MAX_PIECES)

    def ran_dry(self, verdict: Verdict) -> None:
        """No tick says whether this part is closed."""
        _, _, counts = verdict.value
        self.closure.closed = self._note_counts(counts).closed

    def require_not_lost(self) -> None:
        """Raise if the store has ended the subscription, having taken this client for dead."""
        raise NotImplementedError

    def error(self, call: Call, verdict: Verdict) -> FlowError:
        if verdict.code is Code.END:
            self.require_not_lost()  # or missed values would pass for the clean end
        error, topics = super().error(call, verdict), self.topic.closure
        if isinstance(error, BrokenError) and error.reason == topics.reason:
            error.__cause__ = error.__cause__ or topics.cause
        return error


class StoredSubscription(_Part, SubscriptionStorage):
    """One handle. An unnamed subscription is a loan, so the store ends it if this client dies."""

    settings: SubscriptionSettings

    def __init__(self, topic: StoredTopic, settings: SubscriptionSettings) -> None:
        super().__init__(topic, settings)
        self._id: int | None = None
        self._loan: Borrow | None = None
        self._is_entered = self._is_detached = False
        self._reads: weakref.WeakSet[Read] = weakref.WeakSet()
        self._letters: AnyQueue | None = None

    # Its block

    async def begin(self) -> None:
        if self._is_entered:
            raise RuntimeError(f"{self.label} is for one block: call subscribe() again")
        self._is_entered = True
        try:
            self._id = await self._subscribe()
        except OutOfRangeError:  # the topic was reset
            self._id = _NO_SUBSCRIPTION
        except BaseException:
            self._is_entered = False
            raise

    async def _subscribe(self) -> int:
        """The grant is its id and its stored settings."""
        topic, name = self.topic, self.settings.subscription_name
        request: Request = {"op": "subscribe", "state": first_state(self.settings)}
        if name is None:
            request["state"]["client_name"] = topic.session.machine.hello["client_name"]
            loan = Borrow(topic, request, GRANT_ITSELF, LoanTerms(is_lease=True))
            loan.what = "subscribe()"
            await topic.driver.run(loan, None)
            self._loan = loan
            return int(loan.value[0])
        request["subscription_name"] = _encode_name(name)
        request["settings"] = json.dumps(self.settings.shared)
        read = Read(topic, "subscribe()", request, GRANT_ITSELF)
        number, existing = await topic.driver.run(read, None)
        self.settings.require_same_as(json.loads(existing))
        return int(number)

    async def end(self, error: BaseException | None) -> None:
        self._detach(error)
        loan, self._loan = self._loan, None
        if loan is not None:
            # The store ends it in any case, and the reads have told of any value that was missed.
            with contextlib.suppress(BackendError):
                await loan.confirm()

    def _detach(self, error: BaseException | None) -> None:
        if not self._is_detached:
            self.closure.reason = self.closure.reason or self.topic.closure.reason
        self.closure.close(True, error)
        self._is_detached = True
        for read in list(self._reads):
            if read.verdict is None:
                read.stop(Verdict(Code.END))

    # Calls

    def address(self, call: Call) -> None:
        call.request["subscription"] = self.require_id()
        if isinstance(call, Read):
            self._reads.add(call)
            if self._is_detached:
                call.request["subscription"] = _NO_SUBSCRIPTION

    def require_id(self) -> int:
        if self._id is None:
            raise RuntimeError(
                f"{self.label} has not begun: on Redis or SQLite, use it inside its `async with` "
                "or `with` block. A forked child must subscribe for itself"
            )
        return self._id

    def require_not_lost(self) -> None:
        if self._loan is not None:
            self.session.require_held(self._loan)

    async def close(self, cancel: bool, error: BaseException | None) -> None:
        if self.settings.subscription_name is None and not self._is_detached:
            await super().close(cancel, error)
            self.closure.closed = True
        else:
            self.session.home.require_home(self.label)
            self._detach(error)

    async def snapshot(self) -> Statistics:
        statistics = await super().snapshot()
        return dataclasses.replace(statistics, closed=statistics.closed or self._is_detached)

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        if self._letters is None:
            self._letters = wrap(_Letters(self))
        return self._letters


class _Letters(LetterCalls, _Part):
    _queue: StoredSubscription

    def __init__(self, subscription: StoredSubscription) -> None:
        super().__init__(subscription.topic, letters_settings(subscription.settings))
        self._queue = subscription

    def address(self, call: Call) -> None:
        call.request["subscription"], call.request["letters"] = self._queue.require_id(), True

    def require_not_lost(self) -> None:
        self._queue.require_not_lost()

    def dead_letters(self, wrap: WrapQueue) -> AnyQueue:
        return self._queue.dead_letters(wrap)  # nothing dies twice

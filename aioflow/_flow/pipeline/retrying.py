"""`retries`, `retry_on` and `retry_after_ms`: whether a failed try is repeated, and when."""

import math
import random
from collections.abc import Iterable
from typing import NamedTuple

from aioflow._base import arguments
from aioflow._base.errors import DeadlineExceededError, InvalidArgumentError
from aioflow._flow.pipeline.failures import raises
from aioflow._flow.pipeline.item import Item
from aioflow._flow.pipeline.steps import CallStep, label_of

_FIRST_BACK_OFF, _LONGEST_BACK_OFF = 0.1, 10.0
_MOST_DOUBLINGS = 10
_jitter = random.Random()  # not the global one, which a user may have seeded


class Decision(NamedTuple):
    """What follows from a failed try. The times are in seconds."""

    is_transient: bool = False
    """Whether `retry_on` accepts the error."""
    servers_wait: float = 0
    """How long nothing should be tried, even if this item never is again."""
    pause: float | None = None
    """Before the item's next try, or None if there is none."""


class Retries:
    def __init__(self, step: CallStep) -> None:
        self._step = step
        self.has_a_policy = bool(step.retries or step.max_workers) or step.retry_after is not None
        """Whether anything can follow from a failure, other than `on_error`."""
        self.failures: dict[Item, int] = {}
        """How many tries have failed, for the unfinished items that have any."""
        self._raises_timeouts = raises(step.on_error, DeadlineExceededError)
        self._may_retry_timeouts = callable(step.retry_on) or issubclass(
            DeadlineExceededError, step.retry_on
        )

    def is_timeout_fatal(self, failures: int) -> bool:
        """Whether a timeout after so many failed tries is sure to end the run."""
        may_be_retried = self._may_retry_timeouts and failures < self._step.retries
        return self._raises_timeouts and not may_be_retried

    def decide(self, item: Item, error: Exception) -> Decision:
        """It raises what the user's functions raise."""
        step = self._step
        if not (
            step.retry_on(error) if callable(step.retry_on) else isinstance(error, step.retry_on)
        ):
            return Decision()
        servers_wait = self._servers_wait(error)
        earlier = self.failures.get(item, 0)
        if earlier >= step.retries:
            return Decision(True, servers_wait or 0)
        self.failures[item] = earlier + 1
        if servers_wait is not None:
            return Decision(True, servers_wait, servers_wait)
        return Decision(
            True, 0, _back_off(earlier) if step.retry_pause is None else step.retry_pause
        )

    def _servers_wait(self, error: Exception) -> float | None:
        if self._step.retry_after is None or (answer := self._step.retry_after(error)) is None:
            return None
        what = f"{label_of(self._step.name)}: what retry_after_ms gave"
        if (milliseconds := arguments.real(what, answer)) <= 0:  # a date may have passed already
            return 0
        if (seconds := arguments.duration(what, milliseconds)) == math.inf:
            raise InvalidArgumentError(f"{what} must be finite; got {arguments.brief(answer)}")
        return seconds

    def allow_no_more(self, item: Item) -> None:
        self.failures[item] = self._step.retries

    def forget(self, items: Iterable[Item]) -> None:
        for item in items:
            self.failures.pop(item, None)


def _back_off(earlier_failures: int) -> float:
    longest = _FIRST_BACK_OFF * 2 ** min(earlier_failures, _MOST_DOUBLINGS)
    return float(min(longest, _LONGEST_BACK_OFF) * _jitter.uniform(0.5, 1))

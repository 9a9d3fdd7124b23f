"""How far an object is closed, and which error each call gets because of that."""

from collections.abc import Callable
from dataclasses import dataclass, field

from aioflow._base.arguments import brief
from aioflow._base.errors import (
    BrokenError,
    ClosedError,
    EnqueueCancelledError,
    FlowError,
    InvalidArgumentError,
    OutOfRangeError,
)

_LONGEST_REASON = 2000
"""In bytes of UTF-8. A store keeps a copy for each dead letter, and sends one with each reply."""


def reason_of(error: BaseException | None) -> str | None:
    """Return the type and text of the error that closed an object, or failed a lease."""
    if error is None:
        return None
    if not isinstance(error, BaseException):
        raise InvalidArgumentError(f"error must be an exception instance; got {brief(error)}")
    try:
        text = str(error)
    except Exception:  # the close must go through, and the error must come out as itself
        text = ""
    reason = f"{type(error).__name__}: {text[:_LONGEST_REASON]}" if text else type(error).__name__
    encoded = reason.encode("utf-8", "backslashreplace")
    if len(encoded) > _LONGEST_REASON:
        encoded = encoded[: _LONGEST_REASON - 3] + b"..."
    return encoded.decode("utf-8", "ignore")


def deleted(label: str) -> BrokenError:
    return BrokenError(f"{label} was deleted", "being deleted")


@dataclass(slots=True)
class Closure:
    label: str
    closed: bool = False
    cancelled: bool = False
    reason: str | None = None
    cause: BaseException | None = None
    watchers: list[Callable[[], None]] = field(default_factory=list)
    """Called after each close, once the object has settled."""

    def close(self, cancel: bool, error: BaseException | None) -> None:
        """Close, or escalate an earlier close. The first error wins."""
        reason = reason_of(error)
        self.closed = True
        self.cancelled = self.cancelled or bool(cancel) or error is not None
        if self.reason is None:
            self.reason, self.cause = reason, error

    def tell_watchers(self) -> None:
        for watcher in self.watchers.copy():
            watcher()

    def refused_write(self) -> FlowError:
        return self._error(ClosedError, "is closed; nothing was written")

    def cancelled_write(self) -> FlowError:
        return self._error(EnqueueCancelledError, "was closed while this write was waiting")

    def broken(self) -> FlowError:
        """Return the error that it was closed with, as calls get it."""
        return self._error(BrokenError, "is closed")

    def ended_read(self, call: str) -> FlowError:
        return self._error(OutOfRangeError, f"is closed and can never satisfy {call}")

    def _error(self, kind: type[FlowError], text: str) -> FlowError:
        if self.reason is None:
            return kind(f"{self.label} {text}")
        error = BrokenError(f"{self.label} was closed by {self.reason}", self.reason)
        error.__cause__ = self.cause
        return error

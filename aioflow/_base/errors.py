"""The errors: one class for each thing a caller can do about it."""


class FlowError(Exception):
    """The base of every aioflow error."""

    enqueued: int = 0
    """Rows that went in before an `enqueue_many` larger than the capacity was cut short."""


class ClosedError(FlowError):
    """A write to a closed object."""


class EnqueueCancelledError(ClosedError):
    """A waiting write was ended by `close(cancel_pending_enqueues=True)`.

    This is a `ClosedError`, and no `asyncio.CancelledError`: a task group would swallow that, and
    the producer would never learn that its data was dropped.
    """


class OutOfRangeError(FlowError):
    """A read that a closed object can never satisfy: the clean end."""


class BrokenError(FlowError):
    """The object was closed with an error. `reason` is that error's type and text, up to 2 kB."""

    def __init__(self, message: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class MemberLostError(BrokenError):
    """A member of a group has failed, died or left, so the round cannot be completed.

    This is a `BrokenError`. Its `rank` says which member is missing.
    """

    def __init__(self, message: str = "", reason: str = "", rank: int = -1) -> None:
        super().__init__(message, reason)
        self.rank = rank


class NotFoundError(FlowError, LookupError):
    """No object has that `shared_name`. This is also a `LookupError`."""


class DeadlineExceededError(FlowError, TimeoutError):
    """`timeout_ms` ran out. This is also a `TimeoutError`."""


class WouldBlockError(FlowError):
    """A `_nowait` call would have to wait."""


class InvalidArgumentError(FlowError, ValueError):
    """A wrong dtype, shape, key, index, count or setting. This is also a `ValueError`."""


class ResourceExhaustedError(FlowError):
    """The value could never fit, however long the call waited."""


class OverloadedError(FlowError):
    """A `Batcher` is full and refuses for now."""


class BackendError(FlowError):
    """The server or file is out of reach, refuses the call, or has lost what it relied on."""


class OutcomeUnknownError(BackendError):
    """A write was sent, and the server or file did not say in time whether it took effect.

    This is a `BackendError`.
    """

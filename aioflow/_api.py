"""Every public name, from the module that defines it."""

from ._barrier import Barrier
from ._batcher import Batcher
from ._broadcast import BroadcastGroup
from ._connect import connect
from ._errors import (
    BackendError,
    BrokenError,
    ClosedError,
    DeadlineExceededError,
    EnqueueCancelledError,
    FlowError,
    InvalidArgumentError,
    OutcomeUnknownError,
    OutOfRangeError,
    OverloadedError,
    ResourceExhaustedError,
    WouldBlockError,
)
from ._expiry import Expired
from ._pipe import pipe
from ._queues import FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue
from ._registry import reset
from ._staging_map import StagingMap

__all__ = [
    "BackendError",
    "Barrier",
    "Batcher",
    "BroadcastGroup",
    "BrokenError",
    "ClosedError",
    "DeadlineExceededError",
    "EnqueueCancelledError",
    "Expired",
    "FIFOQueue",
    "FlowError",
    "InvalidArgumentError",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "OverloadedError",
    "PaddingFIFOQueue",
    "PriorityQueue",
    "RandomShuffleQueue",
    "ResourceExhaustedError",
    "StagingMap",
    "WouldBlockError",
    "connect",
    "pipe",
    "reset",
]

"""Every public name, from the module that defines it."""

from aioflow._base.errors import (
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
from aioflow._connect import connect
from aioflow._flow.batcher.api import Batcher
from aioflow._flow.pipe import pipe
from aioflow._local.barrier.rules import Barrier
from aioflow._local.broadcast.rules import BroadcastGroup
from aioflow._local.expiry import Expired
from aioflow._local.queue.kinds import (
    FIFOQueue,
    PaddingFIFOQueue,
    PriorityQueue,
    RandomShuffleQueue,
)
from aioflow._local.registry import reset
from aioflow._local.staging_map.rules import StagingMap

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

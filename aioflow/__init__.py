"""Batch, join and fan out data in asyncio programs, in one process, on SQLite or on Redis.

A timeout, a cancellation or a close never loses or duplicates data, and never leaves a call
hanging.
"""

import importlib as _importlib
import typing as _typing

__version__ = "0.3.0"

__all__ = [
    "DONE",
    "BackendError",
    "Barrier",
    "Batched",
    "Batcher",
    "BatcherStatistics",
    "BlockingBackend",
    "BlockingBarrier",
    "BlockingBatcher",
    "BlockingBroadcastGroup",
    "BlockingGroupMember",
    "BlockingQueue",
    "BlockingRun",
    "BlockingStagingMap",
    "BlockingSubscription",
    "BlockingTopic",
    "BroadcastGroup",
    "BrokenError",
    "ClosedError",
    "DeadLetter",
    "DeadlineExceededError",
    "Done",
    "EnqueueCancelledError",
    "Expired",
    "FIFOQueue",
    "FlowError",
    "GroupMember",
    "InvalidArgumentError",
    "KeyedStatistics",
    "MapStatistics",
    "MemberLostError",
    "NotFoundError",
    "ObjectInfo",
    "OutOfRangeError",
    "OutcomeUnknownError",
    "OverloadedError",
    "PaddingFIFOQueue",
    "Pipeline",
    "PriorityQueue",
    "RandomShuffleQueue",
    "Report",
    "ResourceExhaustedError",
    "Run",
    "StagingMap",
    "Statistics",
    "StepReport",
    "Subscription",
    "Taken",
    "TakenBatch",
    "Topic",
    "WouldBlockError",
    "batch",
    "connect",
    "merge",
    "pipe",
    "reset",
    "select",
]

if _typing.TYPE_CHECKING:
    from aioflow._api import *  # noqa: F403
else:
    # pytest imports this package for its plugin in every suite, so numpy must load only on use.
    def __getattr__(name):
        if name in ("abc", "metrics", "testing"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f"{__name__}._api"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})

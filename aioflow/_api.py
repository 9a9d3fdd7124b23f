"""Every public name, from the module that defines it. `__init__` loads this on first use."""

from aioflow._base.errors import (
    BackendError as BackendError,
    BrokenError as BrokenError,
    ClosedError as ClosedError,
    DeadlineExceededError as DeadlineExceededError,
    EnqueueCancelledError as EnqueueCancelledError,
    FlowError as FlowError,
    InvalidArgumentError as InvalidArgumentError,
    MemberLostError as MemberLostError,
    NotFoundError as NotFoundError,
    OutcomeUnknownError as OutcomeUnknownError,
    OutOfRangeError as OutOfRangeError,
    OverloadedError as OverloadedError,
    ResourceExhaustedError as ResourceExhaustedError,
    WouldBlockError as WouldBlockError,
)
from aioflow._base.statistics import (
    BatcherStatistics as BatcherStatistics,
    KeyedStatistics as KeyedStatistics,
    MapStatistics as MapStatistics,
    Statistics as Statistics,
)
from aioflow._blocking_backend import BlockingBackend as BlockingBackend
from aioflow._connect import connect as connect
from aioflow._flow.batcher.api import Batcher as Batcher, BlockingBatcher as BlockingBatcher
from aioflow._flow.batcher.decorator import Batched as Batched, batch as batch
from aioflow._flow.batcher.streams import DONE as DONE, Done as Done
from aioflow._flow.merge import merge as merge
from aioflow._flow.pipe import pipe as pipe
from aioflow._flow.pipeline.api import Pipeline as Pipeline
from aioflow._flow.pipeline.report import Report as Report, StepReport as StepReport
from aioflow._flow.pipeline.run import BlockingRun as BlockingRun, Run as Run
from aioflow._flow.select import select as select
from aioflow._memory.barrier.api import Barrier as Barrier
from aioflow._memory.broadcast.api import BroadcastGroup as BroadcastGroup
from aioflow._memory.queue.api import (
    FIFOQueue as FIFOQueue,
    PaddingFIFOQueue as PaddingFIFOQueue,
    PriorityQueue as PriorityQueue,
    RandomShuffleQueue as RandomShuffleQueue,
)
from aioflow._memory.registry import reset as reset
from aioflow._memory.staging_map.api import StagingMap as StagingMap
from aioflow._memory.topic.api import Subscription as Subscription, Topic as Topic
from aioflow._objects.backend import ObjectInfo as ObjectInfo
from aioflow._objects.barrier import (
    BlockingBarrier as BlockingBarrier,
    Taken as Taken,
    TakenBatch as TakenBatch,
)
from aioflow._objects.broadcast import (
    BlockingBroadcastGroup as BlockingBroadcastGroup,
    BlockingGroupMember as BlockingGroupMember,
    GroupMember as GroupMember,
)
from aioflow._objects.expiry import Expired as Expired
from aioflow._objects.queue import (
    BlockingQueue as BlockingQueue,
    BlockingSubscription as BlockingSubscription,
    DeadLetter as DeadLetter,
)
from aioflow._objects.staging_map import BlockingStagingMap as BlockingStagingMap
from aioflow._objects.topic import BlockingTopic as BlockingTopic

# Tracebacks and pickles should name the package, and no module that may move.
for _public in list(globals().values()):
    if callable(_public) and _public.__module__.startswith("aioflow."):
        _public.__module__ = "aioflow"

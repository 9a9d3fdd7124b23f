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
from aioflow._connect import connect as connect
from aioflow._flow.batcher.api import Batcher as Batcher, BlockingBatcher as BlockingBatcher
from aioflow._flow.batcher.decorator import Batched as Batched, batch as batch
from aioflow._flow.batcher.streams import DONE as DONE
from aioflow._flow.pipe import pipe as pipe
from aioflow._flow.pipeline.api import Pipeline as Pipeline
from aioflow._flow.pipeline.report import Report as Report, StepReport as StepReport
from aioflow._flow.pipeline.run import BlockingRun as BlockingRun, Run as Run
from aioflow._flow.select import merge as merge, select as select
from aioflow._memory.barrier.api import Barrier as Barrier, BlockingBarrier as BlockingBarrier
from aioflow._memory.broadcast.api import (
    BlockingBroadcastGroup as BlockingBroadcastGroup,
    BlockingGroupMember as BlockingGroupMember,
    BroadcastGroup as BroadcastGroup,
)
from aioflow._memory.queue.api import (
    BlockingQueue as BlockingQueue,
    BlockingSubscription as BlockingSubscription,
)
from aioflow._memory.queue.kinds import (
    FIFOQueue as FIFOQueue,
    PaddingFIFOQueue as PaddingFIFOQueue,
    PriorityQueue as PriorityQueue,
    RandomShuffleQueue as RandomShuffleQueue,
)
from aioflow._memory.registry import reset as reset
from aioflow._memory.staging_map.api import (
    BlockingStagingMap as BlockingStagingMap,
    StagingMap as StagingMap,
)
from aioflow._memory.topic.api import (
    BlockingTopic as BlockingTopic,
    Subscription as Subscription,
    Topic as Topic,
)
from aioflow._objects.barrier import Taken as Taken, TakenBatch as TakenBatch
from aioflow._objects.blocking_backend import BlockingBackend as BlockingBackend
from aioflow._objects.catalog import ObjectInfo as ObjectInfo
from aioflow._objects.expiry import Expired as Expired
from aioflow._objects.members import GroupMember as GroupMember
from aioflow._objects.queue import DeadLetter as DeadLetter

# Tracebacks and pickles should name the package, and no module that may move.
for _public in list(globals().values()):
    if callable(_public) and _public.__module__.startswith("aioflow."):
        _public.__module__ = "aioflow"

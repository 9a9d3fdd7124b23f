import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from helpers import now

import aioflow
from aioflow import BroadcastGroup, FIFOQueue, InvalidArgumentError, StagingMap

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize(
    "kind", [float, np.int8, np.uint8, np.float16, Fraction, Decimal, np.array]
)
async def test_a_time_of_any_numeric_type_means_its_value(kind):
    q, reports = FIFOQueue(), FIFOQueue()
    with pytest.raises(aioflow.DeadlineExceededError):
        await q.dequeue(timeout_ms=kind(100))
    with pytest.raises(aioflow.DeadlineExceededError):
        await BroadcastGroup(2).recv(0, timeout_seconds=kind(100))
    await q.enqueue(1)
    await q.dequeue_up_to(2, linger_ms=kind(100))
    await StagingMap(ttl_ms=kind(100), on_expire=reports.enqueue_nowait).stage(0, 0)
    await reports
    assert now() == pytest.approx(100.3)


@pytest.mark.parametrize(
    "time",
    [
        np.timedelta64(50_000_000, "ns"),
        np.timedelta64(-1, "ns"),
        np.array(5, "m8[ns]"),
        datetime.timedelta(seconds=1),
        np.True_,
        Decimal("sNaN"),
        -(10**400),
    ],
    ids=lambda time: type(time).__name__,
)
async def test_what_is_no_plain_number_is_no_time(time):
    q = FIFOQueue()
    for call in (
        lambda: q.dequeue(timeout_ms=time),
        lambda: q.dequeue_up_to(1, linger_ms=time),
        lambda: BroadcastGroup(2).recv(0, timeout_seconds=time),
        lambda: StagingMap(ttl_ms=time),
        lambda: aioflow.Batcher(list, max_batch_size=1, linger_ms=time),
        lambda: aioflow.connect(lease_ms=time),
    ):
        with pytest.raises(InvalidArgumentError, match="must be a number"):
            await call()

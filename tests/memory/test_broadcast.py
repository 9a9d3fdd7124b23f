import asyncio

import numpy as np
import pytest
from helpers import ends, now, start

import aioflow
from aioflow import BroadcastGroup, InvalidArgumentError

pytestmark = pytest.mark.virtual_time


async def test_arrays_are_copied_once_and_shared_read_only():
    g, weights, extra = BroadcastGroup(4), np.arange(4.0), object()
    value = {"layers": [weights], "extra": extra}
    hints = ("auto", "nccl", "copy")
    sent, *got = await asyncio.gather(
        g.send(value, 0), *(g.recv(0, communication_hint=hint) for hint in hints)
    )
    weights[:] = -1
    first, second, own = (each["layers"][0] for each in got)
    assert sent is value and got[0]["extra"] is extra and got[0] is not got[1]
    assert first.tolist() == own.tolist() == [0, 1, 2, 3]
    assert np.shares_memory(first, second) and not np.shares_memory(first, own)
    assert own.flags.writeable and not first.flags.writeable


async def test_timeout_says_who_is_missing():
    g = BroadcastGroup(3)
    other = await start(g.recv(0, timeout_seconds=0))
    with pytest.raises(TimeoutError, match="2 of 3 have arrived; the sender is missing"):
        await g.recv(0, timeout_seconds=2)
    with pytest.raises(TimeoutError, match="2 of 3 have arrived; the sender has arrived"):
        await g.send(1, 0, timeout_ms=1000)
    assert now() == 3
    await g.close()
    assert await ends(other)


@pytest.mark.parametrize(
    ("expects", "cause"),
    [({"dtype": ["int8", "int8"]}, "dtype"), ({"shape": [(2,), (1,)]}, "shape")],
)
async def test_mismatch_fails_the_round_late_members_too(expects, cause):
    g, value = BroadcastGroup(3), (np.zeros(2, "int8"), np.float32(1))
    sender = await start(g.send(value, "k"))
    for call in (g.recv("k", **expects), sender, g.recv("k")):
        with pytest.raises(InvalidArgumentError, match=cause):
            await call
    right = {"dtype": ["int8", "float32"], "shape": [(2,), ()]}
    assert len(await asyncio.gather(g.send(value, "k"), g.recv("k", **right), g.recv("k"))) == 3


async def test_last_member_with_zero_timeout_completes_the_round():
    g = BroadcastGroup(2)
    sender = await start(g.send("v", 0))
    assert await g.recv(0, timeout_ms=0) == await sender == "v"
    assert await BroadcastGroup(1).send("v", 0, timeout_ms=0) == "v"


async def test_two_rounds_started_at_once_under_one_key():
    g = BroadcastGroup(2)
    assert await asyncio.gather(g.send(1, 0), g.recv(0), g.send(2, 0), g.recv(0)) == [1, 1, 2, 2]


async def test_plain_close_lets_a_waiting_send_finish():
    g = BroadcastGroup(2)
    sender = await start(g.send("v", 0))
    await g.close()
    with pytest.raises(aioflow.ClosedError):
        await g.send("w", 1)
    assert await g.recv(0) == await sender


async def test_group_key_and_bad_arguments(aioflow_container):
    g = BroadcastGroup(2, 0, container=aioflow_container)
    assert BroadcastGroup(2, group_key=0, container=aioflow_container) is g
    for call, cause in [
        (g.recv(0, communication_hint="mpi"), "communication_hint"),
        (g.recv(0, timeout_seconds=1, timeout_ms=1), "not both"),
        (g.recv(0, timeout_seconds=-1), "timeout_seconds"),
        (g.send(1, []), "not hashable"),
    ]:
        with pytest.raises(InvalidArgumentError, match=cause):
            await call
    assert (await g.statistics()).incomplete == 0

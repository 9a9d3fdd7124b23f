import pytest
from replay import SCENARIOS, replay, settings_of

import aioflow
from aioflow.testing import wait_until_idle

KINDS = {
    "fifo": aioflow.FIFOQueue,
    "padding": aioflow.PaddingFIFOQueue,
    "priority": aioflow.PriorityQueue,
    "barrier": aioflow.Barrier,
    "map": aioflow.StagingMap,
    "ordered_map": aioflow.StagingMap,
    "broadcast": aioflow.BroadcastGroup,
}


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["id"])
async def test_recorded_scenario(scenario):
    await replay(scenario, KINDS[scenario["kind"]](**settings_of(scenario)), wait_until_idle)

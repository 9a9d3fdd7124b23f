"""The recordings of TensorFlow, on each store."""

import pytest
from replay import SCENARIOS
from stored_replay import OPENERS, replay_on

pytestmark = pytest.mark.real_time


@pytest.mark.parametrize(
    "scenario",
    [scenario for scenario in SCENARIOS if scenario["kind"] in (*OPENERS, "broadcast")],
    ids=lambda scenario: scenario["id"],
)
@pytest.mark.mostly_slow(quick_one_in=17)
async def test_recorded_scenario_over_two_clients(scenario, connect_to_store):
    await replay_on([await connect_to_store(), await connect_to_store()], scenario)

"""The released client, running beside today's on the same objects."""

import pytest
from released import released
from replay import SCENARIOS
from test_redis_conformance import OPENERS, replay_on

pytestmark = pytest.mark.real_time
SAMPLE = [each for each in SCENARIOS if each["kind"] in (*OPENERS, "broadcast")][::8]


@pytest.mark.parametrize("scenario", SAMPLE, ids=lambda scenario: scenario["id"])
async def test_recorded_scenario_with_one_client_of_each(
    scenario, connect, shared_server, aioflow_container
):
    async with released().connect(shared_server.url, container=aioflow_container) as old:
        await replay_on([old, await connect()], scenario)

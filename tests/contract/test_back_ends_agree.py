"""The same random calls, in this process and on a store, must show the same after every step.

AIOFLOW_AGREEMENT_SEEDS sets the number of seeds for each kind. `agreement/differences.py` lists
what may differ.
"""

import contextlib
import os

import pytest
from agreement.choosing import CHOOSERS
from agreement.running import compare, shortened
from agreement.steps import CLIENTS

import aioflow

SEEDS = int(os.environ.get("AIOFLOW_AGREEMENT_SEEDS", 12))

pytestmark = pytest.mark.real_time


@pytest.fixture
async def local_clients(aioflow_container):
    async with contextlib.AsyncExitStack() as stack:
        blocks = [aioflow.connect(container=aioflow_container) for _ in CLIENTS]
        yield [await stack.enter_async_context(block) for block in blocks]


@pytest.fixture
async def stored_clients(connect_to_store):
    """However busy the machine is, neither is taken for dead."""
    return [await connect_to_store(lease_ms=600_000) for _ in CLIENTS]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", CHOOSERS)
@pytest.mark.mostly_slow(quick_one_in=13)
async def test_both_back_ends_show_the_same(local_clients, stored_clients, kind, seed):
    chooser = CHOOSERS[kind]
    found = await compare(local_clients, stored_clients, lambda side: chooser(seed, side).steps())
    if found:
        print(f"All the steps of seed {seed}:\n{found}")
        fewest = await shortened(local_clients, stored_clients, found)
        pytest.fail(f"{kind}, seed {seed}: the back ends differ after\n{fewest}", pytrace=False)

import asyncio
import importlib.util
import sys

import pytest
from hypothesis import HealthCheck, settings

from aioflow.testing import VirtualTimeLoop

pytest.register_assert_rewrite("replay")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=4000)
settings.load_profile("seeded")


def eager_loop():
    loop = VirtualTimeLoop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


REAL_LOOPS = {"asyncio": asyncio.new_event_loop}
if importlib.util.find_spec("uvloop"):
    import uvloop

    REAL_LOOPS["uvloop"] = uvloop.new_event_loop


def pytest_asyncio_loop_factories(config, item):
    """Tests run on every loop, unless they are marked as needing virtual or real time."""
    if item.get_closest_marker("virtual_time"):
        return {"virtual": VirtualTimeLoop}
    if item.get_closest_marker("real_time"):
        return {"asyncio": asyncio.new_event_loop}
    if item.get_closest_marker("real_loops"):
        return REAL_LOOPS
    eager = {"eager": eager_loop} if sys.version_info >= (3, 12) else {}
    return {"virtual": VirtualTimeLoop, **REAL_LOOPS, **eager}

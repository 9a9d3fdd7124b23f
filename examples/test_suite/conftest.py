from aioflow.testing import VirtualTimeLoop


def pytest_asyncio_loop_factories(config, item):
    """Run this folder's pytest-asyncio tests in virtual time."""
    return {"virtual": VirtualTimeLoop}

import asyncio
import collections
import contextlib
import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest
from helpers import missing
from hypothesis import HealthCheck, settings
from plans import Journal
from servers import LEASE_MS, Cluster, Server
from sqlite_files import SqliteFile

import aioflow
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
    for marker in item.iter_markers():  # a test's own comes before its module's
        if marker.name == "virtual_time":
            return {"virtual": VirtualTimeLoop}
        if marker.name == "real_time":
            return {"asyncio": asyncio.new_event_loop}
        if marker.name == "real_loops":
            return REAL_LOOPS
    eager = {"eager": eager_loop} if sys.version_info >= (3, 12) else {}
    return {"virtual": VirtualTimeLoop, **REAL_LOOPS, **eager}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each test that is `mostly_slow` keeps a quick case, and not always the same store's."""
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("mostly_slow"):
            tests[item.path, item.originalname].append(item)
    for (_, name), cases in tests.items():
        one_in = min(cases[0].get_closest_marker("mostly_slow").kwargs["quick_one_in"], len(cases))
        for number, case in enumerate(cases, len(name)):
            if number % one_in:
                case.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each `gc.collect()` of a test would walk all the tests


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


def _downloaded(model, weights, variable):
    """The folder of a real model: the one that `variable` names, or else that of `make model`."""
    for name in ("fastapi", "uvicorn", "onnxruntime", "tokenizers", "huggingface_hub"):
        if not importlib.util.find_spec(name):
            missing(f"the `service` extra is not installed (no {name})")
    from huggingface_hub import try_to_load_from_cache

    if named := os.environ.get(variable):
        return Path(named)
    cached = try_to_load_from_cache(model, weights)
    if not isinstance(cached, str):
        missing(f"{model} is not downloaded: run `make model`, or set {variable} to its folder")
    return Path(cached).parents[weights.count("/")]


@pytest.fixture(scope="module")
def model_folder():
    return _downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "AIOFLOW_MODEL")


@pytest.fixture(scope="module")
def language_model_folder():
    return _downloaded("distilbert/distilgpt2", "model.safetensors", "AIOFLOW_LANGUAGE_MODEL")


@pytest.fixture(scope="session")
def shared_server():
    """A real server for the whole run: with AIOFLOW_TEST_CLUSTER, a cluster of three."""
    with (Cluster if os.environ.get("AIOFLOW_TEST_CLUSTER") else Server)() as server:
        yield server


@pytest.fixture
def server():
    """A server of the test's own."""
    # Like "always", "no" writes before it replies, which "everysec" may not do.
    with Server("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture
async def backend(server):
    async with aioflow.connect(server.url, lease_ms=LEASE_MS) as backend:
        yield backend


@pytest.fixture
def patient_reads(monkeypatch):
    """A read that has timed out awaits the store's verdict, however slow the machine is."""
    monkeypatch.setattr("aioflow._stored.client.call.OVERTIME_SECONDS", 60)


@pytest.fixture
def sqlite_file(tmp_path):
    return SqliteFile(tmp_path / "objects.db")


@pytest.fixture(params=["server", "sqlite_file"])
def own_store(request):
    return request.getfixturevalue(request.param)


def _store(request):
    return request.getfixturevalue("shared_server" if request.param == "redis" else "sqlite_file")


@pytest.fixture(params=["redis", "sqlite"])
def store(request):
    """Runs a test on the shared server, and on a file."""
    return _store(request)


@contextlib.asynccontextmanager
async def _clients_of(store, container):
    """Gives a function that opens clients of a fresh container, and checks that reset cleans up."""
    async with contextlib.AsyncExitStack() as stack:

        def client(**settings):
            connection = aioflow.connect(store.url, container=container, **settings)
            return stack.enter_async_context(connection)

        yield client
        await (await client()).reset()
    assert store.keys(f"*{container}*") == []


@pytest.fixture
async def connect(shared_server, aioflow_container):
    async with _clients_of(shared_server, aioflow_container) as client:
        yield client


@pytest.fixture
async def connect_to_store(store, aioflow_container):
    async with _clients_of(store, aioflow_container) as client:
        yield client


@pytest.fixture(params=["in-process", "redis", "sqlite"])
def store_or_none(request):
    return None if request.param == "in-process" else _store(request)


@pytest.fixture
def url(store_or_none):
    """Runs a test on every back end. `here` and `there` are two clients."""
    return store_or_none and store_or_none.url


@pytest.fixture
async def here(url, store_or_none, aioflow_container):
    async with aioflow.connect(url, container=aioflow_container) as backend:
        yield backend
        await backend.reset()
    if url:
        assert store_or_none.keys(f"*{aioflow_container}*") == []


@pytest.fixture
async def there(url, here, aioflow_container):
    async with aioflow.connect(url, container=aioflow_container) as backend:
        yield backend


@pytest.fixture
def both(here, there):
    async def open_(kind, *args, **settings):
        return [await getattr(backend, kind)(*args, **settings) for backend in (here, there)]

    return open_

import asyncio
import contextlib
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import anyio
import pytest
from helpers import cancel, now, start, turns

import aioflow
from aioflow.testing import DeadlockError, assert_no_leaks, run, wait_until_idle

AN_HOUR = """
import asyncio, aioflow, aioflow.testing, pytest

async def an_hour():
    expired, q = [], aioflow.FIFOQueue()
    await aioflow.StagingMap(ttl_ms=3_000_000, on_expire=expired.append).stage("k", 1)
    with pytest.raises(TimeoutError):
        await q.dequeue(timeout_ms=1_800_000)
    await q.enqueue(1)
    async with aioflow.Batcher(list, max_batch_size=2, linger_ms=1_800_000) as batcher:
        assert await batcher.submit(await q) == 1
    assert len(expired) == 1 and asyncio.get_running_loop().time() == 3600

async def stuck():
    await aioflow.FIFOQueue(name="never").dequeue_many(3)
"""
RUNNERS = {
    "pytest-asyncio": """
@pytest.mark.asyncio
async def test_hour(): await an_hour()
@pytest.mark.asyncio
async def test_stuck(): await stuck()
@pytest.mark.asyncio
async def test_after(): await an_hour()
""",
    "anyio": """
@pytest.fixture
def anyio_backend(): return "asyncio", {"loop_factory": aioflow.testing.VirtualTimeLoop}
@pytest.mark.anyio
async def test_hour(): await an_hour()
@pytest.mark.anyio
async def test_stuck(): await stuck()
@pytest.mark.anyio
async def test_after(): await an_hour()
""",
    "run": """
def test_hour(): aioflow.testing.run(an_hour())
def test_stuck(): aioflow.testing.run(stuck())
def test_after(): aioflow.testing.run(an_hour())
""",
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_hour_passes_and_a_deadlock_fails_under_each_runner(pytester, runner):
    pytester.makeconftest(
        "from aioflow.testing import VirtualTimeLoop\n"
        "def pytest_asyncio_loop_factories(config, item): return {'virtual': VirtualTimeLoop}"
    )
    pytester.makepyfile(AN_HOUR + RUNNERS[runner])
    result = pytester.runpytest_subprocess(timeout=60)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*DeadlockError*", "*dequeue_many(3) on FIFOQueue 'never'"])


@pytest.mark.parametrize("keep", [True, False])
def test_deadlock_report_reads_like_a_diagnosis(keep):
    async def produce():
        raise KeyError("the producer's bug")

    async def consume(queue):
        async for _ in queue.batches(4):
            pass

    async def main():
        queue, replies = aioflow.FIFOQueue(name="frames"), aioflow.StagingMap(name="replies")
        await queue.enqueue(1)
        tasks = [asyncio.create_task(consume(queue), name="consumer")]
        tasks.append(asyncio.create_task(anyio.sleep_forever(), name="sleeper"))
        tasks += [asyncio.create_task(produce(), name="producer")] * keep
        await replies

    with pytest.raises(DeadlockError) as caught:
        run(main())
    for fact in [
        "Task 'consumer'",
        "async for _ in queue.batches(4):",
        "dequeue_up_to(4) on FIFOQueue 'frames'",
        "gathered=1",
        "test_testing.py:",
        "await replies",
        "unstage_no_key() on StagingMap 'replies'",
        "Task 'sleeper'",
        "Task 'producer' died",
        "the producer's bug",
    ]:
        assert fact in str(caught.value)


@pytest.mark.virtual_time
@pytest.mark.parametrize("in_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
async def test_clock_stands_still_while_a_worker_thread_runs(in_thread):
    async with asyncio.timeout(5):
        await in_thread(time.sleep, 0.05)
    assert now() == 0


@pytest.mark.virtual_time
async def test_clock_goes_on_while_a_worker_thread_of_another_loop_runs():
    has_started, may_end = threading.Event(), threading.Event()

    def job():
        has_started.set()
        may_end.wait(10)

    other = threading.Thread(target=anyio.run, args=[anyio.to_thread.run_sync, job])
    other.start()
    has_started.wait()
    await asyncio.sleep(60)
    assert other.is_alive()
    may_end.set()
    other.join()


def test_clock_stands_still_for_a_job_behind_one_of_another_loop_that_is_ending():
    has_delivered, may_return = threading.Event(), threading.Event()

    class HoldsItsWorker(asyncio.SelectorEventLoop):
        def call_soon_threadsafe(self, *args, **options):
            handle = super().call_soon_threadsafe(*args, **options)
            has_delivered.set()
            may_return.wait(10)
            return handle

    def other_program():
        with asyncio.Runner(loop_factory=HoldsItsWorker) as runner:
            runner.run(anyio.to_thread.run_sync(int))

    async def main():
        threading.Timer(0.05, may_return.set).start()
        async with asyncio.timeout(5):
            await anyio.to_thread.run_sync(int)
        return now()

    other = threading.Thread(target=other_program)
    other.start()
    has_delivered.wait()
    assert run(main()) == 0
    other.join()


@pytest.mark.virtual_time
async def test_clock_stands_still_whatever_names_a_job_uses():
    def _run_job(loop):
        thread = threading.current_thread()
        name, thread.name = thread.name, loop
        time.sleep(0.05)
        thread.name = name

    async with asyncio.timeout(5):
        await anyio.to_thread.run_sync(_run_job, "loader")
    assert now() == 0


@pytest.mark.virtual_time
async def test_an_open_socket_is_no_deadlock():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        sender = threading.Timer(0.02, theirs.send, [b"x"])
        sender.start()
        assert await asyncio.get_running_loop().sock_recv(ours, 1) == b"x"
        sender.join()


def test_timers_keep_their_order_where_the_real_clock_is_coarse(monkeypatch):
    async def main():
        with pytest.raises(aioflow.DeadlineExceededError):
            await aioflow.FIFOQueue().dequeue(timeout_ms=10)
        first = now()
        async with asyncio.timeout(0.002):
            await asyncio.sleep(0.001)
        return first, now()

    monkeypatch.setattr(time, "get_clock_info", lambda _: SimpleNamespace(resolution=0.0156))
    assert run(main()) == pytest.approx((0.01, 0.011))


def test_runner_that_swallows_a_cancellation_can_clean_up_after_a_deadlock():
    async def main():
        with contextlib.suppress(asyncio.CancelledError):
            await aioflow.FIFOQueue(name="first").dequeue()
        await aioflow.FIFOQueue(name="second").dequeue()

    with pytest.raises(DeadlockError, match="'first'") as caught:
        run(main())
    assert "'second'" not in str(caught.value)


@pytest.mark.virtual_time
async def test_years_pass_too():
    await asyncio.sleep(1e9)
    await asyncio.sleep(1e-9)
    assert now() == pytest.approx(1e9)


async def test_wait_until_idle_outlasts_a_chain_and_another_caller():
    chain, other = asyncio.create_task(turns(50)), asyncio.create_task(wait_until_idle())
    sleeper = asyncio.create_task(asyncio.sleep(100))
    await wait_until_idle()
    assert chain.done() and not sleeper.done()
    await other
    await cancel(sleeper)


async def test_leaks_are_named():
    outside = aioflow.FIFOQueue()
    with pytest.raises(AssertionError) as caught, assert_no_leaks():
        await outside.enqueue(1)
        await aioflow.FIFOQueue(name="unread").enqueue(1)
        await aioflow.Barrier([int, int], name="half").insert(0, "k", 1)
        waiter = await start(aioflow.BroadcastGroup(2, name="lonely").recv(0))
        aioflow.StagingMap(name="clean")
    await cancel(waiter)
    objects = [line.split(":")[0] for line in str(caught.value).splitlines() if line[0] == "<"]
    assert objects == ["<FIFOQueue 'unread'", "<Barrier 'half'", "<BroadcastGroup 'lonely'"]


def test_plugin_shows_a_failing_tests_objects_and_resets_containers(pytester):
    pytester.makepyfile("""
        import asyncio, aioflow, aioflow.testing, pytest
        shared = []

        @pytest.mark.asyncio
        async def test_fails(aioflow_container):
            shared.append(aioflow.Barrier([int], shared_name="s", container=aioflow_container))
            q = aioflow.FIFOQueue(name="jobs")
            async def worker():
                await q.dequeue_many(2)
            task = asyncio.create_task(worker(), name="worker")
            await aioflow.testing.wait_until_idle()
            assert task.done()

        def test_container_was_reset():
            assert shared[0].statistics_nowait().closed
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*- aioflow objects -*",
            "<FIFOQueue 'jobs': *waiting_readers=1*",
            "  dequeue_many(2) waits in task 'worker'",
            "*await q.dequeue_many(2)",
        ]
    )


def test_plugin_changes_nothing_in_a_suite_without_aioflow(pytester):
    pytester.makepyfile("""
        import sys
        def test_loads_nothing(): assert "numpy" not in sys.modules
        def test_fails(): assert 1 == 2
    """)
    on, off = (pytester.runpytest_subprocess("-q", *args) for args in ([], ["-p", "no:aioflow"]))
    on.assert_outcomes(passed=1, failed=1)
    assert on.outlines[:-1] == off.outlines[:-1]


def test_testing_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; import aioflow.testing"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_plugin_needs_nothing_that_pytest_6_lacks(pytester):
    pytester.makepyfile(
        as_in_pytest_6="import pytest; del pytest.StashKey, pytest.Stash",
        test_it="""
        import aioflow

        queue = aioflow.FIFOQueue(name="orders")

        def test_fails(aioflow_container):
            assert False
        """,
    )
    pytester.makeini("[pytest]\naddopts = --disable-plugin-autoload")
    plugins = "-p", "as_in_pytest_6", "-p", "aioflow._pytest_plugin"
    result = pytester.runpytest_subprocess(*plugins, timeout=60)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*aioflow objects*", "*FIFOQueue 'orders'*"])

"""Pipelines with real threads, child processes and signals."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from helpers import until

import aioflow
from aioflow import Pipeline

pytestmark = pytest.mark.real_time


@contextlib.contextmanager
def nothing_left_behind():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before and not multiprocessing.active_children()


def test_a_dead_or_stuck_process_costs_one_item():
    def work(item):
        if item == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(99 if item == "hang" else 0)
        return item, os.getpid()

    errors = {}
    options = {"timeout_ms": 1000, "on_error": errors.__setitem__, "executor": "process"}
    with nothing_left_behind():
        results = dict(Pipeline(["a", "die", "b", "hang", "c"]).map(work, workers=2, **options))
    assert list(results) == [*"abc"] and os.getpid() not in results.values()
    assert type(errors["die"]).__name__ == "TerminatedWorkerError"
    assert isinstance(errors["hang"], aioflow.DeadlineExceededError)


@pytest.mark.parametrize("executor", [None, "process"])
def test_a_break_or_a_failure_leaves_nothing(executor):
    pipeline = Pipeline(iter(range(10**9))).flat_map(
        lambda n: (1 // (n - 40) for _ in "ab"), workers=2, executor=executor
    )
    with nothing_left_behind():
        for _ in pipeline:
            break
    with nothing_left_behind(), pytest.raises(ZeroDivisionError, match="on the item 40"):
        list(pipeline)


def test_a_function_that_the_child_cannot_load_is_not_skipped():
    class Unloadable:
        def __call__(self, item):
            return item

        def __reduce__(self):
            return int, ("x",)

    with pytest.raises(aioflow.InvalidArgumentError, match=r"step 'Unloadable': .* cannot be sent"):
        list(Pipeline([1]).map(Unloadable(), executor="process", on_error="skip"))


def test_a_thread_that_timed_out_is_replaced():
    never = threading.Event()
    pipeline = Pipeline([None, 0]).map(never.wait, timeout_ms=500, on_error="skip")
    assert list(pipeline) == [False]
    never.set()


@contextlib.contextmanager
def program(source, *args):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-u", "-c", source, *args]
    with subprocess.Popen(command, start_new_session=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


BUSY = """
import os, signal, sys, time, aioflow
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
def work(n):
    print(os.getpid(), flush=True)
    time.sleep(99)
for _ in aioflow.Pipeline(range(99)).map(work, executor=sys.argv[1] or None):
    pass
"""


@pytest.mark.parametrize(
    ("executor", "how"), [("", signal.SIGINT), ("process", signal.SIGINT), ("process", 9)]
)
def test_no_worker_outlives_a_signal(executor, how):
    with program(BUSY, executor) as child:
        child.stdout.readline()
        (os.killpg if how == signal.SIGINT else os.kill)(child.pid, how)
        _, errors = child.communicate(timeout=20)  # a worker would keep the pipes open
    assert child.returncode == -how
    assert errors.count("Traceback") == (how == signal.SIGINT)


UNNOTICED = """
import _thread, signal, time, aioflow
signal.signal(signal.SIGINT, signal.default_int_handler)
def work(_):
    time.sleep(0.2)
    _thread.interrupt_main()  # as a signal that came just before the wait, this wakes nobody
    time.sleep(99)
list(aioflow.Pipeline([1]).map(work))
"""


def test_a_ctrl_c_that_does_not_end_the_wait_is_still_noticed():
    with program(UNNOTICED) as child:
        assert "KeyboardInterrupt" in child.communicate(timeout=30)[1]


def test_an_unfinished_iterator_does_not_hold_up_the_exit():
    source = "import aioflow; items = iter(aioflow.Pipeline(range(99)).map(str)); next(items)"
    with program(source) as child:
        assert child.communicate(timeout=20) == ("", "")


WORKER = """
import asyncio, signal, sys, aioflow
async def work(batch):
    await asyncio.sleep(0.01)
    if 150 in batch:
        raise KeyError("poison")
    return batch
async def main():
    async with aioflow.connect(sys.argv[1], container=sys.argv[2], lease_ms=1000) as backend:
        jobs = await backend.fifo_queue("jobs", 10, max_attempts=4)
        results = await backend.fifo_queue("results")
        async with aioflow.Pipeline(jobs).batch(16).map(work, on_error="release").open() as run:
            signal.signal(signal.SIGTERM, lambda *_: run.drain())
            print("ready")
            async for batch in run:
                await results.enqueue_many(batch)
asyncio.run(main())
"""


async def test_workers_on_redis_through_kill_and_drain(connect, shared_server, aioflow_container):
    backend = await connect(lease_ms=1000)
    jobs = await backend.fifo_queue("jobs", 10, max_attempts=4)
    results = await backend.fifo_queue("results")
    with contextlib.ExitStack() as stack:

        async def worker():
            child = stack.enter_context(program(WORKER, shared_server.url, aioflow_container))
            await asyncio.to_thread(child.stdout.readline)
            return child

        killed, drained = await worker(), await worker()
        await until(jobs, waiting_readers=2)
        for n in range(100):
            await jobs.enqueue(n)
        killed.kill()
        drained.terminate()
        survivors = await worker(), await worker()
        await jobs.enqueue_many(range(100, 200))
        await jobs.close()
        for child in (drained, *survivors):
            assert await asyncio.to_thread(child.communicate, timeout=60) == ("", "")
            assert child.returncode == 0
    await results.close()
    assert {n async for n in results} == set(range(200)) - {150}
    assert [letter.value async for letter in jobs.dead_letters] == [150]

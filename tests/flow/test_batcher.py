import asyncio
import contextlib
import contextvars
import signal
import subprocess
import sys
import threading

import anyio
import numpy as np
import pytest
from helpers import FrozenError, cancel, now, start

import aioflow
from aioflow import Batcher
from aioflow.testing import assert_no_leaks, run

pytestmark = pytest.mark.virtual_time


class Model:
    """Takes a second per batch, and doubles its rows."""

    def __init__(self):
        self.batches = []

    async def __call__(self, batch):
        self.batches.append(list(batch))
        await asyncio.sleep(1)
        return [1 // (value >= 0) * 2 * value for value in batch]


async def submit_all(batcher, values):
    return await asyncio.gather(*map(batcher.submit, values), return_exceptions=True)


async def test_caller_cancelled_while_its_batch_runs_harms_nobody():
    async with Batcher(Model(), max_batch_size=8) as batcher:
        calls = [asyncio.create_task(batcher.submit(i)) for i in range(10)]
        await asyncio.sleep(0.5)
        await cancel(calls.pop(3))
        assert await asyncio.gather(*calls) == [2 * i for i in range(10) if i != 3]
        stats = await batcher.statistics()
    assert (stats.batches, stats.mean_batch_size, stats.total_in, stats.total_out) == (2, 5, 10, 9)


async def test_callers_that_leave_are_never_computed_and_free_their_places():
    model = Model()
    with assert_no_leaks():
        async with Batcher(model, max_batch_size=8, capacity=16, reject_when_full=True) as batcher:
            running = await start(batcher.submit(0))
            waiting = [await start(batcher.submit(1)) for _ in range(16)]
            with pytest.raises(aioflow.OverloadedError):
                await batcher.submit(2)
            await cancel(*waiting)
            assert (await batcher.submit(3), await running) == (6, 0)
    assert (model.batches, batcher.statistics_nowait().rejected) == ([[0], [3]], 1)


async def test_back_pressure_and_a_deadline_that_covers_both_waits():
    async with Batcher(Model(), max_batch_size=1, capacity=1) as batcher:
        calls = [await start(batcher.submit(i)) for i in range(2)]
        late = await start(batcher.submit(2, timeout_ms=1500))
        assert (await batcher.statistics()).waiting_writers == 1
        with pytest.raises(aioflow.DeadlineExceededError):
            await late
        assert now() == 1.5
    assert [call.result() for call in calls] == [0, 2]


@pytest.mark.parametrize(("isolate", "errors"), [(True, 1), (False, 8)])
async def test_one_bad_input_in_eight(isolate, errors):
    async with Batcher(Model(), max_batch_size=8, isolate_errors=isolate) as batcher:
        results = await submit_all(batcher, [0, 1, 2, -1, 4, 5, 6, 7])
        assert sum(isinstance(result, ZeroDivisionError) for result in results) == errors
        assert not isolate or results[4:] == [8, 10, 12, 14]
        assert await batcher.submit(1) == 2


async def test_linger_counts_from_the_oldest_request_that_is_still_there():
    model = Model()
    async with Batcher(model, max_batch_size=8, linger_ms=3000) as batcher:
        leaver = await start(batcher.submit(0))
        await asyncio.sleep(2)
        stayer = await start(batcher.submit(1))
        await cancel(leaver)
        await asyncio.sleep(3.5)  # its batch runs from 5 to 6
        await batcher.submit(2)
        assert (now(), stayer.result(), model.batches) == (9.5, 2, [[1], [2]])


async def test_concurrency_and_a_draining_exit():
    async with Batcher(Model(), max_batch_size=2, concurrency=3, linger_ms=1e6) as batcher:
        calls = await start(submit_all(batcher, range(11)))
    assert (now(), await calls) == (2, [2 * i for i in range(11)])
    with pytest.raises(aioflow.ClosedError):
        await batcher.submit(1)


@pytest.mark.parametrize("how", ["raises", "cancelled while draining"])
async def test_any_other_exit_fails_what_was_accepted(how):
    calls = []

    async def owner():
        async with Batcher(Model(), max_batch_size=1, capacity=1) as batcher:
            calls.extend([await start(batcher.submit(i)) for i in range(3)])
            if how == "raises":
                raise KeyError

    task = asyncio.create_task(owner())
    await asyncio.sleep(0.5)
    task.cancel()
    await asyncio.wait([task])
    assert isinstance(task.exception(), KeyError) if how == "raises" else task.cancelled()
    assert [type(call.exception()) for call in calls] == [aioflow.BrokenError] * 3
    assert len(asyncio.all_tasks()) == 1


async def test_plain_function_gets_padded_batches_in_a_thread():
    def fn(batch):
        assert threading.current_thread() is not threading.main_thread()
        return {"padded": batch, "rest": (batch.sum(1), [KeyError(), "b", "c"])}

    async with Batcher(fn, max_batch_size=3, dtypes="int32", shapes=[None]) as batcher:
        first, bad, second, _ = await submit_all(batcher, [[1], [0.5], [2, 3], [4, 5, 6]])
    assert isinstance(first, KeyError) and isinstance(bad, aioflow.InvalidArgumentError)
    assert (second["padded"].tolist(), second["rest"]) == ([2, 3, 0], (5, "b"))
    assert second["padded"].base is None


@pytest.mark.parametrize("output", [[1], None, np.zeros(3), np.float32(1), ([1, 2], [1]), ()])
async def test_miscount_fails_that_batch(output):
    async with Batcher(lambda _: output, max_batch_size=2) as batcher:
        for result in await submit_all(batcher, [1, 2]):
            assert isinstance(result, aioflow.InvalidArgumentError)


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("error", [StopIteration, asyncio.CancelledError])
async def test_control_flow_errors_of_fn_arrive_as_runtime_errors(error, plain):
    def fn(_):
        raise error

    async def async_fn(batch):
        fn(batch)

    chosen = fn if plain else async_fn
    async with Batcher(chosen, max_batch_size=1) as batcher:
        for call in (batcher.submit(1), batcher.submit(2), aioflow.pipe([1], chosen)):
            with pytest.raises(RuntimeError) as caught:
                await call
            assert isinstance(caught.value.__cause__, error)


async def test_callers_context_does_not_reach_fn():
    user = contextvars.ContextVar("user", default=None)
    user.set("secret")
    async with Batcher(lambda _: [user.get()], max_batch_size=1) as batcher:
        assert await batcher.submit(0) is None


def test_made_at_import_and_entered_under_two_loops():
    batcher = Batcher(lambda batch: batch, max_batch_size=2)

    async def main():
        with pytest.raises(aioflow.ClosedError):
            await batcher.submit(1)
        async with batcher:
            return await batcher.submit(1)

    assert run(main()) == asyncio.run(main()) == 1


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("how", ["raise", "timeout", "anyio", "cancel"])
async def test_what_leaves_a_used_block_is_itself(how, busy):
    error, calls = FrozenError(1), []

    async def owner():
        with anyio.fail_after(1.5) if how == "anyio" else contextlib.nullcontext():
            async with (
                asyncio.timeout(1.5 if how == "timeout" else None),
                Batcher(Model(), max_batch_size=1) as batcher,
            ):
                await batcher.submit(1)
                calls.extend([await start(batcher.submit(2)) for _ in range(2 * busy)])
                if how == "raise":
                    raise error
                await asyncio.Event().wait()

    task = asyncio.create_task(owner())
    await asyncio.sleep(1.7)
    task.cancel()
    await asyncio.wait([task])
    if how == "cancel":
        assert task.cancelled()
    else:
        assert (
            task.exception() is error if how == "raise" else type(task.exception()) is TimeoutError
        )
    assert [type(call.exception()) for call in calls] == [aioflow.BrokenError] * 2 * busy
    assert len(asyncio.all_tasks()) == 1


def test_ctrl_c_comes_out_as_itself():
    program = """
import asyncio, signal, aioflow
async def main():
    async with aioflow.Batcher(list, max_batch_size=2) as batcher:
        await batcher.submit(1)
        signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(60)
signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == -signal.SIGINT
    assert result.stderr.endswith("KeyboardInterrupt\n") and "Group" not in result.stderr


async def leaves_its_task_cancelling(step):
    """On Python 3.11, a failed task group never takes back its request to cancel its parent."""

    async def fail():
        raise KeyError

    if step == 0:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail())
    elif step == 1:
        future = asyncio.Future()
        future.cancel()
        await future


async def test_fn_that_awaits_a_cancelled_future_fails_its_batch_alone():
    async def fn(batch):
        await leaves_its_task_cancelling(batch[0])
        return batch

    async with Batcher(fn, max_batch_size=1) as batcher:
        group, cancelled, fine = await submit_all(batcher, range(3))
    assert (type(group), type(cancelled), fine) == (ExceptionGroup, RuntimeError, 2)

    async def both(_):
        with contextlib.suppress(ExceptionGroup):
            await leaves_its_task_cancelling(0)
        await leaves_its_task_cancelling(1)

    with pytest.raises(RuntimeError, match="fn raised CancelledError"):
        await aioflow.pipe([1], both)


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_idle_batcher_takes_a_whole_batch_for_each_worker_besides_its_capacity(concurrency):
    model, settings = Model(), {"capacity": 4, "reject_when_full": True}
    async with Batcher(model, max_batch_size=32, concurrency=concurrency, **settings) as batcher:
        for _ in range(2):
            results = await submit_all(batcher, range(32 * concurrency + 5))
            assert [type(each) for each in results[-2:]] == [int, aioflow.OverloadedError]
    assert list(map(len, model.batches)) == ([32] * concurrency + [4]) * 2

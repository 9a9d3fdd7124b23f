"""Thread-safe objects, and their blocking calls."""

import asyncio
import collections
import contextlib
import functools
import inspect
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from inspect import Parameter

import pytest

import aioflow
from aioflow import Barrier, Batcher, BroadcastGroup, FIFOQueue, StagingMap, Topic
from aioflow.testing import wait_until_idle

pytestmark = pytest.mark.real_time


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def until(x, **wanted):
    deadline = time.monotonic() + 30
    while not wanted.items() <= vars(x.statistics_nowait()).items():
        assert time.monotonic() < deadline, x
        time.sleep(0.001)


def run_program(source):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", inspect.cleandoc(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


EVERY = [
    lambda **flag: FIFOQueue(**flag),
    lambda **flag: aioflow.PaddingFIFOQueue(None, "int8", [None], **flag),
    lambda **flag: aioflow.PriorityQueue(**flag),
    lambda **flag: aioflow.RandomShuffleQueue(**flag),
    lambda **flag: FIFOQueue(**flag).dead_letters,
    lambda **flag: Barrier([int], **flag),
    lambda **flag: StagingMap(**flag),
    lambda **flag: BroadcastGroup(2, **flag),
    lambda **flag: Topic(**flag),
    lambda **flag: Topic(**flag).subscribe(),
]


def takes_the_same_arguments(twin, method):
    """`functools.wraps` gives any wrapper its method's signature, so look at each layer's own."""

    def parameters(function):
        own = inspect.signature(function, follow_wrapped=False).parameters.values()
        return [(each.name, each.kind, each.default) for each in own]

    passes_all_on = [Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]
    while hasattr(twin, "__wrapped__"):
        own = parameters(twin)
        if own != parameters(method) and [kind for _, kind, _ in own] != passes_all_on:
            return False
        twin = twin.__wrapped__
    return twin.__name__ == method.__name__ and parameters(twin) == parameters(method)


def test_a_twin_that_differs_is_noticed():
    dequeue = FIFOQueue.dequeue
    assert not takes_the_same_arguments(functools.wraps(dequeue)(lambda self: None), dequeue)
    assert not takes_the_same_arguments(aioflow.BlockingQueue.size, FIFOQueue.is_closed)


def assert_has_a_twin_of_each_method(blocking, cls, also=()):
    methods = [*inspect.getmembers(cls, inspect.isfunction), *also]
    wanted = {n: each for n, each in methods if not (n.startswith("_") or n.endswith("_nowait"))}
    twins = dict(inspect.getmembers(blocking, inspect.isfunction))
    assert {name for name in twins if not name.startswith("_")} == wanted.keys()
    for name, method in wanted.items():
        assert takes_the_same_arguments(twins[name], method), name


@pytest.mark.parametrize("make", EVERY)
def test_every_method_has_a_twin_and_needs_the_flag(make):
    x = make(thread_safe=True)
    assert_has_a_twin_of_each_method(type(x.blocking), type(x))
    with pytest.raises(RuntimeError, match="thread_safe=True"):
        _ = make().blocking


def test_a_members_methods_have_twins():
    of_its_group = [(name, getattr(aioflow.BroadcastGroup, name)) for name in ("send", "recv")]
    assert_has_a_twin_of_each_method(aioflow.BlockingGroupMember, aioflow.GroupMember, of_its_group)


def test_lingering_expiry_and_retries_need_no_loop():
    q = FIFOQueue(max_attempts=2, retry_after_ms=5, thread_safe=True).blocking
    q.enqueue(1)
    for _ in range(2):
        with contextlib.suppress(KeyError), q.lease():
            raise KeyError
    assert q.dead_letters.dequeue_up_to(2, linger_ms=5) == [(1, 2, "KeyError")]
    StagingMap(ttl_ms=5, on_expire=q.enqueue, thread_safe=True).blocking.stage("k", 1)
    assert q.dequeue() == aioflow.Expired("k", {0: 1}, ())
    with pytest.raises(aioflow.DeadlineExceededError):
        q.dequeue(timeout_ms=5)
    q.join()


def test_callbacks_run_outside_the_lock(pool):
    def from_another_thread(_):
        seen.append(pool.submit(m.statistics_nowait).result(10).closed)
        return 1

    seen = []
    m = StagingMap(
        [object] * 2, sizeof=from_another_thread, on_expire=from_another_thread, thread_safe=True
    )
    m.blocking.stage("k", [None], indices=[0])
    m.blocking.close(cancel_pending_enqueues=True)
    assert seen == [False, True]


def test_threads_and_loops_wait_in_one_line(pool):
    q, readers = FIFOQueue(thread_safe=True), []

    async def by_select():
        return (await aioflow.select(FIFOQueue(), q))[1]

    for read in [
        q.blocking.dequeue,
        lambda: asyncio.run(q.dequeue()),
        lambda: asyncio.run(by_select()),
    ] * 2:
        readers.append(pool.submit(read))
        until(q, waiting_readers=len(readers))
    for number, reader in enumerate(readers):
        q.enqueue_nowait(number)
        assert reader.result(10) == number


def test_blocks_writers_and_broadcasts(pool):
    q, g = FIFOQueue(2, thread_safe=True), BroadcastGroup(3, thread_safe=True)

    def produce(rows):
        with q.blocking.writer(of=2) as same:
            same.enqueue_many(rows)

    writers = [pool.submit(produce, rows) for rows in (range(9), range(9, 14))]
    assert sorted(row for batch in q.blocking.batches(4) for row in batch) == list(range(14))
    receivers = [pool.submit(g.blocking.recv, 0), pool.submit(asyncio.run, g.recv(0))]
    assert [g.blocking.send("v", 0), *(each.result() for each in receivers + writers)] == [
        *"vvv",
        None,
        None,
    ]
    reader = pool.submit(list, (b := Barrier([int], thread_safe=True)).blocking)
    with pytest.raises(KeyError), b.blocking:
        raise KeyError
    assert isinstance(reader.exception(), aioflow.BrokenError)


async def test_a_blocking_wait_on_a_running_loop_is_refused_and_changes_nothing():
    q = FIFOQueue(1, thread_safe=True)
    q.blocking.enqueue(1)
    for call in (
        lambda: q.blocking.enqueue(2),
        lambda: q.blocking.dequeue_many(2),
        q.blocking.join,
    ):
        with pytest.raises(RuntimeError, match="await"):
            call()
    with pytest.raises(aioflow.DeadlineExceededError):
        q.blocking.enqueue(2, timeout_ms=0)
    assert q.blocking.dequeue() == 1 and q.statistics_nowait().total_in == 1
    with aioflow.connect() as backend, Batcher(list, max_batch_size=1) as batcher:  # a notebook
        with pytest.raises(aioflow.DeadlineExceededError):
            backend.fifo_queue("in a notebook").dequeue(timeout_ms=1)
        assert batcher.submit(1) == 1
        backend.reset()


def test_a_waiter_whose_loop_has_closed_is_dropped():
    q, loop = FIFOQueue(thread_safe=True), asyncio.new_event_loop()
    reader = loop.create_task(q.dequeue())
    loop.run_until_complete(wait_until_idle())
    loop.set_exception_handler(lambda *_: None)
    loop.close()
    q.blocking.enqueue(1)
    assert q.blocking.dequeue(timeout_ms=0) == 1 and not reader.done()


def test_ctrl_c_leaves_no_waiter_and_the_process_exits_whatever_waits():
    assert run_program("""
        import os, signal, threading, time, aioflow
        signal.signal(signal.SIGINT, signal.default_int_handler)
        q, stuck = aioflow.FIFOQueue(1, thread_safe=True), threading.Event()
        q.enqueue_nowait("kept")
        batcher = aioflow.Batcher(lambda _: stuck.wait(), max_batch_size=1)
        submit = batcher.__enter__().submit
        for x, call in (q, q.blocking.enqueue), (q, q.blocking.dequeue_many), (batcher, submit):
            def waiters():
                stats = x.statistics_nowait()
                return stats.waiting_readers + stats.waiting_writers
            def interrupt():
                while not waiters():
                    time.sleep(0.001)
                time.sleep(0.05)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            threading.Thread(target=interrupt).start()
            try:
                call(2)
            except KeyboardInterrupt:
                print(waiters())
        aioflow.StagingMap(ttl_ms=1e9, thread_safe=True).stage_nowait(1, 1)
        print(q.blocking.dequeue())
    """) == ["0", "0", "0", "kept"]


def test_a_forked_child_has_timers_and_none_of_its_parents_waiters():
    assert run_program("""
        import os, threading, time, aioflow
        q = aioflow.FIFOQueue(thread_safe=True)
        m = aioflow.StagingMap(ttl_ms=300, on_expire=q.enqueue_nowait, thread_safe=True)
        threading.Thread(target=q.blocking.dequeue, daemon=True).start()
        while not q.statistics_nowait().waiting_readers:
            time.sleep(0.001)
        m.stage_nowait("expired", 1)
        if not os.fork():
            print(q.blocking.dequeue(timeout_ms=10_000).key, flush=True)
            os._exit(0)
        os.wait()
    """) == ["expired"]


def test_a_child_that_was_forked_under_a_running_loop_uses_its_own():
    assert run_program("""
        import asyncio, multiprocessing, aioflow
        q = aioflow.FIFOQueue()

        @aioflow.batch(max_batch_size=2)
        async def double(rows):
            return [2 * row for row in rows]

        async def use(number):
            asyncio.get_running_loop().call_soon(q.enqueue_nowait, number)
            print(await double(await q), flush=True)

        async def main():
            await use(1)
            child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(use(2)))
            child.start()
            child.join()

        asyncio.run(main())
    """) == ["2", "4"]


async def test_batcher_for_threads(pool):
    sizes = []

    def double(batch):
        sizes.append(len(batch))
        return [1 // (row >= 0) * 2 * row for row in batch]

    batcher = Batcher(double, max_batch_size=4, linger_ms=1e6)
    with batcher as blocking:
        assert list(pool.map(blocking.submit, range(4))) == [0, 2, 4, 6]
        failing = pool.submit(blocking.submit, -1)
        until(batcher, size=1)
    assert isinstance(failing.exception(), ZeroDivisionError) and sizes == [4, 1]
    async with batcher:
        with pytest.raises(RuntimeError, match="await"):
            batcher.blocking.submit(1)
        calls = [asyncio.to_thread(batcher.blocking.submit, 1), *map(batcher.submit, (2, 3, 4))]
        assert await asyncio.gather(*calls) == [2, 4, 6, 8]
    for late in (blocking, batcher.blocking):
        with pytest.raises(aioflow.ClosedError, match="inside its `with`"):
            late.submit(1)
    assert not [each for each in threading.enumerate() if "Batcher" in each.name]


def storm_kinds():
    def queue():
        return FIFOQueue(3, thread_safe=True), lambda x, n, **t: x.enqueue(n, **t), "dequeue", None

    def barrier():
        x = Barrier([int], capacity=3, thread_safe=True)
        return x, lambda x, n, **t: x.insert(0, n, n, **t), "take", 1

    def staging():
        x = StagingMap(capacity=3, thread_safe=True)
        return x, lambda x, n, **t: x.stage(n, n, **t), "unstage_no_key", 0

    def topic():
        return Topic(thread_safe=True), lambda x, n, **t: x.publish(n, **t), "dequeue", None

    return [queue, barrier, staging, topic]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", storm_kinds())
def test_a_storm_of_threads_and_loops_loses_and_duplicates_nothing(kind, seed, pool, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    sink, write, read, field = kind()
    source = sink.subscribe(3) if isinstance(sink, Topic) else sink
    ledger, each = [], 250

    def note(value):
        ledger.append(value if field is None else value[field])

    def limits(number):
        rng = random.Random(seed * 100 + number)
        return iter(lambda: rng.choice([0, 0.05, 0.5, 50]), None)

    def write_in_a_thread(first):
        limit = limits(first)
        with sink.blocking.writer(of=4):
            for number in range(first, 4 * each, 4):
                while True:
                    with contextlib.suppress(TimeoutError):
                        write(sink.blocking, number, timeout_ms=next(limit))
                        break

    async def write_on_a_loop(first):
        limit = limits(first)
        async with sink.writer(of=4):
            for number in range(first, 4 * each, 4):
                while True:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(next(limit) / 1000):
                            await write(sink, number)
                        break

    def read_in_a_thread(number):
        with contextlib.suppress(aioflow.OutOfRangeError):
            for limit in limits(number):
                with contextlib.suppress(TimeoutError, KeyError):
                    if hasattr(source, "lease") and limit == 50:
                        with source.blocking.lease(timeout_ms=limit):
                            raise KeyError
                    note(getattr(source.blocking, read)(timeout_ms=limit))

    async def read_on_a_loop(number):
        with contextlib.suppress(aioflow.OutOfRangeError):
            for limit in limits(number):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(limit / 1000):
                        note(await source if number % 2 else (await aioflow.select(source))[1])

    jobs = [pool.submit(write_in_a_thread, n) for n in (0, 1)]
    jobs += [pool.submit(asyncio.run, write_on_a_loop(n)) for n in (2, 3)]
    jobs += [pool.submit(read_in_a_thread, n) for n in (4, 5)]
    jobs += [pool.submit(asyncio.run, read_on_a_loop(n)) for n in (6, 7)]
    assert [job.result(100) for job in jobs] == [None] * 8
    assert collections.Counter(ledger) == collections.Counter(range(4 * each))
    until(source, size=0, waiting_readers=0, waiting_writers=0, leased=0)

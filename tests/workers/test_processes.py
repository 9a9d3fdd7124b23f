"""What is particular to `executor="process"`, with and without what only Linux has."""

import asyncio
import dataclasses
import inspect
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest

import aioflow
from aioflow import Pipeline

pytestmark = [pytest.mark.real_time, pytest.mark.mostly_slow(quick_one_in=2)]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture(autouse=True, params=[True, False], ids=["linux", "plain"])
def uses_linux(request, monkeypatch):
    uses = request.param and sys.platform == "linux"
    monkeypatch.setattr("aioflow._workers.process.launch.USES_LINUX", uses)
    threads = set(threading.enumerate())
    yield uses
    assert set(threading.enumerate()) <= threads


def in_processes(fn, items, **options):
    return Pipeline(items).map(fn, executor="process", **options)


def outcomes(fn, items, **options):
    errors = []
    results = list(in_processes(fn, items, on_error=lambda _, e: errors.append(e), **options))
    return results, errors


def is_alive(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def soon_gone(*processes):
    deadline = time.monotonic() + 10
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)
    return not any(map(is_alive, processes))


@pytest.fixture
def script(tmp_path, uses_linux):
    def start(source):
        switch = f"import aioflow._workers.process.launch as l; l.USES_LINUX = {uses_linux}\n"
        (tmp_path / "main.py").write_text(switch + inspect.cleandoc(source))
        command = [sys.executable, "-W", "ignore::DeprecationWarning", tmp_path / "main.py"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


def output_of(child):
    output, errors = child.communicate(timeout=60)
    assert (child.returncode, errors) == (0, "")
    return output.split()


# Items and results


@pytest.mark.parametrize("rows", [10, 300_000])
def test_arrays_travel_both_ways_and_are_each_their_own(rows):
    items = [
        {"a": np.arange(rows * n), "b": np.asfortranarray(np.ones((2, rows)) * n), "c": bytes(rows)}
        for n in (1, 3, 2, 1, 4, 1, 1, 2)
    ]
    results = list(in_processes(lambda item: {**item, "a": item["a"][::-1]}, items, workers=2))
    for item, result in zip(items, results, strict=True):
        assert np.array_equal(result["a"], item["a"][::-1]) and result["c"] == item["c"]
        assert np.array_equal(result["b"], item["b"]) and result["b"].flags.writeable


@pytest.mark.parametrize("view", [lambda array: array[5:9], memoryview, lambda array: array.flat])
def test_a_view_of_a_result_keeps_its_values(view):
    arrays = in_processes(lambda n: np.full(20_000, n), range(60))
    views = [view(array) for array in arrays if array[0] % 5 == 0]
    assert [each[0] for each in views] == list(range(0, 60, 5))


def test_failures_among_large_items_mix_no_data_up():
    def work(array):
        return array + 1 // int(array[0] % 4 != 3)

    arrays = [np.full(20_000, n) for n in range(60)]
    results, errors = outcomes(work, arrays, window=16)
    assert [set(each.tolist()) for each in results] == [{n + 1} for n in range(60) if n % 4 != 3]
    assert len(errors) == 15


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert [each.sum() for each in in_processes(np.ones, [100_000])] == [100_000]


async def test_after_quick_calls_slow_ones_still_go_to_all_workers(journal):
    def work(item):
        if item:
            journal.note(item, None)
            journal.wait_for(item, 3)

    queue = aioflow.FIFOQueue()
    async with in_processes(work, queue, workers=3).open() as run:
        for items in (["start"] * 3, [None] * 30, ["together"] * 3):
            await queue.enqueue_many(items)
            for _ in items:
                await anext(run)
    assert len(journal.read("together")) == 3


async def test_a_branch_whose_functions_fail_together_goes_on(journal):
    def fail(item):
        journal.note(item, None)
        journal.wait_for(("go", item))
        raise KeyError

    branch = Pipeline(range(3)).branch({"a": fail, "b": fail}, executor="process", on_error="skip")
    run = asyncio.create_task(branch.run())
    for item in range(3):
        await asyncio.to_thread(journal.wait_for, item, 2)
        journal.note(("go", item), None)
        time.sleep(0.1)  # so that both replies are read in one turn
    assert (await run).steps[0].failed == 3


@on_linux
def test_no_descriptor_is_left_open():
    list(in_processes(abs, [1]))
    before = len(os.listdir("/proc/self/fd"))
    kept = list(in_processes(lambda n: np.ones(100_000), range(9), workers=2))
    assert len(os.listdir("/proc/self/fd")) <= before and len(kept) == 9


def test_what_cannot_travel_fails_its_item_alone_and_in_its_turn():
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    def work(item):
        return {"lock": threading.Lock, "unloadable": Unloadable}.get(item, lambda: item)()

    bad = [threading.Lock(), Unloadable(), "lock", "unloadable"]
    results, errors = outcomes(work, [*range(9), *bad, *range(9)])
    assert results == [*range(9)] * 2
    assert [type(error) for error in errors] == [TypeError, ValueError] * 2


def test_a_worker_that_grows_goes_on():
    def grow(item, kept=[]):  # noqa: B006
        kept.append(bytearray(b"x") * 110_000_000)
        return os.getpid()

    assert len(set(in_processes(grow, range(4)))) == 1


# Errors


def test_exceptions_keep_their_class_text_attributes_and_traceback():
    class StatusError(Exception):
        def __init__(self, message, *, status, connection):
            super().__init__(message)
            self.status, self.connection = status, connection

    class Formatting(Exception):
        def __init__(self, code):
            super().__init__(f"code {code}")

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def status_error():
        return StatusError("not found", status=404, connection=threading.Lock())

    makers = [
        status_error,
        lambda: Formatting(3),
        lambda: Frozen(4),
        lambda: FileNotFoundError(2, "no file", "name"),
        lambda: ExceptionGroup("both", [status_error(), KeyError(1)]),
        lambda: ValueError("holds", threading.Lock()),
    ]

    def raise_it(make):
        raise make()

    _, errors = outcomes(raise_it, makers)
    assert [type(error) for error in errors] == [type(make()) for make in makers]
    assert [str(error) for error in errors[:5]] == [str(make()) for make in makers[:5]]
    assert (errors[0].status, errors[2].code, errors[3].filename) == (404, 4, "name")
    assert errors[4].exceptions[0].status == 404
    assert all("in raise_it" in str(error.__cause__) for error in errors)


def test_an_exception_whose_class_cannot_travel_keeps_its_name_and_text():
    def fail(item):
        raise type("Stranded", (Exception,), {"lock": threading.Lock()})("the text")

    _, [error] = outcomes(fail, [1])
    assert "Stranded: the text" in str(error) and "in fail" in str(error.__cause__)


def test_an_exit_or_a_death_among_quick_calls_costs_one_item_and_repeats_none(journal):
    def work(item):
        journal.note("calls", item)
        if item == 50:
            sys.exit(3)
        if item == 100:
            os._exit(4)
        if item == 150:
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    results, (exited, *died) = outcomes(work, range(200))
    assert results == [n for n in range(200) if n not in (50, 100, 150)]
    assert journal.read("calls") == list(range(200))
    assert type(exited) is RuntimeError and exited.__cause__.code == 3
    assert all(isinstance(error, BrokenProcessPool) for error in died)
    assert "exited with code 4" in str(died[0]) and "SIGKILL" in str(died[1])


@on_linux
def test_a_reply_outlives_a_death_that_a_write_notices_first(journal, monkeypatch):
    class PickledUntilTheDeath:
        def __reduce__(self):
            if not journal.read("pickling"):
                journal.note("pickling", None)
                journal.wait_for("dying")
                while Path(f"/proc/{journal.read('dying')[0]}").exists():  # until it is reaped
                    time.sleep(0.001)
            return int, (5,)

    def work(item):
        if item == 2:
            journal.wait_for("pickling")
        if item == 3:
            journal.note("dying", os.getpid())
            os._exit(4)
        return item

    monkeypatch.setattr("aioflow._workers.process.worker._most_to_send", lambda _: 4)
    results, [died] = outcomes(work, [0, 1, 2, 3, 4, PickledUntilTheDeath()], window=9)
    assert results == [0, 1, 2, 4, 5]
    assert isinstance(died, BrokenProcessPool)


@on_linux
async def test_a_worker_that_dies_while_idle_costs_nothing():
    queue = aioflow.FIFOQueue()
    async with in_processes(lambda _: os.getpid(), queue).open() as run:
        queue.enqueue_nowait(1)
        os.kill(first := await anext(run), signal.SIGKILL)
        assert soon_gone(first)
        queue.enqueue_nowait(2)
        assert await anext(run) != first


async def test_a_calls_timeout_starts_with_the_call_and_ignores_a_busy_loop():
    pipeline = in_processes(time.sleep, [0] * 9 + [0.4] * 3, timeout_ms=1000)
    async with pipeline.open() as run:
        for number in range(12):
            await anext(run)
            time.sleep(1.1 if number == 9 else 0)


# Nothing is left


@on_linux
async def test_a_call_that_times_out_is_killed_at_once_with_its_programs(journal):
    def work(item):
        program = subprocess.Popen(["sleep", "99"])
        journal.note("processes", (os.getpid(), program.pid))
        program.wait()

    queue, timed_out = aioflow.FIFOQueue(), asyncio.Event()
    queue.enqueue_nowait(1)
    async with in_processes(
        work, queue, timeout_ms=1000, on_error=lambda *_: timed_out.set()
    ).open():
        await timed_out.wait()
        assert soon_gone(*journal.read("processes")[0])


@on_linux
@pytest.mark.parametrize("state", ["has a thread left", "is in a call", "is being sent an item"])
def test_leaving_the_block_ends_a_worker_that(state):
    def work(item):
        if item == "has a thread left":
            threading.Thread(target=time.sleep, args=(999,)).start()
        time.sleep(999 if item == "hang" else 0)
        return os.getpid()

    later = {"is in a call": ["hang"], "is being sent an item": ["hang", bytes(50_000_000)]}
    with in_processes(work, [state, *later.get(state, [])]).open() as run:
        process = next(run)
    assert not is_alive(process)


@on_linux
def test_a_script_that_ends_in_the_middle_of_a_call_leaves_nothing(script):
    child = script("""
        import asyncio, os, time, aioflow
        def work(seconds):
            time.sleep(seconds)
            return os.getpid()
        pipeline = aioflow.Pipeline([0, 999]).map(work, executor="process")
        items = iter(pipeline)
        print(next(items), flush=True)
        async def never_left():
            print(await anext(await pipeline.open().__aenter__()), flush=True)
            os._exit(0)
        asyncio.run(never_left())
    """)
    assert soon_gone(*output_of(child))


@on_linux
def test_workers_and_their_programs_go_with_a_killed_parent_that_has_forked(script, uses_linux):
    parent = script(f"""
        import os, re, subprocess, time, aioflow
        def say(*numbers):  # in one write, or the two processes' lines could mix
            os.write(1, b" ".join(b"%d" % number for number in numbers) + b"\\n")
        def work(item):
            if item:
                say(os.getpid(), subprocess.Popen(["sleep", "99"]).pid)
                re.fullmatch(r"(x+x+)+y", "x" * 50) if {uses_linux} else time.sleep(99)
        for _ in aioflow.Pipeline([0, 1]).map(work, executor="process"):
            if not (fork := os.fork()):
                time.sleep(99)
            say(fork)
    """)
    with parent:
        (fork,), workers = sorted((parent.stdout.readline().split() for _ in "ab"), key=len)
        parent.kill()
        try:
            assert soon_gone(*workers)
        finally:
            os.kill(int(fork), signal.SIGKILL)


# What the function finds there


def test_a_script_needs_no_guard_and_its_cached_helpers_work(script):
    child = script("""
        import functools, aioflow
        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)
        print(*aioflow.Pipeline([80]).map(lambda n: fibonacci(n), executor="process"))
        print(*aioflow.Pipeline([10]).map(fibonacci, executor="process"))
    """)
    assert output_of(child) == ["23416728348467685", "55"]


def test_a_scripts_classes_and_caches_last_from_item_to_item(script):
    child = script("""
        import functools, os, aioflow
        @functools.cache
        def model():
            return os.urandom(8)
        class Job:
            def run(self):
                self.model = model()
                return self
        method = Job.run
        jobs = aioflow.Pipeline([Job() for _ in range(5)])
        done = list(jobs.map(lambda job: job.run(), executor="process"))
        print(len({job.model for job in done}), type(done[0]) is Job, Job.run is method)
    """)
    assert output_of(child) == ["1", "True", "True"]


def test_a_default_socket_timeout_and_the_functions_own_logging(script, tmp_path):
    child = script(f"""
        import logging, socket, aioflow
        socket.setdefaulttimeout(30)
        def work(item):
            logging.basicConfig(filename={str(tmp_path / "log")!r}, format="%(message)s")
            logging.warning(item)
        list(aioflow.Pipeline("ab").map(work, executor="process"))
    """)
    assert output_of(child) == [] and (tmp_path / "log").read_text() == "a\nb\n"


def test_the_root_loggers_functions_print_once(script):
    child = script("""
        import logging, sys, aioflow
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level="INFO")
        list(aioflow.Pipeline("ab").map(lambda item: logging.info(item), executor="process"))
    """)
    assert output_of(child) == ["a", "b"]


def test_pickling_an_item_does_not_count_against_the_timeout():
    class SlowToSend:
        def __reduce__(self):
            time.sleep(0.6)
            return int, ()

    assert list(in_processes(abs, [0, SlowToSend()] * 2, timeout_ms=500)) == [0] * 4


def test_loading_an_item_does_not_count_against_the_timeout():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.2,)

    assert list(in_processes(str, [SlowToLoad()], timeout_ms=1000)) == ["None"]


@pytest.mark.parametrize("deaths", [2, 3])
def test_a_process_that_dies_as_it_starts_is_replaced_twice(journal, deaths):
    def load():
        journal.note("starts", None)
        return os._exit(1) if len(journal.read("starts")) <= deaths else abs

    class Fragile:
        __call__ = abs

        def __reduce__(self):
            return load, ()

    if deaths == 2:
        assert list(in_processes(Fragile(), [-1])) == [1]
    else:
        with pytest.raises(aioflow.InvalidArgumentError, match="exited with code 1"):
            list(in_processes(Fragile(), [-1], on_error="skip"))


def test_a_daemon_thread_that_iterates_at_the_exit_says_nothing(script):
    child = script("""
        import threading, aioflow
        started = threading.Event()
        def read():
            for _ in aioflow.Pipeline(range(10**9)).map(abs, executor="process"):
                started.set()
        threading.Thread(target=read, daemon=True).start()
        started.wait()
    """)
    assert output_of(child) == []


def test_it_works_inside_a_daemonic_process(script):
    child = script("""
        import multiprocessing, aioflow
        def job(n):
            return sum(aioflow.Pipeline(range(n)).map(abs, executor="process"))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(job, [5]))
    """)
    assert output_of(child) == ["10"]


@pytest.mark.parametrize("kind", ["sent numpy", "spawned", "sent random", "imported"])
@pytest.mark.mostly_slow(quick_one_in=3)
def test_each_worker_and_run_has_its_own_random_stream(kind, journal, tmp_path, monkeypatch):
    (tmp_path / "seeded.py").write_text("import random\nrng = random.Random(7)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "seeded", raising=False)
    import seeded

    def draws_of_two_runs():
        rng = np.random.default_rng(7) if kind in ("sent numpy", "spawned") else random.Random(7)

        def draw(run):
            journal.note(run, None)
            journal.wait_for(run, 2)  # so that each of the two workers draws once
            return first_draw()

        def first_draw():
            used = seeded.rng if kind == "imported" else rng
            return (used.spawn(1)[0] if kind == "spawned" else used).random()

        names = []
        pipeline = in_processes(draw, names, workers=2)
        draws = []
        for _ in range(2):
            names[:] = [os.urandom(8)] * 2
            draws.append(sorted(pipeline))
        seeded.rng.seed(7)
        assert first_draw() in draws[0]  # the first worker kept the state, and so did the parent
        return draws

    first, second = draws = draws_of_two_runs()
    assert len({*first, *second}) == 4 and draws_of_two_runs() == draws


def test_logs_reach_the_parents_handlers_at_its_levels(caplog):
    caplog.set_level(logging.DEBUG, "job.loud")

    def work(item):
        logging.getLogger("job.quiet").info("hidden")
        logging.getLogger("job.loud").debug("item %s", item, extra={"lock": threading.Lock()})
        try:
            raise KeyError(item)
        except KeyError:
            logging.getLogger("job.quiet").exception("failed")

    list(in_processes(work, [7]))
    assert [record.getMessage() for record in caplog.records] == ["item 7", "failed"]
    assert "KeyError: 7" in caplog.text and caplog.records[0].process != os.getpid()


@on_linux
def test_the_cores_are_shared_out_unless_the_user_has_said(monkeypatch):
    def threads(_):
        return os.environ.get("OMP_NUM_THREADS"), os.environ.get("OPENBLAS_NUM_THREADS")

    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    assert list(in_processes(threads, [1], workers=3)) == [("4", "4")]
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert list(in_processes(threads, [1], workers=3)) == [("7", None)]


def test_a_program_hears_ctrl_c_and_the_worker_does_not():
    def work(item):
        signal.raise_signal(signal.SIGINT)
        program = subprocess.Popen(["sleep", "99"])
        program.send_signal(signal.SIGINT)
        return program.wait(30)

    assert list(in_processes(work, [1])) == [-signal.SIGINT]


def test_a_process_starts_without_numpy_or_asyncio():
    loaded = in_processes(eval, ["{'numpy', 'asyncio'} & {*__import__('sys').modules}"])
    assert list(loaded) == [set()]

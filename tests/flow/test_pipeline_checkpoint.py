"""`checkpoint`: what is recorded, under which keys and when, and which files are refused."""

import asyncio
import contextlib
import enum
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path, PurePosixPath
from unittest import mock

import numpy as np
import pytest
from checkpointed_job import ELEMENTS, PARTS, kill_until_it_ends
from helpers import ROOT, cancel_at_every_turn, everything, frees_at_once, tracing_memory, turns
from plans import Fault
from sqlite_files import SqliteFile

import aioflow
from aioflow import BackendError, FIFOQueue, InvalidArgumentError, Pipeline
from aioflow._flow.checkpoint import pins
from aioflow._flow.checkpoint.file import CheckpointFile


@pytest.fixture
def path(tmp_path):
    before = set(threading.enumerate())
    (tmp_path / "job").mkdir()
    yield tmp_path / "job" / "done?#%.db"
    assert set(threading.enumerate()) <= before


def left(elements, path):
    """Return what a run would not pass over, and leave the checkpoint as it is."""
    found = []

    def note(element):
        found.append(element)
        raise Fault

    list(Pipeline(elements, checkpoint=path).map(note, executor="inline", on_error="skip"))
    return found


def records(path):
    return len(SqliteFile(path).rows("SELECT key FROM done UNION ALL SELECT key FROM recent"))


def wait_for_records(path, count):
    deadline = time.monotonic() + 30
    while records(path) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def contents(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


async def from_afar(elements):
    for element in elements:
        yield await asyncio.sleep(0, element)


@pytest.mark.parametrize("source", [list, iter, from_afar])
async def test_later_runs_pass_over_what_is_done_in_a_source_that_changes(path, source):
    assert await everything(Pipeline(source(range(0, 3000, 2)), checkpoint=path)) == [
        *range(0, 3000, 2)
    ]
    async with Pipeline(source(range(3100, -1, -1)), checkpoint=str(path)).open() as run:
        assert [n async for n in run] == [n for n in range(3100, -1, -1) if n % 2 or n >= 3000]
    assert (run.report().resumed, run.report().source.done) == (1500, 1601)
    assert "1,500 passed over" in str(run.report())
    assert (await Pipeline(source(range(3101)), checkpoint=path).run()).resumed == 3101
    assert list(contents(path)) == [path.name]
    path.unlink()
    assert (await Pipeline(source(range(9)), checkpoint=path).run()).consumer.done == 9


@pytest.mark.parametrize("is_first_run", [True, False])
def test_only_earlier_runs_count(path, is_first_run):
    def twice():
        yield "a"
        wait_for_records(path, 2 - is_first_run)
        yield "a"

    list(Pipeline([] if is_first_run else ["b"], checkpoint=path))
    assert list(Pipeline(twice(), checkpoint=path)) == ["a", "a"]


def fails_on(bad):
    def fn(item):
        if item == bad:
            raise Fault
        return item

    return fn


@pytest.mark.parametrize(
    ("steps", "unrecorded"),
    [
        (lambda p: p.filter(lambda n: n % 2), []),
        (lambda p: p.flat_map(lambda n: []), []),
        (lambda p: p.batch(2).map(lambda rows: []).unbatch(), []),
        (lambda p: p.map(fails_on(3), on_error="skip"), [3]),
        (lambda p: p.map(fails_on(3), on_error=lambda *_: None), [3]),
        (lambda p: p.flat_map(lambda n: [n, -n]).map(fails_on(-3), on_error="skip"), [3]),
        (lambda p: p.flat_map(lambda n: map(fails_on(-3), [n, -n]), on_error="skip"), [3]),
        (lambda p: p.batch(2).unbatch().map(fails_on(3), on_error="skip"), [2, 3]),
        (lambda p: p.batch(9, weight=int, max_batch_weight=3, on_error="skip"), [4]),
        (lambda p: p.batch(3, drop_remainder=True), [3, 4]),
    ],
)
async def test_what_is_recorded(path, steps, unrecorded):
    await steps(Pipeline(range(5), checkpoint=path)).run()
    assert left(range(5), path) == unrecorded


def test_the_item_in_hand_is_recorded_only_if_its_block_ends_cleanly(path):
    pipeline = Pipeline(range(5), checkpoint=path)
    for item in pipeline:
        if item == 1:
            break
    assert left(range(5), path) == [1, 2, 3, 4]
    with pipeline.open() as run:
        assert next(run) == 1
    with pytest.raises(KeyboardInterrupt), pipeline.open() as run:
        assert [next(run), next(run)] == [2, 3]
        raise KeyboardInterrupt
    assert left(range(5), path) == [3, 4]


@pytest.mark.real_time
async def test_records_are_written_while_the_loop_is_blocked(path):
    async with Pipeline(range(5), checkpoint=path).open() as run:
        assert [await anext(run) for _ in range(3)] == [0, 1, 2]
        wait_for_records(path, 2)


@pytest.mark.parametrize("after", range(0, 24, 2))
async def test_a_cancellation_at_any_turn_records_what_was_consumed_and_frees_the_file(path, after):
    list(Pipeline([0], checkpoint=path))
    consumed = []

    async def consume():
        async with Pipeline(range(9), checkpoint=path).open() as run:
            started.set()
            async for item in run:
                await turns(1)
                consumed.append(item)

    started = asyncio.Event()
    task = asyncio.create_task(consume())
    await (started.wait() if after > 2 else turns(1))
    await turns(after)
    await cancel_at_every_turn(task)
    assert left(range(9), path) == [n for n in range(1, 9) if n not in consumed]


# Keys


class Name(enum.StrEnum):
    A = "a"


KEYS = [
    1,
    "1",
    b"1",
    "",
    b"",
    "a\0b",
    "a\0c",
    "'); DROP TABLE done; --",
    "猫",
    "\udcff",
    b"s\xed\xb3\xbf",
]
KEYS += [2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 10**5000, "A", "a", "a/b"]


def test_different_keys_stay_apart(path):
    for count in range(len(KEYS)):
        assert list(Pipeline(KEYS[: count + 1], checkpoint=path)) == [KEYS[count]]


def test_any_ordinary_form_of_a_key_is_that_key(path):
    list(Pipeline([1, 2**63, "a", "a/b", b"c", "\udcff"], checkpoint=path))
    forms = [np.int8(1), np.uint64(2**63), np.str_("a"), Name.A, Path("a/b"), PurePosixPath("a")]
    assert left([*forms, np.bytes_(b"c"), Path(os.fsdecode(b"\xff"))], path) == []


@pytest.mark.parametrize("bad", [1.0, None, True, (1, 2), {"id": 1}, np.arange(2)], ids=repr)
@pytest.mark.parametrize("key", [None, lambda element: element], ids=["itself", "function"])
@pytest.mark.parametrize("is_first_run", [True, False])
def test_another_key_is_refused_after_the_elements_before_it(path, bad, key, is_first_run):
    list(Pipeline([] if is_first_run else ["other"], checkpoint=path))
    got = []
    with pytest.raises(InvalidArgumentError, match="checkpoint_key"):
        got.extend(Pipeline(iter([1, bad, 2]), checkpoint=path, checkpoint_key=key))
    assert (got, left([1, 2], path)) == ([1], [2])


def test_checkpoint_key_gives_the_key_and_its_error_comes_out(path):
    rows = [{"id": 1}, {"id": 2}, {}]
    with pytest.raises(KeyError):
        list(Pipeline(rows, checkpoint=path, checkpoint_key=lambda row: row["id"]))
    assert left([1, 2, 3], path) == [3]


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ([], {"checkpoint": ""}, "path of a file"),
        ([], {"checkpoint": ":memory:"}, "path of a file"),
        ([], {"checkpoint": True}, "path of a file"),
        ([], {"checkpoint_key": str}, "needs checkpoint"),
        (
            [],
            {"checkpoint": "x", "checkpoint_key": "id"},
            "checkpoint_key must be a plain function",
        ),
        (FIFOQueue(), {"checkpoint": "x"}, "lends"),
        (FIFOQueue().batches(2), {"checkpoint": "x"}, "lends"),
        (FIFOQueue(thread_safe=True).blocking, {"checkpoint": "x"}, "lends"),
        (aioflow.merge(FIFOQueue()), {"checkpoint": "x"}, "lends"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        Pipeline(source, **options)


# Files


def foreign(path):
    SqliteFile(path).rows("CREATE TABLE done (key, run)")


def newer(path):
    list(Pipeline([1], checkpoint=path))
    SqliteFile(path).rows("PRAGMA user_version = 2")


def damaged(cut):
    def make(path):
        list(Pipeline(range(9000), checkpoint=path))
        path.write_bytes(cut(path.read_bytes()))

    return make


def a_back_end(path):
    subprocess.run([sys.executable, "-c", CONNECT, path], check=True)


CONNECT = """import aioflow, pathlib, sys
with aioflow.connect(pathlib.Path(sys.argv[1])) as backend: backend.fifo_queue("q")"""


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (foreign, "another program's database"),
        (a_back_end, "another kind of aioflow file"),
        (newer, "format version 2"),
        (lambda path: path.write_text("id,name\n" * 99), "not a SQLite database"),
        (lambda path: path.write_text("\n"), "not a SQLite database"),
        (damaged(lambda data: data[: len(data) // 2]), "corrupt"),
        (damaged(lambda data: data[:-8192] + b"\xff" * 8192), "corrupt"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_as_it_is(path, make, complaint):
    make(path)
    before = contents(path)
    source = iter([1])
    with pytest.raises(BackendError, match=f"the checkpoint .*done.* {complaint}"):
        list(Pipeline(source, checkpoint=path))
    assert (contents(path), list(source)) == (before, [1])


def test_a_path_that_cannot_be_opened_says_why(path):
    with pytest.raises(BackendError, match="its folder does not exist"):
        list(Pipeline([1], checkpoint=path / "deeper.db"))
    with pytest.raises(BackendError, match="is a folder"):
        list(Pipeline([1], checkpoint=path.parent))


def test_a_file_that_another_program_has_locked_is_refused(path):
    list(Pipeline([1], checkpoint=path))
    with SqliteFile(path).locked(), pytest.raises(BackendError, match="locked by another program"):
        list(Pipeline([2], checkpoint=path))
    assert left([1, 2], path) == [2]


SECOND_RUN = "import aioflow, sys; list(aioflow.Pipeline([9], checkpoint=sys.argv[1]))"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_second_run_is_refused_even_after_a_fork_and_a_read_of_the_folder(path):
    pipeline = Pipeline(range(4), checkpoint=path)
    with pipeline.open() as run:
        assert [next(run), next(run)] == [0, 1]
        wait_for_records(path, 1)
        contents(path)
        fork_a_child()
        with pytest.raises(BackendError, match="another run is using it"):
            list(pipeline)
        second = subprocess.run([sys.executable, "-c", SECOND_RUN, path], capture_output=True)
        assert b"another run is using it" in second.stderr
        assert list(run) == [2, 3]
    assert left([*range(4), 9], path) == [9]


QUERY = """import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("SELECT * FROM done").fetchall()
database.close()"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs locks that belong to a descriptor")
def test_another_programs_query_leaves_the_log_alone_even_after_a_read_of_the_folder(path):
    with Pipeline(range(5), checkpoint=path).open() as run:
        assert [next(run), next(run)] == [0, 1]
        wait_for_records(path, 1)
        log = contents(path)[f"{path.name}-wal"]
        with open(f"{path}-shm", "ab") as memory:  # a first user would cut this off
            size = memory.tell() + memory.write(bytes(32768))
        subprocess.run([sys.executable, "-c", QUERY, path], check=True)
        assert contents(path)[f"{path.name}-wal"] == log
        assert os.path.getsize(f"{path}-shm") == size
        assert list(run) == [2, 3, 4]
    assert (list(contents(path)), left(range(5), path)) == ([path.name], [])


def fork_a_child():
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def descriptors(path):
    links = [each for each in Path("/proc/self/fd").iterdir() if each.exists()]
    return sum(each.resolve().parent == path.parent for each in links)


def parked():
    return [Path(f"/proc/self/fd/{each}").resolve() for each in pins._parked]


reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@reads_proc
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_users_own_connection_keeps_its_locks_and_no_descriptors_pile_up(path):
    list(Pipeline([0], checkpoint=path))
    with SqliteFile(path).opened() as own:
        own.execute("SELECT * FROM done").fetchall()
        counts = []
        for number in range(1, 5):
            for _ in Pipeline([number], checkpoint=path):
                fork_a_child()
            subprocess.run([sys.executable, "-c", QUERY, path], check=True)
            assert Path(f"{path}-wal").exists()
            assert own.execute("SELECT key FROM recent").fetchall() == [(number,)]
            counts.append(descriptors(path))
    assert len(set(counts)) == 1
    assert left(range(5), path) == []
    assert descriptors(path) == 0


READER = """import sqlite3, sys
database = sqlite3.connect(sys.argv[1] + "?mode=ro", uri=True)
print(database.execute("SELECT * FROM done").fetchall(), flush=True)
sys.stdin.read()"""


@reads_proc
def test_no_descriptor_is_kept_for_another_program_that_has_the_file_open(path):
    command, pipe = [sys.executable, "-c", READER, path.as_uri()], subprocess.PIPE
    with contextlib.ExitStack() as readers:
        for _ in Pipeline([1], checkpoint=path):
            reader = readers.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe))
            assert reader.stdout.readline() == b"[]\n"
        assert descriptors(path) == 0
    assert left([1], path) == []


@reads_proc
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_no_share_in_the_locks_of_this_run_or_a_later_one(path):
    earlier = path.with_name("earlier.db")
    with Pipeline([1], checkpoint=path).open():
        list(Pipeline([1], checkpoint=earlier))
        with SqliteFile(earlier).opened() as own:
            own.execute("SELECT * FROM done").fetchall()
            list(Pipeline([2], checkpoint=earlier))
        assert earlier in parked()
        if not (child := os.fork()):
            os._exit(descriptors(path))
        assert os.waitpid(child, 0) == (child, 0)


@reads_proc
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_parked", [False, True])
def test_no_descriptor_of_a_file_is_parked_while_a_run_connects_to_it(path, has_parked):
    """The end of another run could close it, and so end the new connection's locks."""
    if has_parked:
        list(Pipeline([0], checkpoint=path))
        with SqliteFile(path).opened() as own:
            own.execute("SELECT * FROM done").fetchall()
            list(Pipeline([1], checkpoint=path))
    prepare, seen = CheckpointFile.prepare, []

    def look_and_prepare(file):
        if file.location.path == str(path):
            seen.append(path in parked())
        prepare(file)

    with mock.patch.object(CheckpointFile, "prepare", look_and_prepare):
        for _ in Pipeline([2], checkpoint=path):
            fork_a_child()
    assert seen == [False, False]


@reads_proc
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_no_look_at_every_descriptor(path):
    with mock.patch.object(pins, "_close_unshared", wraps=pins._close_unshared) as look:
        for _ in Pipeline(range(3), checkpoint=path):
            fork_a_child()
    assert (look.call_count, descriptors(path)) == (1, 0)


@reads_proc
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_descriptors_do_not_pile_up_with_the_forks_of_one_run(path):
    for number in Pipeline(range(20), checkpoint=path):
        deadline = time.monotonic() + 30
        while not Path(f"{path}-wal").exists():  # the previous element's record opens it again
            assert time.monotonic() < deadline
            time.sleep(0.005)
        fork_a_child()
        assert descriptors(path) < 10, number


def test_it_needs_no_name_that_some_builds_of_python_lack(path, monkeypatch):
    monkeypatch.delattr("fcntl.F_OFD_SETLK", raising=False)
    assert list(Pipeline("ab", checkpoint=path)) == ["a", "b"]
    assert left("abc", path) == ["c"]


def lock_for(seconds, path, statements="BEGIN IMMEDIATE"):
    other = sqlite3.connect(path, check_same_thread=False)
    other.executescript(statements)
    (unlocking := threading.Timer(seconds, other.close)).start()
    return unlocking


def test_a_short_lock_is_waited_for_at_the_start(path):
    list(Pipeline([1], checkpoint=path))
    unlocking = lock_for(0.05, path)
    assert left([1, 2], path) == [2]
    unlocking.join()


def test_a_longer_lock_is_waited_for_later_on(path):
    for _ in Pipeline([1], checkpoint=path):
        unlocking = lock_for(1, path)
    unlocking.join()
    assert left([1], path) == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_lock_is_waited_for_after_a_fork_too(path):
    for _ in Pipeline([1], checkpoint=path):
        fork_a_child()
        unlocking = lock_for(1, path, "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
    unlocking.join()
    assert left([1], path) == []


def test_a_file_that_is_moved_in_a_run_keeps_its_records(path):
    moved = path.with_name("moved.db")
    with pytest.raises(BackendError, match="moved"), Pipeline("ab", checkpoint=path).open() as run:
        assert [next(run), next(run)] == ["a", "b"]
        wait_for_records(path, 1)
        path.rename(moved)
    assert left("ab", moved) == ["b"]


def test_a_flat_map_refuses_a_pipeline_that_would_record_what_is_only_read_ahead(path):
    with pytest.raises(InvalidArgumentError, match="put the checkpoint on the outer pipeline"):
        list(Pipeline([9]).flat_map(lambda count: Pipeline(range(count), checkpoint=path)))
    assert contents(path) == {}


def test_a_file_that_is_deleted_in_a_run_ends_it(path):
    with (
        pytest.raises(BackendError, match="deleted"),
        Pipeline("ab", checkpoint=path).open() as run,
    ):
        path.unlink()
        list(run)
    assert left("ab", path) == ["a", "b"]


@pytest.mark.real_time
async def test_the_source_waits_while_records_cannot_be_written(path, monkeypatch):
    monkeypatch.setattr("aioflow._flow.checkpoint.file._LATER_BUSY_SECONDS", 1)
    with pytest.raises(BackendError, match="locked"), contextlib.ExitStack() as stack:
        async with Pipeline(range(10**9), checkpoint=path).open() as run:
            stack.enter_context(SqliteFile(path).locked())
            async for _ in run:
                pass
    assert run.report().source.done < 5000


@frees_at_once
def test_memory_does_not_grow_with_the_records(path):
    def peak(count):
        with tracing_memory() as memory:
            asyncio.run(Pipeline(range(count), checkpoint=path).run())
            return memory()[1]

    peak(10)
    assert peak(40_000) < 1_000_000
    assert peak(40_000) < 1_000_000


def test_the_first_format_opens(path):
    for ending in ("", "-wal"):
        shutil.copy(ROOT / f"tests/data/checkpoint-format-1.db{ending}", f"{path}{ending}")
    done = [*range(100), "text", Path("a/b.txt"), b"bytes", 2**70, -(2**70), "\udcff", "second run"]
    others = [100, "0", b"text", "bytes", "failed", "in hand"]
    assert left(done + others, path) == others


@pytest.mark.real_time
async def test_progress_bars_count_what_was_passed_over(path, capsys):
    list(Pipeline(range(30), checkpoint=path))
    await Pipeline(range(40), checkpoint=path).map(str).batch(5).run(progress=True)
    lines = capsys.readouterr().err.replace("\r", "\n").splitlines()
    last = {line.split(":")[0]: line for line in lines if ":" in line}
    for name in ("source", "str", "batch"):
        assert "40/40" in last[name] and "30 passed over" in last[name]
    assert "2it" in last["consumer"]


@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_repeats_only_its_last_moments(path, tmp_path):
    """The promise is 0.1 s, which the benchmark measures. This leaves room for a busy machine."""
    outcome = kill_until_it_ends(path, tmp_path / "log", random.Random(0))
    assert outcome.kills >= 3
    assert outcome.parts_done == ELEMENTS * PARTS
    assert outcome.longest_unrecorded < 0.4
    assert left(range(ELEMENTS), path) == []
    assert SqliteFile(path).is_sound()

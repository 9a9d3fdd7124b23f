"""Signals and finalisers at each point of a blocking call, in turn."""

import contextlib
import gc
import inspect
import itertools
import os
import signal
import sys
import threading
import time
import traceback
import weakref

import numpy as np
import pytest

import aioflow
from aioflow import Barrier, Batcher, BroadcastGroup, FIFOQueue, Pipeline, StagingMap, Topic
from aioflow._sqlite import holding
from aioflow._workers import forks

# An interrupt between making a coroutine and starting it leaves it unawaited.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()
    gc.disable()  # or an interrupt could land in some finaliser, which swallows it
    yield
    gc.enable()
    signal.signal(signal.SIGINT, before)


class Point:
    """The n-th place at which Python runs a signal handler: a function's start, a C call's end."""

    def __init__(self, number, action, counts):
        self._points_before, self._action, self._counts = number, action, counts
        self.where = None

    def arm(self):
        sys.setprofile(self._hook)

    def _hook(self, frame, event, _):
        starts = event == "call" and not frame.f_code.co_flags & _RESUMED
        if (starts or event == "c_return") and self._counts(frame):
            self._points_before -= 1
            if self._points_before < 0:
                sys.setprofile(None)
                self.where = frame.f_code.co_qualname
                self._action()


def is_outside_finalisers(frame):
    while frame is not None and frame.f_code.co_name not in ("__del__", "_remove", "remove"):
        frame = frame.f_back
    return frame is None


def each_point(action, counts=is_outside_finalisers):
    for number in itertools.count():
        point = Point(number, action, counts)
        yield point
        sys.setprofile(None)
        if point.where is None:
            assert number > 3
            return


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupted(point, call):
    """Return what the call returned, in a list that is empty if Ctrl-C came out of it."""
    returned = []
    try:
        try:
            returned += (call(),)
        finally:
            sys.setprofile(None)
        if point.where is not None:
            time.sleep(30)
            pytest.fail(f"Ctrl-C in {point.where} never came out")
    except KeyboardInterrupt:
        pass
    return returned


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def content(x):
    """Close an object and read it to its end, which also checks its counts against its data."""
    statistics = x.statistics_nowait()
    assert (statistics.waiting_readers, statistics.waiting_writers) == (0, 0)
    x.close_nowait(cancel_pending_enqueues=True)
    elements = [np.asarray(each[1] if isinstance(each, tuple) else each) for each in x.blocking]
    assert len(elements) == statistics.size
    return sorted(each.item() for each in elements)


def filled_queue(kind=FIFOQueue, *args):
    q = kind(*args, thread_safe=True)
    for number in range(3):
        q.enqueue_nowait((number, number) if kind is aioflow.PriorityQueue else number)
    return q, q.blocking


def typed_queue():
    return filled_queue(FIFOQueue, None, "int32", ())


def priority_queue():
    return filled_queue(aioflow.PriorityQueue)


def barrier():
    x = Barrier([int], [()], thread_safe=True)
    for number in range(3):
        x.insert_nowait(0, number, number)
    return x, x.blocking


def staging_map():
    x = StagingMap(ttl_ms=1e9, thread_safe=True)
    for number in range(3):
        x.stage_nowait(number, number)
    return x, x.blocking


def topic():
    x = Topic(thread_safe=True)
    subscription = x.subscribe()
    for number in range(3):
        x.publish_nowait(number)
    return subscription, x.blocking


def lease(x):
    with x.lease():
        pass


def first_of_a_loop(x):
    for element in x:
        return element


MORE, LESS = [0, 1, 2, 3], [1, 2]
CALLS = {
    "enqueue": (filled_queue, lambda q: q.enqueue(3), MORE),
    "dequeue": (filled_queue, lambda q: q.dequeue(timeout_ms=9), LESS),
    "for": (filled_queue, first_of_a_loop, LESS),
    "enqueue_many": (filled_queue, lambda q: q.enqueue_many([3, 4], timeout_ms=9), [*MORE, 4]),
    "dequeue_many": (filled_queue, lambda q: q.dequeue_many(2), [2]),
    "lingering": (filled_queue, lambda q: q.dequeue_up_to(9, linger_ms=1), []),
    "lease": (filled_queue, lease, LESS),
    "typed enqueue": (typed_queue, lambda q: q.enqueue(3), MORE),
    "typed dequeue": (typed_queue, lambda q: q.dequeue(), LESS),
    "priority": (priority_queue, lambda q: q.dequeue(), LESS),
    "insert": (barrier, lambda b: b.insert(0, 3, 3), MORE),
    "take": (barrier, lambda b: b.take(), LESS),
    "take_many": (barrier, lambda b: b.take_many(2), [2]),
    "barrier lease": (barrier, lease, LESS),
    "stage": (staging_map, lambda m: m.stage(3, 3), MORE),
    "unstage": (staging_map, lambda m: m.unstage(0), LESS),
    "clear": (staging_map, lambda m: m.clear(), []),
    "publish": (topic, lambda t: t.publish(3), MORE),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_either_returns_or_changes_nothing(name):
    make, call, after = CALLS[name]
    for point in each_point(ctrl_c):
        x, blocking = make()
        returned = interrupted(point, lambda: (point.arm(), call(blocking)))  # noqa: B023
        assert soon(lambda: not getattr(x.statistics_nowait(), "leased", 0)), point.where  # noqa: B023
        assert content(x) == (after if returned else [0, 1, 2]), point.where


@pytest.mark.parametrize("writes", [False, True])
def test_a_call_that_wakes_another_thread_always_does(writes):
    for point in each_point(ctrl_c):
        q, got = FIFOQueue(1, thread_safe=True), []
        if writes:
            other = threading.Thread(target=lambda: got.append(q.blocking.dequeue()))  # noqa: B023
        else:
            q.enqueue_nowait("first")
            other = threading.Thread(target=q.blocking.enqueue, args=["second"])
        other.start()
        assert soon(lambda: "=1" in str(q.statistics_nowait()).split("waiting", 1)[1][:30])  # noqa: B023
        call = (lambda: q.blocking.enqueue("first")) if writes else q.blocking.dequeue  # noqa: B023
        returned = interrupted(point, lambda: (point.arm(), call())[1]) or [call()]  # noqa: B023
        other.join(30)
        assert not other.is_alive(), point.where
        assert (got if writes else returned) == ["first"]
        assert q.statistics_nowait().size == (not writes)


def test_the_programs_own_handler_runs_once_and_its_interrupt_comes_out():
    def handler(*_):
        handled.append(True)
        raise KeyboardInterrupt

    def read_and_wait():
        nonlocal got
        point.arm()
        got += (blocking.dequeue(),)
        sys.setprofile(None)
        if point.where is not None:
            FIFOQueue(thread_safe=True).blocking.dequeue(timeout_ms=30_000)

    signal.signal(signal.SIGINT, handler)
    for point in each_point(ctrl_c):
        (q, blocking), handled, got = typed_queue(), [], []
        interrupted(point, read_and_wait)
        assert len(handled) == (point.where is not None) and got + content(q) == [0, 1, 2]


def test_a_call_that_times_out_leaves_no_waiter():
    def read():
        with contextlib.suppress(TimeoutError):
            point.arm()
            q.blocking.dequeue_many(9, timeout_ms=1)

    for point in each_point(ctrl_c):
        q, _ = filled_queue()
        interrupted(point, read)
        assert content(q) == [0, 1, 2], point.where


def test_a_members_rank_is_always_given_back():
    def take_part():
        point.arm()
        with group.blocking.member(0):
            pass

    def is_free():
        with contextlib.suppress(aioflow.InvalidArgumentError), group.blocking.member(0):
            return True

    for point in each_point(ctrl_c):
        group = BroadcastGroup(1, thread_safe=True)
        interrupted(point, take_part)
        assert soon(is_free), point.where


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_subscription_never_outlasts_its_block(is_stored, tmp_path, aioflow_container):
    def subscribe():
        point.arm()
        with topic.subscribe(1):
            pass

    def has_no_subscription():
        with contextlib.suppress(aioflow.DeadlineExceededError):
            return [topic.publish(value, timeout_ms=0) for value in range(2)]
        gc.collect()  # one that never got to its block may be in a cycle with the traceback

    url = f"sqlite:///{tmp_path}/topic.db?synchronous=normal" if is_stored else None
    with aioflow.connect(url, container=aioflow_container) as backend:
        topic = backend.topic("t")
        for point in each_point(ctrl_c):
            interrupted(point, subscribe)
            assert soon(has_no_subscription), point.where


def test_a_look_at_a_blocks_exit_changes_nothing():
    q, blocking = filled_queue()
    block = blocking.lease()
    assert hasattr(block, "__exit__")
    held = [block.__exit__]
    with block:
        held.clear()
    assert content(q) == [1, 2]


def our_threads(*names):
    return [each for each in threading.enumerate() if each.name.startswith(names)]


@pytest.mark.parametrize("form", ["with", "for"])
def test_a_plain_run_loses_nothing_and_leaves_nothing(form):
    def consume():
        nonlocal seen
        pipeline = Pipeline(q).map(abs)
        point.arm()
        with pipeline.open() if form == "with" else contextlib.nullcontext(pipeline) as run:
            for value in run:
                seen += (value,)
                if value == 1:
                    break

    for point in each_point(ctrl_c):
        q, seen = FIFOQueue(thread_safe=True), []
        q.blocking.enqueue_many(range(9))
        interrupted(point, consume)
        assert soon(lambda: not our_threads("aioflow pipeline", "aioflow step")), point.where
        left = content(q)
        assert {*seen, *left} == set(range(9)) and len(seen + left) <= 10, point.where


def test_a_loop_that_catches_ctrl_c_goes_on_where_it_was():
    def read_two():
        nonlocal seen
        point.arm()
        for value in run:
            seen += (value,)
            if value == 1:
                return

    for point in each_point(ctrl_c):
        seen = []
        with Pipeline(range(6)).map(abs, window=1).open() as run:
            interrupted(point, read_two)
            assert [*seen, *run] == list(range(6)), point.where


def test_a_batcher_can_be_entered_again():
    batcher = Batcher(list, max_batch_size=1)

    def use():
        point.arm()
        with batcher as blocking:
            blocking.submit(1)

    for point in each_point(ctrl_c):
        interrupted(point, use)
        assert soon(lambda: not our_threads("aioflow Batcher")), point.where


# Calls that interrupt a call on the same object


@pytest.mark.parametrize("thread", ["main", "other"])
@pytest.mark.parametrize("intruder", ["close", "nowait write", "blocking write"])
@pytest.mark.slow
def test_a_handlers_call_reaches_the_reader_that_it_interrupted(intruder, thread):
    """At each point before the reader's sleep."""

    def intrude():
        intrusions.append(time.monotonic())
        calls = {"nowait write": q.enqueue_nowait, "blocking write": q.blocking.enqueue}
        calls.get(intruder, lambda _: q.close_nowait())("written")

    def read():
        began = time.monotonic()
        point.arm()
        try:
            outcome = q.blocking.dequeue(timeout_ms=1000)
        except aioflow.FlowError as error:
            outcome = type(error)
        sys.setprofile(None)
        reads.append((began, outcome))

    for point in each_point(intrude):
        q, reads, intrusions = FIFOQueue(thread_safe=True), [], []
        reader = threading.Thread(target=read)
        reader.run() if thread == "main" else (reader.start(), reader.join())
        [(began, outcome)] = reads
        if intrusions[0] - began > 0.9:
            break
        assert outcome == (aioflow.OutOfRangeError if intruder == "close" else "written"), (
            point.where
        )


def test_a_write_that_was_put_off_waits_for_room_and_a_read_is_refused():
    class Key:
        def __hash__(self):
            if m.statistics_nowait().size and not refusals and m._flow_storage.lock.is_in_a_step():
                m.stage_nowait("late", 2)
                with pytest.raises(aioflow.WouldBlockError, match="signal handler") as caught:
                    m.blocking.unstage("first")
                refusals.append(caught.value)
            return 1

    m, refusals = StagingMap(capacity=1, thread_safe=True), []
    m.stage_nowait("first", 1)
    assert not m.blocking.discard(Key()) and refusals
    assert (m.blocking.unstage("first"), m.blocking.unstage("late", timeout_ms=30_000)) == (1, 2)


class Cycle:
    def __init__(self, pipeline):
        self.cycle, self.items = self, iter(pipeline)
        next(self.items)


def test_an_iterator_that_is_collected_inside_a_call_on_its_queue_gives_back():
    def write():
        point.arm()
        q.blocking.enqueue_many([3])
        sys.setprofile(None)

    for point in each_point(gc.collect):
        q, _ = filled_queue()
        Cycle(Pipeline(q))
        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        writer.join(30)
        gc.collect(0)
        assert soon(lambda: q.statistics_nowait().size == 4), point.where  # noqa: B023


@pytest.mark.parametrize("executor", ["inline", None])
@pytest.mark.parametrize("how", ["collected", "dropped"])
def test_an_iterator_that_goes_in_its_own_step_gives_back(how, executor):
    def step(value):
        if value == 3:
            gc.collect() if how == "collected" else holder.clear()

    q, _ = filled_queue()
    holder = [Cycle(Pipeline(q).map(step, executor=executor, window=9)).items]
    if how == "collected":
        holder.clear()
    else:
        gc.collect()
    q.enqueue_nowait(3)
    assert soon(lambda: q.statistics_nowait().size == 4 and not our_threads("aioflow pipeline"))


def is_in_a_fork_hook(frame):
    files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
    return forks.__file__ in files and is_outside_finalisers(frame)


@contextlib.contextmanager
def checkpointed_run(path):
    with Pipeline(range(3), checkpoint=path).open() as run:
        yield lambda: list(run)


@contextlib.contextmanager
def stored_queue(path):
    with aioflow.connect(path) as backend:
        queue = backend.fifo_queue("q")
        queue.enqueue_many(range(3))
        yield lambda: queue.dequeue_many(3, timeout_ms=20_000)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("use_a_file", [checkpointed_run, stored_queue])
@pytest.mark.slow
def test_a_fork_lets_go_of_open_files_and_frees_them_again(use_a_file, tmp_path, monkeypatch):
    """Python drops a Ctrl-C that lands before a hook's first line. Any other must come out."""
    parent, dropped = os.getpid(), []

    def note_where_dropped(report):
        dropped.extend(each.name for each in traceback.extract_tb(report.exc_traceback))

    monkeypatch.setattr(sys, "unraisablehook", note_where_dropped)

    def counts(frame):
        return os.getpid() == parent and is_in_a_fork_hook(frame)

    def fork():
        if not (child := os.fork()):
            os._exit(any(file._database for file in files))
        children.append(child)

    for number, point in enumerate(each_point(ctrl_c, counts)):
        children, files = [], weakref.WeakSet()
        monkeypatch.setattr(holding._forks, "files", files)  # without those of earlier rounds
        dropped.clear()
        with use_a_file(tmp_path / f"{number}.db") as read:
            point.arm()
            with contextlib.suppress(KeyboardInterrupt):
                fork()
                sys.setprofile(None)
                if point.where is not None and not dropped:
                    soon(lambda: False)
                    pytest.fail(f"Ctrl-C in {point.where} never came out")
            assert [os.waitpid(child, 0)[1] for child in children] in ([0], []), point.where
            assert "_despite_ctrl_c" not in dropped or point.where == "_despite_ctrl_c"
            assert list(read()) == [0, 1, 2], point.where


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_forked_child_can_use_a_file_of_its_own_and_gets_no_late_ctrl_c(tmp_path, monkeypatch):
    parent, passed_on = os.getpid(), []
    was_not_interrupted, works, fails = range(3)
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    monkeypatch.setattr(forks, "_after_ctrl_c", [lambda: passed_on.append(True)])
    monkeypatch.setattr(holding._forks, "files", weakref.WeakSet())

    def counts(frame):
        return os.getpid() != parent and is_in_a_fork_hook(frame)

    def be_the_child(point):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        if point.where is None:
            return was_not_interrupted
        elements = list(Pipeline([1], checkpoint=tmp_path / f"{os.getpid()}.db"))
        if not (grandchild := os.fork()):
            os._exit(0)
        os.waitpid(grandchild, 0)
        return works if elements == [1] and not passed_on else fails

    with checkpointed_run(tmp_path / "parent.db"):
        for number in itertools.count():
            point = Point(number, ctrl_c, counts)
            point.arm()
            child = os.fork()
            sys.setprofile(None)
            if not child:
                try:
                    os._exit(be_the_child(point))
                finally:
                    os._exit(fails)
            outcome = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if outcome != works:
                break
    assert (outcome, number > 20) == (was_not_interrupted, True), number


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forks_hook_is_finished_however_often_ctrl_c_comes(monkeypatch):
    calls = []

    def hook():
        calls.append("interrupted" if len(calls) < 3 else "finished")
        if calls[-1] == "interrupted":
            ctrl_c()

    monkeypatch.setattr(forks, "_before", [hook])
    monkeypatch.setattr(forks, "_after_ctrl_c", [lambda: calls.append("passed on")])
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    assert calls == [*["interrupted"] * 3, *["finished"] * 2, "passed on"]

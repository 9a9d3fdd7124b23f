"""The one kind of thread that we start. None of them keeps the process alive."""

import _thread
import queue
import threading
import time
from collections.abc import Callable

from aioflow._workers.locks import call_holding

Job = Callable[[], object]


class Thread:
    """Runs jobs in order. The real thread starts with a job, and may end when it is idle.

    A signal handler or a finaliser can run between any two calls, even inside `post`, and Ctrl-C
    can end it there. `threading.Event` and `Thread.start` do not survive that, so `post` uses only
    what is atomic, and never waits.
    """

    def __init__(self, name: str, idle_seconds: float | None = None) -> None:
        self._name = name
        self._idle_seconds = idle_seconds
        self.is_pinned = False
        """While this is set, it stays however long it is idle."""
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget the real thread and its jobs, as a forked child must."""
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self.is_running = self._has_started = False

    def post(self, job: Job) -> None:
        """Have the thread call `job`, which must not raise."""
        call_holding(self._lock, self._post, job)

    def _post(self, job: Job) -> None:
        if not self.is_running:
            self.is_running, self._has_started = True, False
            try:
                _thread.start_new_thread(self._launch, ())
            except RuntimeError:
                self.is_running = False
                raise
        self._jobs.put(job)

    def stop(self) -> None:
        """Let it end once it has run the jobs that it has."""
        self._jobs.put(None)

    def join(self) -> None:
        """Wait for it to end, after `stop`."""
        while self.is_running and not self._has_started:
            time.sleep(0)
        if self._thread is not None:
            self._thread.join()

    def _launch(self) -> None:
        """Start a thread that has a name, from a bare one in which no signal handler runs."""
        self._thread = thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to spare, so this one must do
            self._thread = None
            self._serve()

    def _serve(self) -> None:
        self._has_started = True
        while True:
            try:
                job = self._jobs.get(timeout=self.time_to_wait())
            except queue.Empty:
                if self._retire():
                    return
                continue
            if job is None:
                return
            job()
            del job  # or what it refers to would stay alive until the next one

    def time_to_wait(self) -> float | None:
        """Return how long to wait for the next job."""
        return self._idle_seconds

    def _retire(self) -> bool:
        if self.is_pinned:
            return False
        with self._lock:
            self.is_running = False  # first, so that a finaliser that posts starts another thread
            if self._jobs.empty() or self.is_running:
                return True
            self.is_running = True
            return False


class ThreadCache:
    """Threads that serve one user after another, and end when none has come for a while."""

    def __init__(self, name: str, idle_seconds: float) -> None:
        self._name, self._idle_seconds = name, idle_seconds
        self._idle: list[Thread] = []

    def take(self) -> Thread:
        """The thread stays until it is stopped or given back: a generator may be tied to it."""
        try:
            thread = self._idle.pop()
        except IndexError:
            thread = Thread(self._name, self._idle_seconds)
        thread.is_pinned = True
        return thread

    def give_back(self, thread: Thread) -> None:
        thread.is_pinned = False
        self._idle.append(thread)

    def forget_all(self) -> None:
        self._idle.clear()

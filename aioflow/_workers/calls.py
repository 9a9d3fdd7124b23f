"""What a pool's workers share: the calls that wait for them, and the gate that holds them back.

The loop adds calls, and threads take them and fill in their results. That needs no lock, because
each side only appends to a deque or pops from one.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from aioflow._workers.resources import TakesResource

Function = Callable[[Any], Any]
_TURNS_TO_GATHER = 3
_LINGER_SECONDS = 0.001
"""How long a thread waits for another call before it reports back to the loop."""


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def call_on_the_loop(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any
) -> None:
    """From any thread. If the loop is closed, nobody is waiting."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


class Call:
    """One call of a function on a value, and then its outcome."""

    __slots__ = ("context", "error", "is_awaitable", "result", "seconds", "value")
    result: Any
    error: BaseException | None
    seconds: float
    """How long it took to give a result that is awaitable."""

    def __init__(self, value: Any, context: contextvars.Context | None = None) -> None:
        self.value = value
        self.context = context
        """What it runs in. By default that is a fresh copy of its worker's."""
        self.error = None
        self.is_awaitable = False


class Bell(Protocol):
    def ring(self) -> None: ...
    def ring_later(self) -> None: ...
    def ring_from_a_thread(self) -> None: ...


class Doorbell:
    """Runs a callback on the loop. However often it is rung meanwhile, that is one wake-up."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._is_rung = False
        self._turns_left = 0
        self._is_counting = False

    def ring(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            self._loop.call_soon(self._answer, context=self._context)

    def ring_later(self) -> None:
        """Ring within a few turns of the loop, so that more can gather for one answer."""
        if not self._turns_left:
            self._turns_left = _TURNS_TO_GATHER
            if not self._is_counting:
                self._is_counting = True
                self._loop.call_soon(self._count_turn, context=self._context)

    def _count_turn(self) -> None:
        if self._turns_left > 1:
            self._turns_left -= 1
            self._loop.call_soon(self._count_turn, context=self._context)
            return
        self._is_counting = False
        if self._turns_left:
            self._turns_left = 0
            self._callback()

    def ring_from_a_thread(self) -> None:
        if not self._is_rung:
            self._is_rung = True
            try:
                self._loop.call_soon_threadsafe(self._answer, context=self._context)
            except RuntimeError:  # the loop is closed
                pass
            except BaseException:  # Ctrl-C, which must not silence the bell
                self._is_rung = False
                raise

    def _answer(self) -> None:
        self._is_rung, self._turns_left = False, 0
        self._callback()


class Backlog:
    """Calls of one function. Workers take them from `waiting`, and put successes in `done`."""

    def __init__(
        self,
        fn: Function | TakesResource,
        doorbell: Bell | None = None,
        *,
        awaits: bool = True,
        spent: float = 0,
    ) -> None:
        self.fn = fn
        self.doorbell = doorbell
        """Rung for each call that is done. Without one, no more calls are added."""
        self.awaits = awaits
        """Whether a result that is awaitable is awaited."""
        self.spent = spent
        """How much of each call's timeout is used up before it starts."""
        self.waiting: deque[Call] = deque()
        self.done: deque[Any] = deque()
        self.is_closed = doorbell is None
        self.are_calls_quick = False
        self.takers: dict[Callable[[], None], None] = {}
        """Workers that take what they can at once, on the loop, and need no waking."""
        self.in_processes = 0
        """How many of its calls processes have. Each takes only its share in advance."""
        self._idle_tasks: list[asyncio.Future[None]] = []
        self._idle_threads: deque[threading.Lock] = deque()

    def wake_workers(self) -> int:
        """Wake a worker for each waiting call. Return how many are left without one.

        For quick calls one thread is faster than several. If they turn out to be slow, the other
        threads notice when they have lingered.
        """
        for take_calls in self.takers:
            if self.waiting:
                take_calls()
        calls = len(self.waiting)
        threads = min(calls, len(self._idle_threads))
        self._wake_threads(min(threads, 1) if self.are_calls_quick else threads)
        calls -= threads
        while calls and self._idle_tasks:
            resolve(self._idle_tasks.pop())
            calls -= 1
        return calls

    def _wake_threads(self, count: int) -> None:
        for _ in range(count):
            try:
                self._idle_threads.popleft().release()
            except IndexError:  # it has just stopped waiting, and looks for a call as it does so
                return

    def put_back(self, calls: list[Call]) -> None:
        """Return calls that a worker took and did not start."""
        if calls:
            self.waiting.extendleft(reversed(calls))
            self.wake_workers()

    def close(self) -> None:
        """Start no more of its calls, and let the idle workers go."""
        self.is_closed = True
        self.waiting.clear()
        self._wake_threads(len(self._idle_threads))
        while self._idle_tasks:
            resolve(self._idle_tasks.pop())

    async def wait(self) -> bool:
        """Wait until there is a call to take, or return False if there never will be."""
        while not self.waiting and not self.is_closed:
            future = asyncio.get_running_loop().create_future()
            self._idle_tasks.append(future)
            await future
        return bool(self.waiting)

    def linger(self) -> bool:
        """Wait a moment, in a thread. Return whether to look for a call again."""
        if self.is_closed:
            return False
        asleep = threading.Lock()
        asleep.acquire()
        self._idle_threads.append(asleep)
        if not self.waiting and asleep.acquire(timeout=_LINGER_SECONDS):
            return True
        with contextlib.suppress(ValueError, IndexError):  # it has just been woken
            self._idle_threads.remove(asleep)
        return bool(self.waiting)


class Gate:
    """While it is shut, no call of a pool starts.

    A worker shuts it as soon as a call fails, in whatever thread. It opens again once the loop has
    decided that the failure does not end the run.
    """

    def __init__(self) -> None:
        self.shut_by: set[object] = set()
        self._waiters: list[asyncio.Future[None]] = []

    def shut(self, who: object) -> None:
        self.shut_by.add(who)

    def open(self, who: object) -> None:
        self.shut_by.discard(who)
        if not self.shut_by:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                resolve(waiter)

    async def wait(self) -> None:
        while self.shut_by:
            self._waiters.append(asyncio.get_running_loop().create_future())
            await self._waiters[-1]

    def close(self) -> None:
        """Free what it holds, once its workers have ended."""

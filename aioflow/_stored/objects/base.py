"""A stored object, as one client knows it: the owner of a session.

Users hold its front. Once nobody does, and it has no keys to watch over, it leaves the store, so
that it costs nothing.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, ClassVar, NamedTuple, TypeVar

from aioflow._base.closing import deleted
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.user_types import UserTypes
from aioflow._objects.front import Front, Storage
from aioflow._objects.settings import Settings
from aioflow._stored.client.call import Call
from aioflow._stored.client.machine import Exchange
from aioflow._stored.client.messages import Answer, Code, Request, Verdict
from aioflow._stored.client.session import Session
from aioflow._stored.home import Home
from aioflow._stored.keys import ObjectKeys
from aioflow._stored.objects.calls import StoredCalls
from aioflow._stored.store import Connection
from aioflow._waiting.seam import Caller

T = TypeVar("T")
_UNUSED_SECONDS = 0.25
"""How long it stays without a front, for a program that opens it for each call."""


class Client(NamedTuple):
    """What the objects of one `connect` block share."""

    home: Home
    types: UserTypes
    name: str
    objects: set["StoredObject"]
    """Those whose sessions have yet to end."""


class StoredObject(StoredCalls):
    settings_type: ClassVar[Callable[..., Settings[Any]]]
    front_type: ClassVar[type[Front[Any]]]

    def __init__(
        self,
        settings: Settings[Any],
        client: Client,
        connection: Connection,
        keys: ObjectKeys,
        hello: Request,
    ) -> None:
        self.label, self.client = settings.label, client
        hello = {**hello, "client_name": client.name.encode("utf-8", "backslashreplace")}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unused = False
        self._leaving: Call | None = None
        super().__init__(
            settings, Session(self, client.home, connection, keys, hello), client.types
        )
        client.objects.add(self)

    def is_same_object(self, other: Storage[Any]) -> bool:
        """Even if another `connect` block has opened it. Keys have a random incarnation in them."""
        if not isinstance(other, StoredObject):
            return False
        ours, theirs = self.session, other.session
        return ours.keys == theirs.keys and ours.connection.path == theirs.connection.path

    # What a kind may add

    async def opened(self) -> None:
        """Hear that it was opened, perhaps again and with more callbacks."""

    @classmethod
    def require_storable(cls, settings: Any) -> None:
        """Refuse settings that work in one process only."""
        if settings.is_thread_safe:
            raise InvalidArgumentError(
                "on Redis or SQLite, threads share a plain `with connect(url)`, in place of "
                "thread_safe=True"
            )

    def must_stay(self, answer: Answer) -> bool:
        """Whether it has work to do even if nobody holds its front."""
        return bool(self._tasks) or self.session.machine.has_open_calls()

    # What the session tells

    def ticked(self, answer: Answer, reports: list[Exchange]) -> None:
        if answer.closed:
            self.note_closed(answer.reason)
        if self._unused and self.session.ended is None and not self.must_stay(answer):
            self.leave()

    def session_ended(self, verdict: Verdict) -> None:
        if verdict.code in (Code.RESET, Code.DELETED):
            self.note_closed(verdict.code is Code.DELETED and deleted(self.label).reason.encode())
        self.client.objects.discard(self)

    # Its life

    def in_background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something that must be finished before the client leaves."""
        task = self.client.home.spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def get_front(self, make: Callable[[Any], T]) -> T:
        """Return the front that someone holds, or a new one."""
        front: T = self.front() or make(self)
        self._unused, self.front = False, weakref.ref(front, self._front_dropped)
        return front

    def _front_dropped(self, _: object) -> None:
        """The garbage collector calls this, in any thread."""
        home = self.client.home
        if not home.closed and self.session.ended is None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                later = home.loop.call_later
                home.loop.call_soon_threadsafe(later, _UNUSED_SECONDS, self._check_unused)

    def _check_unused(self) -> None:
        self._unused = self.front() is None
        if self._unused:
            self.session.poke()

    def leave(self) -> Call:
        """Withdraw every call, and send what is owed, unless that has begun. Later calls fail."""
        if self._leaving is None:
            self._leaving = Call(self.session, "leave()", {"op": "leave"}, is_shielded=True)
            self._leaving.enlist(Caller())
            self.session.refuse_new_calls()
        return self._leaving

    async def finish_tasks(self) -> None:
        await self.catch_up()  # a verdict may start one
        while self._tasks:
            await asyncio.wait(self._tasks)

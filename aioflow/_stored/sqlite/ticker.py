"""Running a session's ticks on the file."""

from contextvars import Context

from aioflow._base.errors import BackendError
from aioflow._sqlite import errors
from aioflow._stored.sqlite import tables
from aioflow._stored.sqlite.database import Database
from aioflow._stored.sqlite.link import Link, WatchedJob
from aioflow._stored.sqlite.wake_ups import client_of
from aioflow._stored.store import Tick, TickSource


class SqliteTicker(WatchedJob):
    writes = True
    failures = 0
    _tick: Tick | None = None

    def __init__(self, link: Link, source: TickSource) -> None:
        self._link, self._source = link, source
        self._context = Context()
        self._disk_is_full = False
        self._channel: bytes | None = None

    # Ticks

    def is_in_an_outage(self) -> bool:
        return self.waited > self._link.patience

    def submit(self) -> None:
        """The calls of this turn of the loop go together."""
        self._link.home.loop.call_soon(self._send, context=self._context)

    def _send(self) -> None:
        link = self._link
        tick = self._source.next_tick(not self.failures, self._disk_is_full, link.was_away())
        self._tick, self.error, self.may_have_run = tick, None, False
        self.adds_data = tick.adds_data and not self._disk_is_full
        self.nbytes = len(tick.argument) + sum(len(data) for _, data in tick.chunks)
        link.submit(self)

    def work(self, database: Database) -> bytes | int:
        tick = self._tick
        assert tick is not None
        if self.adds_data:
            tables.put_chunks(database, tick.chunks)
        reply: bytes | int = database.run(tick.script, tick.prefix, [tick.argument])
        return reply

    def finish(self) -> None:
        reply, self.result, self._tick = self.result, None, None
        self.failures = self.age = self.waited = 0
        if self.error is not None:
            self._failed(self.error)
            return
        self._disk_is_full = False
        if isinstance(reply, int):  # if the object is gone, a notice may say why
            self._link.poll()
        self._source.answered(reply, None)

    def _failed(self, error: Exception) -> None:
        if not self.may_have_run:
            self._source.not_run()
        if errors.is_full(error) and self.adds_data:
            self._disk_is_full = True  # the script now refuses the writes, and does the rest
            self._send()
        else:
            self._disk_is_full = False
            self._source.refused(self._link.explained(error))

    def overdue(self) -> None:
        """A tick that is recalled gives its calls back, so they can time out or be cancelled."""
        self.failures += 1
        is_recalled = self._link.recall(self)
        if is_recalled and not self.may_have_run:
            self._source.not_run()
        if self.is_in_an_outage() and self._source.give_up(self._link.why_overdue(is_recalled)):
            return
        if is_recalled:
            self._send()

    def abort(self, error: BackendError) -> None:
        self._source.abort(error)

    # Wake-ups

    def listen(self, channel: bytes | None) -> None:
        if channel == self._channel:
            return
        if self._channel is not None:
            self._link.listeners.pop(client_of(self._channel), None)
        self._channel = channel
        if channel is not None:
            self._link.listeners[client_of(channel)] = self._source.hear
            self._link.home.loop.call_soon(self._source.hear, b"")

    async def wait_until_listening(self) -> None:
        """It does so from its first answer on."""

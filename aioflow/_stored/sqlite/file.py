"""One client's hold on the file: opening it, taking turns to write, and letting go for a fork.

SQLite notes in memory which locks its process holds. A forked child inherits the notes but not the
locks, and its own connections then lose committed writes. So no connection is open during a fork.
"""

import contextlib
import os
import sys
import threading
import weakref

from aioflow._base.errors import BackendError
from aioflow._stored.sqlite import schema
from aioflow._stored.sqlite.database import Database
from aioflow._stored.sqlite.location import Location
from aioflow._workers.forks import after_fork, around_fork

if sys.platform != "win32":
    import fcntl

HAS_FLOCK = sys.platform != "win32"


class File:
    def __init__(self, location: Location, may_create: bool) -> None:
        self._location, self._may_create = location, may_create
        self.in_use = threading.RLock()
        """Held for any use of `database`, but not while waiting for a turn."""
        self._database: Database | None = None
        self._identity: os.stat_result | None = None
        self._turns: int | None = None
        """A descriptor of SQLite's log, which SQLite itself never locks."""
        with _forks.lock:
            _forks.files.add(self)

    def database(self) -> Database:
        if self._database is None:
            if self._identity is None:
                schema.prepare(self._location, self._may_create)
                self._identity = os.stat(self._location.path)
            self.require_in_place()
            self._database = Database(self._location)
            if HAS_FLOCK:
                self.close_turns()
                self._turns = os.open(self._location.path + "-wal", os.O_RDONLY)
        return self._database

    def require_in_place(self) -> None:
        """SQLite would go on writing to a file that has no name any more."""
        if not self._is_in_place():
            self.close_database()
            raise BackendError(
                f"{self._location.name} was moved, deleted or replaced while it was open"
            )

    def _is_in_place(self) -> bool:
        assert self._identity is not None
        try:
            return os.path.samestat(self._identity, os.stat(self._location.path))
        except OSError as error:  # a process that has given up its rights cannot tell
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def close_database(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            if not self._is_in_place():  # SQLite would leave its log to the next file of this name
                database.move_log_into_file(and_empty_it=True)
            database.sql.close()

    # SQLite's own lock is what keeps writers apart. But they can only poll for it, so that a busy
    # one starves the rest. They therefore line up with `flock` first.

    def wait_for_turn(self) -> None:
        if self._turns is not None:
            fcntl.flock(self._turns, fcntl.LOCK_EX)

    def end_turn(self) -> None:
        if self._turns is not None:
            fcntl.flock(self._turns, fcntl.LOCK_UN)

    def close_turns(self) -> None:
        descriptor, self._turns = self._turns, None
        if descriptor is not None:
            os.close(descriptor)


class _Forks:
    def __init__(self) -> None:
        self.files: weakref.WeakSet[File] = weakref.WeakSet()
        self.lock = threading.RLock()
        self._held: dict[int, contextlib.ExitStack] = {}
        """By thread, since several may fork at once."""

    def before(self) -> None:
        held = self._held[threading.get_ident()] = contextlib.ExitStack()
        held.enter_context(self.lock)
        for file in self.files:
            held.enter_context(file.in_use)
            file.close_database()

    def in_parent(self) -> None:
        self._held.pop(threading.get_ident()).close()

    def in_child(self) -> None:
        """Its copy of a descriptor would keep a killed parent's turn from ending."""
        for file in self.files:
            file.close_turns()
        self.files, self.lock, self._held = weakref.WeakSet(), threading.RLock(), {}


_forks = _Forks()
around_fork(_forks.before, _forks.in_parent)
after_fork(_forks.in_child)

"""The source of a run with a checkpoint: it passes over what is done, and has the rest recorded."""

import asyncio
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._flow.checkpoint.keys import KeyFunction, StoredKey, stored_key
from aioflow._flow.pipeline.borrowing import lenders_of
from aioflow._flow.pipeline.engine import Engine
from aioflow._flow.pipeline.item import Item
from aioflow._flow.pipeline.source import Source, SourceOptions
from aioflow._objects.blocking import unblocked
from aioflow._sqlite.location import Location, real_path
from aioflow._workers.functions import ordinary

if TYPE_CHECKING:
    from aioflow._flow.checkpoint.checkpoint import Checkpoint

_PATHS = str, bytes, os.PathLike
_LEAST_AHEAD, _MOST_AHEAD = 32, 512
"""Each lookup is a trip to a thread. So it reads further ahead while most elements are done."""


class CheckpointSettings(NamedTuple):
    location: Location
    key: KeyFunction | None

    def new_checkpoint(self) -> "Checkpoint":
        from aioflow._flow.checkpoint.checkpoint import Checkpoint  # not every Python has sqlite3

        return Checkpoint(self.location)


def check_checkpoint(
    source: object, checkpoint: object, key: KeyFunction | None
) -> CheckpointSettings | None:
    arguments.callback("checkpoint_key", key)
    if checkpoint is None:
        if key is not None:
            raise InvalidArgumentError("checkpoint_key needs checkpoint, the path of a file")
        return None
    path = real_path(os.fsdecode(checkpoint)) if isinstance(checkpoint, _PATHS) else None
    if path is None:
        raise InvalidArgumentError(
            f"checkpoint must be the path of a file; got {arguments.brief(checkpoint)}"
        )
    if lenders_of(unblocked(source)[0]):
        raise InvalidArgumentError(
            "checkpoint is for an iterable. This source lends its elements, and itself keeps "
            "those that are not done; to survive a crash, get it from aioflow.connect()"
        )
    return CheckpointSettings(Location(path, "NORMAL", noun="checkpoint"), key)


class _Unrecorded:
    """Stands in the ledger for an element, as a loan would."""

    __slots__ = ("_key", "_record")
    failed_before = False

    def __init__(self, record: Callable[[StoredKey], None], key: StoredKey) -> None:
        self._record, self._key = record, key

    def acknowledge(self) -> None:
        self._record(self._key)

    def put_back(self, failure: Exception | None = None) -> None:
        """The next run will read it again."""


class ResumingSource(Source):
    def __init__(
        self,
        engine: Engine,
        source: object,
        options: SourceOptions,
        checkpoint: "Checkpoint",
        key: KeyFunction | None,
    ) -> None:
        super().__init__(engine, source, options)
        self._checkpoint, self._key = checkpoint, key
        checkpoint.on_written, checkpoint.on_failure = engine.doorbell.ring, engine.fail_at_any_time
        self.ledger.acknowledges_skipped = False
        self._ahead = _LEAST_AHEAD
        self._values: list[Any] = []
        """Those that were read, and have yet to be passed on or over."""
        self._keys: list[StoredKey] = []
        self._lookup: asyncio.Future[set[int]] | None = None
        self._has_bad_key = self._has_read_all = False

    def _wanted(self) -> int:
        if self._checkpoint.is_behind:
            return 0
        if not self._checkpoint.has_records:
            return super()._wanted()
        room = self._room(self._ahead) - self._unanswered - len(self._values)
        return room if 2 * room >= self._ahead else 0

    def pass_on(self, values: list[Any]) -> None:
        for value in () if self._has_bad_key else values:
            try:
                self._keys.append(stored_key(value, self._key))
            except Exception as error:
                self._has_bad_key, self.error = True, ordinary(error)
                self.drain()
                break
            self._values.append(value)
        self._go_on()

    def end(self) -> None:
        self._has_read_all = True
        self._go_on()

    def _go_on(self) -> None:
        if self._lookup is not None or self.engine.is_halted:
            return
        if self._keys and self._checkpoint.has_records:
            count = min(len(self._keys), self._ahead // 2)  # the other half is read meanwhile
            self._lookup = self._checkpoint.find(self._keys[:count])
            self._lookup.add_done_callback(lambda lookup: self._hear(lookup, count))
            return
        self._sort_out(len(self._keys), done=set())
        if self._has_read_all:
            super().end()

    def _hear(self, lookup: asyncio.Future[set[int]], count: int) -> None:
        self._lookup = None
        if (error := lookup.exception()) is not None:
            self.engine.fail(error)
        elif not self.engine.is_halted:
            done = lookup.result()
            ahead = self._ahead * 2 if 2 * len(done) > count else self._ahead // 2
            self._ahead = min(max(ahead, _LEAST_AHEAD), _MOST_AHEAD)
            self._sort_out(count, done)
            self._go_on()
            self.engine.doorbell.ring()

    def _sort_out(self, count: int, done: set[int]) -> None:
        """Pass on the first so many values, but for those at the places in `done`."""
        record, values, keys = self._checkpoint.record, self._values, self._keys
        items = [
            Item(values[place], (_Unrecorded(record, keys[place]),))
            for place in range(count)
            if place not in done
        ]
        del values[:count], keys[:count]
        self.ledger.add([item.loans[0] for item in items])
        self.ready.extend(items)
        self.tally.done += len(items)
        self.tally.resumed += len(done)

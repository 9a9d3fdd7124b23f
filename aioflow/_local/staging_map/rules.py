"""A map whose readers wait for a key.

Invariants:
- A complete key is claimed by nobody, by one woken unstage, or by woken peeks.
- No reader waits for a key that is complete and that it could claim.
- A waiting stage does not fit, and no reader is waiting for its key.
- After a close, no reader waits for a key that is neither there, nor begun, nor being staged.
"""

from collections.abc import Coroutine, Hashable, Sequence
from math import inf
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError
from aioflow._contract.iteration import Readable
from aioflow._contract.staging_map import Indices, MapParts, Sizeof, map_limits
from aioflow._contract.statistics import MapStatistics
from aioflow._elements.ranking import check_rank
from aioflow._local.expiry import Expired, Expiring, OnExpire, expired
from aioflow._local.staging_map.store import Entry, MapStore
from aioflow._waiting.keyed_lines import ANY_KEY, KeyedRead, KeyedReaders, KeyedWrite, KeyedWriters
from aioflow._waiting.line import Line


class _Stage(KeyedWrite):
    def __init__(self, entry: Entry, nbytes: int, slot: bool, urgent: bool) -> None:
        self.entry = entry
        self.keys = (entry.key,)
        self.want, self.slot, self.urgent = nbytes, slot, urgent

    def describe(self) -> str:
        return f"stage({brief(self.entry.key)}) of {self.want} bytes"


class _Stages(KeyedWriters[_Stage]):
    def __init__(self, slotted: bool, readers: KeyedReaders) -> None:
        super().__init__(slotted)
        self._readers = readers

    def remove(self, waiter: _Stage) -> None:
        """A reader of a closed map may have been waiting for this stage alone."""
        super().remove(waiter)
        if waiter.entry.key in self._readers.by_key:
            self._readers.changed.append(waiter.entry.key)


class _Read(KeyedRead):
    def __init__(self, key: Hashable, shares: bool) -> None:
        self.key = key
        self.shares = shares

    def describe(self) -> str:
        if self.key is ANY_KEY:
            return "unstage_no_key()"
        return f"{'peek' if self.shares else 'unstage'}({brief(self.key)})"


class StagingMap(Expiring, Readable[tuple[Any, Any]]):
    """Holds values by key until a reader takes them. A key may be staged in parts.

    After `close`, new keys are refused while the missing parts of known keys still go in.
    """

    _writers: _Stages
    _readers: KeyedReaders

    def __init__(
        self,
        dtypes: Any = None,
        shapes: Any = None,
        *,
        capacity: int | None = None,
        memory_limit: int | None = None,
        ordered: bool = False,
        sizeof: Sizeof | None = None,
        ttl_ms: float | None = None,
        on_expire: OnExpire | None = None,
        name: str | None = None,
        shared_name: str | None = None,
        container: str = "",
    ) -> None:
        super().__init__(name, shared_name, container)
        self._parts = MapParts(self._label, dtypes, shapes, sizeof)
        limits = map_limits(capacity, memory_limit, ordered)
        self._settings |= self._parts.schema.settings() | limits
        self._capacity: float = limits["capacity"] or inf
        self._memory_limit: float = limits["memory_limit"] or inf
        self._ordered = limits["ordered"]
        self._open_expiry(ttl_ms, on_expire)
        self._store = MapStore(self._parts.schema.width)
        self._readers = KeyedReaders()
        self._writers = _Stages(self._capacity < inf, self._readers)
        self._total_out = 0
        self._last_rank: Any = None

    def _adopt_callbacks(self, other: Any) -> None:
        super()._adopt_callbacks(other)
        self._parts.sizeof = self._parts.sizeof or other._parts.sizeof

    # Writing

    async def stage(
        self,
        key: Hashable,
        values: Any,
        *,
        indices: Indices = None,
        timeout_ms: float | None = None,
    ) -> None:
        """Wait for room, then store a key's values, or those of its components in `indices`.

        A stage whose key a reader is waiting for never waits for room.

        Raises:
            InvalidArgumentError: The key, or one of these components, is already there.
            ResourceExhaustedError: The key's parts can never fit `memory_limit`.
            ClosedError: The map is closed and the key is new, or the close was cancelling.

        Cancellation:
            A call that is cancelled or times out stores nothing.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        entry, nbytes = self._admit(key, values, indices)
        if self._writers.budget and self._fits(entry, nbytes):
            self._writers.budget -= 1
        else:
            await self._wait(self._writers, _Stage(entry, nbytes, *self._needs(entry)), timeout)
        self._add(entry)

    def stage_nowait(self, key: Hashable, values: Any, *, indices: Indices = None) -> None:
        """As `stage`, but raise `WouldBlockError` in place of waiting."""
        entry, nbytes = self._admit(key, values, indices)
        if not self._fits(entry, nbytes):
            self._without_waiting(self._writers, _Stage(entry, nbytes, *self._needs(entry)))
        self._add(entry)

    def _admit(self, key: Hashable, values: Any, indices: Indices) -> tuple[Entry, int]:
        """Check a stage, and refuse one that can never go in."""
        arguments.key(self._label, key)
        parts = self._parts.check(values, indices)
        sizes = {}
        nbytes = 0
        for place, cell in parts.items():
            size = sizes[place] = self._parts.weigh(place, cell)
            nbytes += size
        entry = Entry(key, parts, sizes)
        if self._closure.closed and (self._closure.cancelled or key not in self._store.partial):
            raise self._closure.refused_write()
        error = self._refusal(entry, nbytes)
        if error is not None:
            raise error
        self._guard()
        if self._ordered:
            peer = self._last_rank if self._leftovers() or self._writers.by_key else None
            entry.rank = check_rank(f"{self._label} is ordered, and key", key, peer)
        return entry, nbytes

    def _refusal(self, new: Entry, nbytes: int) -> FlowError | None:
        begun = self._store.partial.get(new.key)
        if new.key in self._store.complete or (begun and begun.parts.keys() & new.parts.keys()):
            return self._parts.already_staged(new.key)
        if begun is not None:
            nbytes += sum(begun.sizes.values())
        if nbytes > self._memory_limit:
            return self._parts.too_large(new.key, nbytes, self._memory_limit)
        return None

    def _needs(self, new: Entry) -> tuple[bool, bool]:
        """Return whether a stage would complete its key, and whether a reader waits for that."""
        begun = self._store.partial.get(new.key)
        completes = len(new.parts) + (len(begun.parts) if begun else 0) == self._store.width
        return completes, new.key in self._readers.by_key

    def _fits(self, new: Entry, nbytes: int) -> bool:
        """Whether there is room even for a stage that completes its key, or no need of any."""
        return new.key in self._readers.by_key or (
            self._store.nbytes + self._writers.held + nbytes <= self._memory_limit
            and len(self._store.complete) + self._writers.held_slots < self._capacity
        )

    def _add(self, new: Entry) -> None:
        if self._ttl is not None and new.key not in self._store.partial:
            self._start_clocks((new.key,))
        self._store.add(new)
        self._last_rank = new.rank
        if self._readers.waiting or self._writers.by_key:
            self._readers.changed.append(new.key)
            self._settle()

    async def discard(self, key: Hashable) -> bool:
        """Drop a key, complete or not, unreported. Return whether it was there. Never suspends."""
        arguments.key(self._label, key)
        self._guard()
        found = key in self._store.complete or key in self._store.partial
        if found:
            self._drop([key])
            self._settle()
        return found

    async def clear(self) -> None:
        """Drop every key, unreported. Readers that were woken wait again. Never suspends."""
        self._guard()
        for read in reversed(list(self._readers.woken)):
            self._readers.revoke(read)
        self._drop([*self._store.complete, *self._store.partial])
        self._settle()

    def _drop(self, keys: list[Hashable]) -> list[Expired]:
        for key in keys:
            for read in reversed(list(self._readers.claims.get(key, ()))):
                self._readers.revoke(read)
        self._stop_clocks(keys)
        self._readers.changed += keys
        return [expired(key, self._parts.schema.names, self._store.drop(key)) for key in keys]

    def _expire(self, keys: list[Hashable]) -> None:
        claims = self._readers.claims
        for key in keys:
            if key in claims:
                self._store.complete[key].overdue = True
        self._report(self._drop([key for key in keys if key not in claims]))

    # Reading

    async def unstage(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        """Wait until a key is complete, then remove and return its values, or those in `indices`.

        Raises:
            InvalidArgumentError: A wanted component was already unstaged.
            OutOfRangeError: The map is closed and the key can no longer come.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = None if timeout_ms is None else arguments.timeout(timeout_ms)
        places = self._parts.positions(indices)
        if not self._may_read(key):
            await self._wait(self._readers, _Read(key, shares=False), timeout)
        return self._deliver(self._store.complete[key], places, remove=True)

    async def peek(
        self, key: Hashable, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> Any:
        """As `unstage`, but leave the values there, and return read-only views of arrays.

        Cancellation:
            Changes nothing.
        """
        timeout = arguments.timeout(timeout_ms)
        places = self._parts.positions(indices)
        if not self._may_read(key):
            await self._wait(self._readers, _Read(key, shares=True), timeout)
        return self._deliver(self._store.complete[key], places, remove=False)

    async def unstage_no_key(
        self, *, indices: Indices = None, timeout_ms: float | None = None
    ) -> tuple[Any, Any]:
        """As `unstage`, of the oldest complete key (the smallest, if ordered): `(key, values)`.

        Raises:
            OutOfRangeError: The map is closed, and no key is there or can still come.

        Cancellation:
            A call that is cancelled or times out removes nothing, and passes its turn on.
        """
        timeout = arguments.timeout(timeout_ms)
        places = self._parts.positions(indices)
        claims = self._readers.claims
        entry = self._store.first(claims)
        if entry is None or not self._may_read(entry.key):
            read = _Read(ANY_KEY, shares=False)
            await self._wait(self._readers, read, timeout)
            entry = self._store.complete[read.claim]
            if self._ordered and not entry.overdue:  # a smaller key may have come since
                self._store.offer(entry)
                entry = self._store.first(claims) or entry
        return entry.key, self._deliver(entry, places, remove=True)

    def _may_read(self, key: Hashable) -> bool:
        arguments.key(self._label, key)
        self._guard()
        readers = self._readers
        if key not in self._store.complete or key in readers.claims or not readers.budget:
            return False
        readers.budget -= 1
        return True

    def _deliver(self, entry: Entry, places: Sequence[int], remove: bool) -> Any:
        try:
            if len(entry.parts) < self._store.width and not entry.parts.keys() >= set(places):
                raise self._parts.already_taken(entry.key)
            if not remove:
                entry.peeked = True
                cells = [self._parts.read_only(place, entry.parts[place]) for place in places]
                return self._parts.pack(places, cells)
            cells = self._store.take(entry, places)
            if entry.peeked:  # the reader may write to its arrays, which a peek still views
                components = self._parts.schema.components
                cells = [components[p].copy(cell) for p, cell in zip(places, cells, strict=True)]
            if not entry.parts:
                self._total_out += 1
                if self._ttl is not None:
                    self._stop_clocks((entry.key,))
            return self._parts.pack(places, cells)
        finally:
            self._settle()

    def _read_one(self) -> Coroutine[Any, Any, tuple[Any, Any]]:
        return self.unstage_no_key()

    # Looking

    async def size(self) -> int:
        """Count the complete keys. Never suspends."""
        return self.statistics_nowait().size

    async def incomplete_size(self) -> int:
        """Count the keys that lack a component. Never suspends."""
        return self.statistics_nowait().incomplete

    async def statistics(self) -> MapStatistics:
        """Return a snapshot. The totals count complete keys. Never suspends."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> MapStatistics:
        """As `statistics`, for callbacks."""
        self._follow_loop()
        store = self._store
        return MapStatistics(
            *self._counts(len(store.complete), store.completions, self._total_out),
            incomplete=len(store.partial),
            expired=self._expired,
            nbytes=store.nbytes,
        )

    def _leftovers(self) -> int:
        return len(self._store.complete) + len(self._store.partial)

    # The rules

    def _settle(self) -> None:
        readers, writers = self._readers, self._writers
        overdue: list[Expired] = []
        while readers.changed or readers.waiting or writers.waiting:
            while readers.changed:
                keys, readers.changed = readers.changed, []
                for key in keys if len(keys) == 1 else dict.fromkeys(keys):
                    entry = self._serve_key(key)
                    if entry is not None and entry.overdue and key not in readers.claims:
                        overdue += self._drop([key])
                    if key in writers.by_key:
                        self._recount(key)
            if writers.waiting:
                self._serve(writers)
            if ANY_KEY in readers.by_key:
                self._serve_keyless()
            if not readers.changed:
                break
        if overdue:
            self._report(overdue)

    def _serve(self, line: Line[Any]) -> None:
        store = self._store
        if line is self._writers:
            slots = self._capacity - len(store.complete)
            self._writers.serve(self._memory_limit - store.nbytes, slots)
        else:
            for key in self._readers.changed.copy():
                self._serve_key(key)
            self._serve_keyless()

    def _recount(self, key: Hashable) -> None:
        for write in list(self._writers.by_key[key]):
            error = self._refusal(write.entry, write.want)
            if error is None:
                self._writers.recount(write, write.want, *self._needs(write.entry))
            else:
                self._writers.fail(write, error)

    def _serve_key(self, key: Hashable) -> Entry | None:
        readers = self._readers
        entry = self._store.complete.get(key)
        if entry is None:
            if self._closure.closed and key is not ANY_KEY and not self._may_come(key):
                self._end_readers(key)
            return None
        while key in readers.by_key:
            read = next(iter(readers.by_key[key]))
            claimants = readers.claims.get(key)
            if claimants and not (read.shares and next(iter(claimants)).shares):
                break
            keyless = None if claimants else readers.first(ANY_KEY)
            if keyless is not None and keyless.ticket < read.ticket:
                read = keyless
            read.claim = key
            readers.grant(read, 1)
        if key not in readers.claims:
            self._store.offer(entry)
        return entry

    def _serve_keyless(self) -> None:
        readers = self._readers
        while (read := readers.first(ANY_KEY)) is not None:
            entry = self._store.first(readers.claims)
            if entry is None:
                if self._closure.closed and not self._leftovers() and not self._writers.by_key:
                    self._end_readers(ANY_KEY)
                return
            read.claim = entry.key
            readers.grant(read, 1)

    def _may_come(self, key: Hashable) -> bool:
        return key in self._store.partial or key in self._writers.by_key

    def _end_readers(self, key: Hashable) -> None:
        for read in list(self._readers.by_key.get(key, ())):
            self._readers.fail(read, self._closure.ended_read(read.describe()))

    def _after_close(self) -> None:
        self._readers.changed += self._readers.by_key
        self._expire(list(self._store.partial) if self._closure.cancelled else [])

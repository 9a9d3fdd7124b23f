"""A map whose readers wait for a key.

Invariants:
- A complete key is claimed by nobody, by one woken unstage, or by woken peeks.
- No reader waits for a key that is complete and that it could claim.
- A waiting stage does not fit, and no reader is waiting for its key.
- After a close, no reader waits for a key that is neither there, nor begun, nor being staged.
"""

from collections.abc import Hashable, Sequence
from math import inf
from threading import get_ident
from typing import Any

from aioflow._base.errors import FlowError
from aioflow._base.statistics import MapStatistics
from aioflow._elements.ranking import check_rank
from aioflow._memory.expiry import Expiry
from aioflow._memory.staging_map.replies import Replies, SoleRead
from aioflow._memory.staging_map.store import Entry, MapStore
from aioflow._memory.storage import MemoryStorage
from aioflow._objects.expiry import Expired, expired
from aioflow._objects.map_settings import MapSettings
from aioflow._waiting.keyed_lines import ANY_KEY, KeyedReaders, KeyedWrite, KeyedWriters
from aioflow._waiting.line import Ending, Line, WaitingCall
from aioflow._waiting.rules import Rules


class WaitingStage(KeyedWrite):
    entry: Entry


class _Stages(KeyedWriters[WaitingStage]):
    def __init__(self, slotted: bool, readers: KeyedReaders) -> None:
        super().__init__(slotted)
        self._readers = readers

    def remove(self, waiter: WaitingStage) -> None:
        """A reader of a closed map may have been waiting for this stage alone."""
        super().remove(waiter)
        if waiter.entry.key in self._readers.by_key:
            self._readers.changed.append(waiter.entry.key)


class MapRules(MemoryStorage[MapStatistics]):
    settings: MapSettings
    writers: _Stages
    readers: KeyedReaders

    def __init__(self, settings: MapSettings) -> None:
        options, readers = settings.options, KeyedReaders()
        may_be_resized = settings.names.shared_name is not None
        super().__init__(
            settings, _Stages(bool(options["capacity"]) or may_be_resized, readers), readers
        )
        self.expiry = Expiry(self.label, options, self._expire, self._forgotten)
        self.timers = self.expiry.timers
        self._capacity: float = options["capacity"] or inf
        self._memory_limit: float = options["memory_limit"] or inf
        self._ordered = options["ordered"]
        self._store = MapStore(settings.schema.width)
        self.total_out = self._dropped = 0
        self._last_rank: Any = None
        self.replies = Replies()
        self._judges_every_stage = bool(
            self._ordered or options["memory_limit"] or self.expiry.memory is not None
        )

    def apply_capacity(self, capacity: int | None) -> None:
        self._capacity = capacity or inf
        self.settle()

    # The fast path in `replies`

    def may_wait_aside(self, key: Hashable) -> bool:
        """Whether the key is new to the map, and nobody else could care when it comes."""
        if self._judges_every_stage or self.closure.closed or self.writers.waiting:
            return False
        if self.timers:
            super().guard()
        return not (
            key in self.replies.reads
            or key in self._store.complete
            or key in self._store.partial
            or key in self.writers.by_key
            or key in self.readers.by_key
            or ANY_KEY in self.readers.by_key
        )

    def gives_aside(self, new: Entry) -> bool:
        store = self._store
        if len(new.parts) < store.width or self.thread != get_ident() or not self.replies.give(new):
            return False
        new.completed = store.completions = store.completions + 1
        return True

    def take_in(self, read: SoleRead) -> None:
        self.replies.remove(read)
        self.readers.add(read)
        if read.reply is not None:
            self.add(read.reply)

    def guard(self) -> None:
        super().guard()
        if reads := self.replies.reads:
            for read in list(reads.values()):
                self.take_in(read)
            reads.clear()  # or the next walk would pass all the emptied places again

    def guard_key(self, key: Hashable) -> None:
        """As `guard`, for a call that concerns one key alone."""
        Rules.guard(self)
        if key in self.replies.reads:
            self.take_in(self.replies.reads[key])

    def waiters(self) -> list[WaitingCall]:
        return [*super().waiters(), *self.replies.reads.values()]

    def has_waiters(self) -> bool:
        return super().has_waiters() or bool(self.replies.reads)

    # Writing

    def can_put(self, new: Entry) -> bool:
        """Refuse a stage that can never go in. Return whether it surely need not wait."""
        if self._capacity == inf:
            self.guard_key(new.key)
        else:
            self.guard()
        given = new
        if self.expiry.memory is not None:
            new = self._without_repeats(given)
        store, writers = self._store, self.writers
        is_new = new.parts and new.key not in store.partial
        if self.closure.closed and (self.closure.cancelled or is_new):
            raise self.closure.refused_write()
        error = self._refusal(new) if new.parts else None
        if error is not None:
            raise error
        if self._ordered:
            peer = self._last_rank if self.leftovers() or writers.by_key else None
            given.rank = check_rank(f"{self.label} is ordered, and key", new.key, peer)
        return (
            not new.parts
            or new.key in self.readers.by_key
            or (
                store.nbytes + writers.held + new.nbytes <= self._memory_limit
                and len(store.complete) + writers.held_slots < self._capacity
            )
        )

    def _without_repeats(self, new: Entry) -> Entry:
        """Return the parts that are not to be dropped under `remember_ms`."""
        memory, store = self.expiry.memory, self._store
        if memory is None:
            return new
        begun = store.partial.get(new.key)
        late = new.key in memory or new.key in store.complete
        places = [p for p in new.parts if not late and not (begun and p in begun.parts)]
        sizes = {place: new.sizes[place] for place in places}
        kept = Entry(new.key, {p: new.parts[p] for p in places}, sizes, sum(sizes.values()))
        kept.rank = new.rank
        return kept

    def _refusal(self, new: Entry) -> FlowError | None:
        begun = self._store.partial.get(new.key)
        if new.key in self._store.complete or (begun and begun.parts.keys() & new.parts.keys()):
            return self.settings.already_staged(new.key)
        nbytes = new.nbytes + (begun.nbytes if begun else 0)
        if nbytes > self._memory_limit:
            return self.settings.too_large(new.key, nbytes)
        return None

    def needs(self, new: Entry) -> tuple[int, bool, bool]:
        """Return a stage's bytes, whether it completes its key, and whether it need not fit."""
        new = self._without_repeats(new)
        if not new.parts:
            return 0, False, True
        begun = self._store.partial.get(new.key)
        completes = len(new.parts) + (len(begun.parts) if begun else 0) == self._store.width
        return new.nbytes, completes, new.key in self.readers.by_key

    def add(self, new: Entry) -> None:
        if self.timers:
            self._add_timed(new)
        else:
            self._store.add(new)
        self._last_rank = new.rank
        if self.readers.waiting or self.writers.by_key:
            self.readers.changed.append(new.key)
            self.settle()

    def _add_timed(self, given: Entry) -> None:
        new = self._without_repeats(given)
        self._dropped += len(given.parts) - len(new.parts)
        if new.parts:
            is_new = new.key not in self._store.partial
            self._store.add(new)
            if is_new:
                self.expiry.start((new.key,))
            if new.key in self._store.complete:
                self.expiry.remember((new.key,))

    def _forgotten(self, keys: list[Hashable]) -> None:
        self.readers.changed += [key for key in keys if key in self.writers.by_key]
        self.settle()

    # Reading

    def can_take(self, key: Hashable) -> bool:
        """Whether a read of this key need not wait."""
        if key not in self._store.complete or key in self.readers.claims:
            return False
        self.guard_key(key)
        return True

    def first_unclaimed(self) -> Entry | None:
        self.guard()
        return self._store.first(self.readers.claims)

    def best_key(self, claim: Hashable) -> Hashable:
        """Return the key that was held for a keyless read, or a smaller one that came since."""
        entry = self._store.complete[claim]
        if self._ordered and not entry.overdue:
            self._store.offer(entry)
            entry = self._store.first(self.readers.claims) or entry
        return entry.key

    def _having(self, key: Hashable, places: Sequence[int]) -> Entry:
        entry = self._store.complete[key]
        if len(entry.parts) < self._store.width and not entry.parts.keys() >= set(places):
            raise self.settings.already_taken(key)
        return entry

    def take(self, key: Hashable, places: Sequence[int]) -> Any:
        entry = self._having(key, places)
        cells = self._store.take(entry, places)
        if entry.peeked:  # the reader may write to its arrays, which a peek still views
            components = self.settings.schema.components
            cells = [components[p].copy(cell) for p, cell in zip(places, cells, strict=True)]
        if not entry.parts:
            self.total_out += 1
            if self.timers:
                self.expiry.stop((key,))
        self.settle()
        return self.settings.pack(places, cells)

    def view(self, key: Hashable, places: Sequence[int]) -> Any:
        entry = self._having(key, places)
        entry.peeked = True
        cells = [self.settings.read_only(place, entry.parts[place]) for place in places]
        self.settle()
        return self.settings.pack(places, cells)

    # Dropping

    def drop_key(self, key: Hashable) -> bool:
        self.guard()
        found = key in self._store.complete or key in self._store.partial
        if found:
            self._drop([key])
            self.settle()
        return found

    def drop_all(self) -> None:
        self.guard()
        for read in reversed(list(self.readers.woken)):
            self.readers.revoke(read)
        self._drop([*self._store.complete, *self._store.partial])
        self.settle()

    def _drop(self, keys: list[Hashable]) -> list[Expired]:
        for key in keys:
            for read in reversed(list(self.readers.claims.get(key, ()))):
                self.readers.revoke(read)
        self.expiry.stop(keys)
        self.readers.changed += keys
        return [expired(key, self.settings.schema.names, self._store.drop(key)) for key in keys]

    def _expire(self, keys: list[Hashable]) -> None:
        claims = self.readers.claims
        for key in keys:
            if key in claims:
                self._store.complete[key].overdue = True
        self.expiry.remember(keys)
        ended = self._drop([key for key in keys if key not in claims])
        self.settle()
        self.call_back(self.expiry.count(ended))

    # Counting

    def statistics(self) -> MapStatistics:
        store, replies = self._store, self.replies
        return MapStatistics(
            size=len(store.complete) + replies.given,
            capacity=self.max_size,
            closed=self.closure.closed,
            waiting_writers=self.writers.count(),
            waiting_readers=self.readers.count() + len(replies.reads),
            total_in=store.completions,
            total_out=self.total_out,
            incomplete=len(store.partial),
            expired=self.expiry.total,
            nbytes=store.nbytes + replies.nbytes,
            dropped=self._dropped,
        )

    def leftovers(self) -> int:
        return len(self._store.complete) + len(self._store.partial) + self.replies.given

    # Serving

    def settle(self) -> None:
        readers, writers = self.readers, self.writers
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
                self.serve(writers)
            if ANY_KEY in readers.by_key:
                self._serve_keyless()
            if not readers.changed:
                break
        if overdue:
            self.call_back(self.expiry.count(overdue))

    def serve(self, line: Line[Any]) -> None:
        store = self._store
        if line is self.writers:
            slots = self._capacity - len(store.complete)
            self.writers.serve(self._memory_limit - store.nbytes, slots)
        else:
            for key in self.readers.changed.copy():
                self._serve_key(key)
            self._serve_keyless()

    def _recount(self, key: Hashable) -> None:
        for write in list(self.writers.by_key[key]):
            new = self._without_repeats(write.entry)
            error = self._refusal(new) if new.parts else None
            if error is None:
                self.writers.recount(write, *self.needs(write.entry))
            else:
                self.writers.fail(write, error)

    def _serve_key(self, key: Hashable) -> Entry | None:
        readers = self.readers
        entry = self._store.complete.get(key)
        if entry is None:
            if self.closure.closed and key is not ANY_KEY and not self._may_come(key):
                self._end_readers(key)
            return None
        while key in readers.by_key:
            read = next(iter(readers.by_key[key]))
            claimants = readers.claims.get(key)
            if claimants and not (read.shares and next(iter(claimants)).shares):
                break
            keyless = readers.first(ANY_KEY)
            if keyless is not None and keyless.ticket < read.ticket:
                if claimants:
                    break
                read = keyless
            read.claim = key
            readers.grant(read, 1)
        if key not in readers.claims:
            self._store.offer(entry)
        return entry

    def _serve_keyless(self) -> None:
        readers = self.readers
        while (read := readers.first(ANY_KEY)) is not None:
            entry = self._store.first(readers.claims)
            if entry is None:
                if self.closure.closed and not self.leftovers() and not self.writers.by_key:
                    self._end_readers(ANY_KEY)
                return
            read.claim = entry.key
            readers.grant(read, 1)

    def _may_come(self, key: Hashable) -> bool:
        return key in self._store.partial or key in self.writers.by_key

    def _end_readers(self, key: Hashable) -> None:
        for read in list(self.readers.by_key.get(key, ())):
            self.readers.fail(read, self._ending)

    def after_close(self) -> None:
        self._ending = Ending(self.closure)
        self.readers.changed += self.readers.by_key
        self._expire(list(self._store.partial) if self.closure.cancelled else [])

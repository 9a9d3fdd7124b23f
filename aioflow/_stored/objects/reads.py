"""Reads and loans: calls that are granted pieces, and are ready once those are fetched."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from aioflow._base.arguments import FOR_EVER_MS
from aioflow._base.closing import reason_of
from aioflow._base.errors import (
    BackendError,
    BrokenError,
    FlowError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from aioflow._elements.user_types import UnreadableError
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, FollowUp, Request, Verdict
from aioflow._stored.codec.entries import Entry
from aioflow._stored.codec.payloads import Piece, size_of
from aioflow._stored.codec.values import MAX_BYTES, Bytes
from aioflow._stored.objects.calls import StoredCalls
from aioflow._waiting.seam import Loan, LoanTerms, Phase, RanDry, held_too_long

_FIRST_TOLERANCE_MS = 50
"""How long ago a granted element may have expired. In a backlog the next element is always about
to, so a read with no tolerance might never get one. It grows with each grant that is given back."""
_MOST_LOANS = 1000
"""In one grant, since the store rewrites all that is left of it whenever a part ends."""


class Decoder(NamedTuple):
    """How to make a result of a grant."""

    pieces: Callable[[Any], list[Piece]]
    value: Callable[[Any, Bytes, list[int]], Any]
    """Takes the grant, the bytes of its pieces, and the length of each."""


GRANT_ITSELF = Decoder(lambda grant: [], lambda grant, data, sizes: grant)
"""For a grant that holds no values."""


class Decoders(NamedTuple):
    """Those of a queue or a barrier."""

    one: Decoder
    many: Decoder
    """Gives a batch."""
    each: Decoder
    """Gives a list of positions, and one of elements."""


class Read(Call):
    _data: Bytes | None = None
    _trouble: BaseException | None = None
    _fetching: asyncio.Task[None] | None = None
    _expiry, _tolerance = math.inf, _FIRST_TOLERANCE_MS

    def __init__(self, stored: StoredCalls, what: str, request: Request, decoder: Decoder) -> None:
        super().__init__(stored.session, what, request)
        self.stored, self._decoder = stored, decoder
        self.entries = request.get("want", 1) if stored.has_costly_entries else 1
        stored.address(self)

    def decide(self, verdict: Verdict) -> None:
        if verdict.code is Code.OK and self.verdict is None and not self.cancelled:
            try:
                self._expiry = self.stored.expiry_of(verdict.value)
                self._gather(self._decoder.pieces(verdict.value))
            except Exception as error:
                self._trouble = error
        super().decide(verdict)

    def _gather(self, pieces: list[Piece]) -> None:
        self._sizes, self.entries = list(map(size_of, pieces)), len(pieces)
        if self._is_too_large():
            raise ResourceExhaustedError(
                f"{self.stored.label}: {self.what} is over the limit of {MAX_BYTES} bytes for "
                "one call on Redis or SQLite; nothing was removed"
            )
        self._data = self.session.blobs.at_hand(pieces)
        if self._data is None:
            self._fetching = self.session.home.spawn(self._fetch(pieces))
            self._fetching.add_done_callback(self._fetched)

    def _is_too_large(self) -> bool:
        """The server stops short only if the call allows it. One piece this large is corrupt."""
        exact_batch = self.request.get("want", 1) > 1 and not self.request["small"]
        return exact_batch and max(self._sizes) <= MAX_BYTES < sum(self._sizes)

    async def _fetch(self, pieces: list[Piece]) -> None:
        self._data = await self.session.blobs.fetch(pieces)

    def _fetched(self, task: asyncio.Task[None]) -> None:
        self._fetching = None
        self._trouble = self.session.home.disconnected() if task.cancelled() else task.exception()
        self.caller.wake()

    def ready(self) -> bool:
        """A grant that has expired meanwhile goes back, and the read begins again."""
        if self.verdict is None or self._fetching is not None:
            return False
        if self._expiry == math.inf or not self._has_expired():
            return True
        self._expiry, self._data, self._trouble = math.inf, None, None
        self._tolerance *= 4
        self.begin_again()
        return False

    def _has_expired(self) -> bool:
        """That happens if the grant has had to wait for this client."""
        session = self.session
        can_read_again = not self.cancelled and session.ended is None
        return can_read_again and session.store_clock.now() > self._expiry + self._tolerance

    def commit(self) -> Any:
        value = self.decoded()
        self.session.follow_up(FollowUp.ACKNOWLEDGE, self)
        return value

    def decoded(self) -> Any:
        """Return the result, or raise. The grant stays this client's."""
        verdict, data, self._data = self.verdict, self._data, None
        assert verdict is not None
        if verdict.code is not Code.OK:
            raise self.stored.error(self, verdict)
        self.session.require_held(self)
        try:
            if self._trouble is not None:
                raise self._trouble
            assert data is not None
            return self._decoder.value(verdict.value, data, self._sizes)
        except UnreadableError as error:
            what = f"{self.stored.label}: a stored value cannot be read here, and stays"
            raise InvalidArgumentError(f"{what}; {error}") from error.__cause__
        except (BackendError, ResourceExhaustedError, MemoryError):
            raise
        except Exception as error:
            raise self._corrupt(error) from None
        finally:
            self._trouble = None

    def _corrupt(self, error: Exception) -> FlowError:
        alone = self.request.get("want", 1) == 1
        if alone:  # or it would block every later read
            self.session.follow_up(FollowUp.ACKNOWLEDGE, self)
        fate = "it was removed" if alone else "read one at a time to remove it"
        return BackendError(
            f"{self.stored.label}: a stored value is corrupt ({error!r:.200}); {fate}"
        )

    def withdraw(self) -> None:
        if self._fetching is not None:
            self._fetching.cancel()
        super().withdraw()


class Borrow(Read):
    """A read that is its own `Loan`. Of a pipeline's, nobody waits for the acknowledgement."""

    failed_before = False
    time_alone: float | None = None

    def __init__(
        self, stored: StoredCalls, request: Request, decoder: Decoder, terms: LoanTerms
    ) -> None:
        request["lease"] = True
        if not terms.is_lease:
            request["carried"], request["flushes"] = True, terms.flushes
            request["unawaited"] = not terms.delays_end
            if stored.counts_attempts:
                request["isolates"] = True
        super().__init__(stored, terms.describe(), request, decoder)
        self._is_lease = terms.is_lease

    def time_left(self) -> float:
        return math.inf

    def commit(self) -> list[Loan[Any]]:
        assert self.verdict is not None
        if self.verdict.code is Code.DRY:
            self.stored.ran_dry(self.verdict)
            raise RanDry
        self.value = self.decoded()
        self._front = self.stored.front()  # the client must stay for as long as the loan
        if self.stored.counts_attempts:  # then an element that has failed comes alone
            entry = Entry(*self.verdict.value[0])
            self.failed_before = bool(entry.attempts)
            if entry.ms_alone is not False:
                self.time_alone = entry.ms_alone / 1000
        return [self]

    async def set_phase(self, phase: Phase) -> None:
        request: Request = {"op": "set_phase", "target": self.request["id"], "phase": phase}
        with contextlib.suppress(BrokenError):  # it was deleted
            await self.stored.change(request)

    def acknowledge(self) -> Awaitable[None] | None:
        if self._is_lease:
            return self.confirm()
        self.session.follow_up(FollowUp.ACKNOWLEDGE, self)
        return None

    async def confirm(self) -> None:
        try:
            self.session.home.require_home(self.stored.label)
        except BackendError:
            self.put_back()
            raise
        self.session.require_held(self)
        request: Request = {"op": "confirm", "target": self.request["id"]}
        had_gone_back = False
        try:
            with contextlib.suppress(BrokenError):  # it was deleted, so nothing can come back
                had_gone_back = await self.stored.change(
                    request, is_shielded=True, entries=self.entries
                )
        except (BackendError, asyncio.CancelledError):
            # The store is away. Unlike a call, a follow-up waits for it however long that takes.
            self.session.follow_up(FollowUp.ACKNOWLEDGE, self)
            raise
        if self.client != self.session.machine.client:
            self.session.require_held(self)
        if had_gone_back:
            raise held_too_long(self.stored.label)

    def put_back(self, failure: BaseException | None = None, position: int | None = None) -> None:
        reason = reason_of(failure)
        text = reason is not None and reason.encode()
        end = partial(self.session.follow_up, FollowUp.CANCEL, self, text, position)
        self.session.home.run_at_home(end)


class LimitedBorrow(Borrow):
    """A lease with a `max_hold`, which runs from the grant and on the store's clock."""

    def decide(self, verdict: Verdict) -> None:
        if verdict.code is Code.OK:
            self._granted_at, held = verdict.value
            verdict = Verdict(Code.OK, held)
        super().decide(verdict)

    def time_left(self) -> float:
        held_for: float = self.session.store_clock.now() - self._granted_at
        return (self.request["max_hold"] - held_for) / 1000

    def commit(self) -> list[Loan[Any]]:
        assert self.verdict is not None
        if self.verdict.code is Code.OK and self.time_left() <= 0:
            self.put_back(held_too_long())
            raise held_too_long(self.stored.label)
        return super().commit()


class BulkBorrow(Borrow):
    """One grant, with a loan for each element. Its decoder gives their positions and values."""

    def __init__(
        self, stored: StoredCalls, request: Request, decoder: Decoder, terms: LoanTerms
    ) -> None:
        request["shares"], request["least"] = True, 1
        super().__init__(stored, request, decoder, terms)

    def commit(self) -> list[Loan[Any]]:
        try:
            super().commit()
        except (FlowError, MemoryError):
            if not self.succeeded():
                raise
            # Perhaps one of them cannot be read. Those before it must come out first.
            self.stored.single_borrows_left = self.request["want"]
            self.withdraw()
            return []
        (positions, values), self.value = self.value, None
        if self.failed_before:  # then it came alone
            [self.value] = values
            return [self]
        return list(map(_ElementLoan, repeat(self), positions, values))


class _ElementLoan:
    __slots__ = ("_grant", "_position", "value")
    failed_before = False
    time_alone = None

    def __init__(self, grant: Borrow, position: int, value: object) -> None:
        self._grant, self._position, self.value = grant, position, value

    def time_left(self) -> float:
        return math.inf

    async def set_phase(self, phase: Phase) -> None:
        """It has no mark, so it has no phases."""

    def acknowledge(self) -> None:
        self._grant.session.follow_up(FollowUp.ACKNOWLEDGE, self._grant, False, self._position)

    def put_back(self, failure: Exception | None = None) -> None:
        self._grant.put_back(failure, self._position)


def borrow(
    stored: StoredCalls, request: Request, terms: LoanTerms, most_rows: int, decoders: Decoders
) -> Borrow:
    """Complete the request of a borrower from a queue or a barrier, and return its read."""
    most_loans = min(terms.most_loans, _MOST_LOANS, most_rows)
    if most_loans > 1 and not stored.single_borrows_left:
        request = counted_read(stored, request, most_loans, True, None, most_rows)
        return BulkBorrow(stored, request, decoders.each, terms)
    stored.single_borrows_left = max(0, stored.single_borrows_left - 1)
    request = counted_read(stored, request, terms.rows or 1, True, terms.linger, most_rows)
    decoder = decoders.many if terms.rows else decoders.one
    if terms.max_hold is None:
        return Borrow(stored, request, decoder, terms)
    request["max_hold"] = min(1000 * terms.max_hold, FOR_EVER_MS)
    return LimitedBorrow(stored, request, decoder, terms)


def counted_read(
    stored: StoredCalls, request: Request, want: int, small: bool, linger: float | None, most: int
) -> Request:
    """Complete the request of a reader of a queue or a barrier."""
    small = small or linger is not None
    if want > most and not small:
        raise ResourceExhaustedError(
            f"{stored.label}: {want} elements are over the limit of {most} for one call on Redis "
            "or SQLite"
        )
    request["want"] = request["least"] = min(want, most)
    request["small"] = small
    if linger is not None:
        request["linger"] = min(linger * 1000, FOR_EVER_MS)
    if linger == 0:
        request["least"] = 1
    return request

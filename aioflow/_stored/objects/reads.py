"""Reads and loans: calls that are granted pieces, and are ready once those are fetched."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from aioflow._base.closing import reason_of
from aioflow._base.errors import (
    BackendError,
    FlowError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from aioflow._elements.user_types import UnreadableError
from aioflow._stored.client.call import Call
from aioflow._stored.client.messages import Code, FollowUp, Request, Verdict
from aioflow._stored.codec.payloads import Piece, size_of
from aioflow._stored.codec.values import MAX_BYTES, Bytes
from aioflow._stored.objects.base import StoredObject
from aioflow._waiting.seam import Caller, Loan, LoanTerms, RanDry


class Decoder(NamedTuple):
    """How to make a result of a grant."""

    pieces: Callable[[Any], list[Piece]]
    value: Callable[[Any, Bytes, list[int]], Any]
    """Takes the grant, the bytes of its pieces, and the length of each."""


class Read(Call):
    _data: Bytes | None = None
    _trouble: BaseException | None = None
    _fetching: asyncio.Task[None] | None = None

    def __init__(self, stored: StoredObject, what: str, request: Request, decoder: Decoder) -> None:
        super().__init__(stored.session, what, request)
        self.stored, self._decoder = stored, decoder

    def decide(self, verdict: Verdict) -> None:
        if verdict.code is Code.OK and self.verdict is None and not self.cancelled:
            try:
                self._gather(self._decoder.pieces(verdict.value))
            except Exception as error:
                self._trouble = error
        super().decide(verdict)

    def _gather(self, pieces: list[Piece]) -> None:
        self._sizes = list(map(size_of, pieces))
        if self._is_too_large():
            raise ResourceExhaustedError(
                f"{self.stored.label}: {self.what} is over the limit of {MAX_BYTES} bytes for "
                "one call on Redis; nothing was removed"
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
        return self.verdict is not None and self._fetching is None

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

    def __init__(
        self, stored: StoredObject, request: Request, decoder: Decoder, terms: LoanTerms
    ) -> None:
        request["lease"] = True
        if not terms.is_lease:
            request["carried"], request["flushes"] = True, terms.flushes
            request["unawaited"] = not terms.delays_end
        super().__init__(stored, terms.describe(), request, decoder)
        self._is_lease = terms.is_lease

    def commit(self) -> list[Loan[Any]]:
        if self.verdict is not None and self.verdict.code is Code.DRY:
            raise RanDry
        self.value = self.decoded()
        self._front = self.stored.front()  # the client must stay for as long as the loan
        return [self]

    @property
    def failed_before(self) -> bool:
        if self.verdict is None or not self.stored.settings.shared.get("max_attempts"):
            return False
        return any(entry[2:] for entry in self.verdict.value)

    def acknowledge(self) -> Awaitable[None] | None:
        if self._is_lease:
            return self._confirm()
        self.session.follow_up(FollowUp.ACKNOWLEDGE, self)
        return None

    async def _confirm(self) -> None:
        try:
            self.session.home.require_home(self.stored.label)
        except BackendError:
            self.put_back()
            raise
        self.session.require_held(self)
        await self.stored.change({"op": "confirm", "target": self.request["id"]}, is_shielded=True)
        if self.client != self.session.machine.client:
            self.session.require_held(self)

    def put_back(self, failure: Exception | None = None) -> None:
        self.session.home.run_at_home(partial(self._put_back, reason_of(failure)))

    def _put_back(self, reason: str | None) -> None:
        if reason is None or self.client != self.session.machine.client:
            self.withdraw()
        else:
            text = reason.encode("utf-8", "replace")
            request: Request = {"op": "fail", "target": self.request["id"], "reason": text}
            Call(self.session, "lease()", request, is_shielded=True).enlist(Caller())


def counted_read(
    stored: StoredObject, request: Request, want: int, small: bool, linger: float | None, most: int
) -> Request:
    """Complete the request of a reader of a queue or a barrier."""
    small = small or linger is not None
    if want > most and not small:
        raise ResourceExhaustedError(
            f"{stored.label}: {want} elements are over the limit of {most} for one call on Redis"
        )
    request["want"] = request["least"] = min(want, most)
    request["small"] = small
    if linger is not None:
        request["linger"] = min(linger * 1000, 1e15)
    if linger == 0:
        request["least"] = 1
    return request

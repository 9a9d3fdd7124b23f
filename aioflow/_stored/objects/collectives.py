"""A member's part in `all_reduce` and `all_gather`.

Once a round has committed, every member can read every value, whoever dies. So each could work the
result out alone, and for a small one it does. For a large reduction, each works out one slice, and
they gather the slices in a second round. That is only a short cut: if it fails or takes too long,
each member works out the other slices too.
"""

import asyncio
import contextlib
from collections.abc import Hashable
from typing import Any, NamedTuple

from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError, InvalidArgumentError
from aioflow._elements.casting import Array
from aioflow._elements.user_types import UnreadableError
from aioflow._objects.broadcast import Combine, Contribution, other_result
from aioflow._stored import shared_memory
from aioflow._stored.client.call import OVERTIME_SECONDS
from aioflow._stored.client.messages import Request
from aioflow._stored.codec.payloads import Payload
from aioflow._stored.codec.values import Bytes, decode, encode
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.gathered import Gathered
from aioflow._stored.objects.notices import SMALL, Notices
from aioflow._stored.objects.reads import Borrow
from aioflow._stored.objects.slices import Slice, Slicing
from aioflow._stored.shared_memory import Mappings, Segments

LEAST_BYTES_SPARED_IN_THE_STORE = 1 << 20
LEAST_BYTES_SPARED_IN_MEMORY = 48 << 20
"""Slices pay for their second round if they spare each member the reading of this many bytes."""
_LONGEST_PAUSE_ROUNDS = 32


class _Pending(NamedTuple):
    """A committed round whose result this member has yet to take."""

    given: tuple[str, Any]
    result: asyncio.Task[Any]


class _MemoryOffers:
    """Whether to offer a value in shared memory. Each refusal in a row doubles the pause.

    A group on several hosts refuses every offer. One on a single host refuses those of a round in
    which a call was withdrawn just before the others mapped its segment.
    """

    def __init__(self) -> None:
        self._rounds_to_skip, self._next_pause = 0, 1

    def should_offer_next(self) -> bool:
        """Use up a round of the pause. Any that is large enough counts, also one for slices."""
        if not self._rounds_to_skip:
            return True
        self._rounds_to_skip -= 1
        return False

    def refused(self) -> None:
        if not self._rounds_to_skip:  # concurrent rounds are refused together
            self._rounds_to_skip = self._next_pause
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE_ROUNDS)

    def accepted(self) -> None:
        self._rounds_to_skip, self._next_pause = 0, 1


class Seat:
    """A rank is a loan, so the store ends it if this client dies."""

    def __init__(self, stored: StoredObject, size: int, segments: Segments, loan: Borrow) -> None:
        self._stored, self._size, self._segments, self._loan = stored, size, segments, loan
        self.id, self.rank = loan.request["id"], loan.request["rank"]
        keep_seconds = stored.client.home.grace
        self._slice_segments = Segments(keep_seconds)
        self._mappings = Mappings(keep_seconds)
        self._pending: dict[Hashable, _Pending] = {}
        self._offers = _MemoryOffers()

    async def leave(self, error: BaseException | None) -> None:
        self._slice_segments.close()
        self._mappings.close()
        if error is None:
            await self._loan.confirm()
        else:
            self._loan.put_back(error)

    async def contribute(
        self, key: Hashable, request: Request, given: Contribution, timeout: float | None
    ) -> Any:
        what = given.operation, given.facts
        if key not in self._pending:
            self._pending[key] = _Pending(what, await self._begin(key, request, given, timeout))
        pending = self._pending[key]
        if pending.given != what:
            raise other_result(self._stored.label, key)
        await asyncio.wait([pending.result])  # a cancellation leaves it for the next call
        self._pending.pop(key, None)
        return pending.result.result()

    async def _begin(
        self, key: Hashable, request: Request, given: Contribution, timeout: float | None
    ) -> asyncio.Task[Any]:
        """Take part in the round, and start the task that works out its result."""
        stored, slicing = self._stored, None
        encoded = encode(stored.label, given.value, stored.client.types)
        spared = (self._size - 2) * sum(map(len, encoded))
        if given.is_elementwise and spared >= LEAST_BYTES_SPARED_IN_THE_STORE:
            slicing = Slicing(given.value, encoded, self._size)
        request["operation"], request["after_0_2"] = given.operation, True
        what = f"{given.operation} of round {brief(key)}"
        values = await self._take_part(what, request, encoded, self._segments, timeout)

        async def work_out() -> Any:
            try:
                await values.locate()
                combine = given.combine
                is_worth_it = spared >= LEAST_BYTES_SPARED_IN_MEMORY or not values.is_in_memory()
                if not values.all_are_after_0_2:
                    combine = given.combine_as_in_0_2 or combine
                elif slicing is not None and is_worth_it:
                    return await self._reduce_by_slices(values, slicing, combine)
                return combine(await self._decode(values, copy=not given.is_elementwise))
            finally:
                values.acknowledge()

        result = stored.in_background(work_out())
        result.add_done_callback(lambda done: done.cancelled() or done.exception())
        return result

    async def _take_part(
        self,
        what: str,
        request: Request,
        encoded: list[Bytes],
        segments: Segments,
        timeout: float | None,
    ) -> Gathered:
        """Return once the round has committed. As for a write, that outranks a cancellation."""
        stored = self._stored
        payload = Payload(stored.label, [(1, encoded)])
        request["pieces"], request["format"] = [], payload.format
        call = stored.write(what, request, None)
        gathered, was_refused = Gathered(call, self._mappings), False

        async def answer(notice: list[Any]) -> None:
            nonlocal was_refused
            if notice[0] == b"upload":
                was_refused = True
                return await notices.update({}, payload)
            try:
                gathered.map(notice[1].split(b","))
            except (OSError, ValueError):
                await notices.update({"host": False})
            else:
                await notices.update({"mapped": notice[1]})

        try:
            with contextlib.ExitStack() as in_use, Notices(stored, call, answer) as notices:
                if payload.nbytes >= SMALL and request["host"] and self._offers.should_offer_next():
                    with contextlib.suppress(OSError):
                        segment = in_use.enter_context(segments.use(payload.nbytes))
                        await segment.fill(encoded)
                        request["segment"] = segment.address
                if "segment" not in request:
                    call.carry(payload)
                await stored.send(call, timeout)
        except BaseException:
            gathered.unmap()
            raise
        if was_refused:
            self._offers.refused()
        elif "segment" in request:
            self._offers.accepted()
        return gathered

    async def _decode(self, gathered: Gathered, *, copy: bool) -> list[Any]:
        stored = self._stored
        try:
            return [decode(data, stored.client.types, copy=copy) for data in await gathered.read()]
        except UnreadableError as error:
            raise InvalidArgumentError(f"{stored.label}: a value cannot be read; {error}") from None

    # By slices

    async def _reduce_by_slices(
        self, values: Gathered, slicing: Slicing, combine: Combine
    ) -> list[Array]:
        async def reduce(one: Slice) -> Any:
            return combine([one.arrays_in(data) for data in await values.read(one)])

        clock, own = self._stored.driver.time, slicing.slices[self.rank]
        began = clock()
        own_result = await reduce(own)
        patience = OVERTIME_SECONDS + self._size * (clock() - began)
        with contextlib.suppress(FlowError):
            results = await self._share_slice(values, own_result, patience)
            try:
                await results.locate()
                return slicing.join(await self._decode(results, copy=False))
            finally:
                results.acknowledge()
        return slicing.join(
            [own_result if each is own else await reduce(each) for each in slicing.slices]
        )

    async def _share_slice(self, values: Gathered, result: list[Array], timeout: float) -> Gathered:
        stored = self._stored
        request: Request = {
            "op": "join",
            "key": b"r%d" % values.number,  # no key of a user's begins so
            "slices_of": values.number,
            "operation": "all_gather",
            "sends": False,
            "facts": {},
            "host": shared_memory.host() or False,
            "seat": self.id,
            "rank": self.rank,
        }
        encoded = encode(stored.label, result, stored.client.types)
        return await self._take_part(
            "sharing a slice", request, encoded, self._slice_segments, timeout
        )

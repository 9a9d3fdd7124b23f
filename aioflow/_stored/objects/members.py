"""Taking a rank in a stored group."""

import asyncio
from typing import NamedTuple

from aioflow._objects.broadcast import rank_in_use
from aioflow._stored.client.messages import Request
from aioflow._stored.objects.base import StoredObject
from aioflow._stored.objects.reads import GRANT_ITSELF, Borrow
from aioflow._waiting.seam import LoanTerms

_RETRY_SECONDS = 0.05


class _Holder(NamedTuple):
    """The client that holds a rank. Its deadline would prove nothing, as an outage moves that."""

    client: bytes
    ticks: int
    renewals: int

    def has_lived_since(self, earlier: "_Holder") -> bool:
        """One tick, and one renewal, may have been on their way when it died."""
        if self.client != earlier.client:
            return True
        return self.ticks > earlier.ticks + 1 or self.renewals > earlier.renewals + 1


async def borrow_rank(stored: StoredObject, rank: int) -> Borrow:
    """While another client holds the rank, wait until that one proves alive, or is dropped."""
    first_seen: _Holder | None = None
    while True:
        request: Request = {"op": "member", "rank": rank}
        call = Borrow(stored, request, GRANT_ITSELF, LoanTerms(is_lease=True))
        call.what = "member()"
        await stored.driver.run(call, None)
        granted, held_by = call.value
        if granted:
            return call
        holder = _Holder(*held_by)
        first_seen = first_seen or holder
        if holder.client == stored.session.machine.client or holder.has_lived_since(first_seen):
            raise rank_in_use(stored.label, rank)
        await asyncio.sleep(_RETRY_SECONDS)

"""What every handle to an object on Redis offers: closing and statistics."""

import contextlib
from typing import Any, Generic, Self

from aioflow._base.closing import reason_of
from aioflow._base.errors import BrokenError
from aioflow._base.statistics import S
from aioflow._stored.client.messages import Request
from aioflow._stored.objects.stored import Stored


class Handle(Generic[S]):
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._label = stored.label

    def __port__(self) -> Stored:
        return self._stored

    async def statistics(self) -> S:
        """Return a snapshot of the whole object, over all its clients."""
        snapshot: S = await self._stored.statistics()
        return snapshot

    async def is_closed(self) -> bool:
        return (await self.statistics()).closed

    async def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """Close the object for every client.

        Cancellation:
            The close goes through, and the cancellation arrives at the task's next wait.
        """
        reason, closure = reason_of(error), self._stored.closure
        if closure.reason is None:
            closure.reason, closure.cause = reason, error
        cancel = bool(cancel_pending_enqueues) or error is not None
        text: Any = False if reason is None else reason.encode("utf-8", "replace")
        request: Request = {"op": "close", "cancel": cancel, "reason": text}
        with contextlib.suppress(BrokenError):  # it was deleted, which is as closed as can be
            await self._stored.change(request, is_shielded=True)

    async def __aenter__(self) -> Self:
        self._stored.names.require_ownable()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Never reached, since it has a `shared_name`."""

    def __repr__(self) -> str:
        stored = self._stored
        return f"<{self._label} on {stored.session.route.node.name}: {stored.last_seen}>"

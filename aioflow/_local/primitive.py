"""What every in-process primitive has: a name, closing, ownership and statistics."""

from types import TracebackType
from typing import Any, Self

from aioflow._base import arguments
from aioflow._contract.closing import Closure
from aioflow._contract.statistics import Statistics
from aioflow._local.registry import Registered
from aioflow._waiting.line import Waitable


def label_of(kind: str, name: str | None) -> str:
    return kind if name is None else f"{kind} {arguments.brief(name)}"


def not_ownable(label: str) -> TypeError:
    return TypeError(
        f"{label} has a shared_name, so `async with` would end it for all its users; "
        "call close() if that is what you mean"
    )


class Primitive(Waitable, metaclass=Registered):
    def __init__(
        self, name: str | None, shared_name: str | None, container: str, kind: str | None = None
    ) -> None:
        for argument, value in (("name", name), ("shared_name", shared_name)):
            if value is not None:
                arguments.text(argument, value)
        kind = kind or type(self).__name__
        self._shared_name = shared_name
        self._container = arguments.text("container", container)
        self._label = label_of(kind, shared_name if name is None else name)
        self._settings: dict[str, Any] = {"kind": kind}
        self._closure = Closure(self._label)
        self._thread = 0

    def _adopt_callbacks(self, other: Any) -> None:
        """Take over the callbacks that a later user of the name gives and this object lacks."""

    def _after_close(self) -> None:
        """Apply the primitive's own rules for a close, and settle."""
        self._settle()

    def _leftovers(self) -> int:
        """Count the elements and incomplete keys that nobody has read."""
        raise NotImplementedError

    def _counts(
        self, size: int, total_in: int, total_out: int
    ) -> tuple[int, int | None, bool, int, int, int, int]:
        """Return the fields of `Statistics`."""
        waiting = self._writers.count(), self._readers.count()
        capacity = self._settings.get("capacity")
        return size, capacity, self._closure.closed, *waiting, total_in, total_out

    def _state(self) -> str:
        return str(self.statistics_nowait())

    async def close(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """Refuse new writes. Readers get what is left, and then `OutOfRangeError`.

        Writes that are already waiting still go in, unless `cancel_pending_enqueues` or `error`
        is given. With `error`, calls end in `BrokenError` in place of the clean end. A close may
        be repeated or escalated.

        Cancellation:
            Never suspends, so it is safe in a `finally`.
        """
        self.close_nowait(cancel_pending_enqueues, error=error)

    def close_nowait(
        self, cancel_pending_enqueues: bool = False, *, error: BaseException | None = None
    ) -> None:
        """As `close`, for callbacks."""
        self._guard()
        self._closure.close(cancel_pending_enqueues, error)
        if self._closure.cancelled:
            self._writers.fail_all(self._closure.cancelled_write)
        self._after_close()

    async def is_closed(self) -> bool:
        """Return whether `close` was called. Never suspends."""
        return self.statistics_nowait().closed

    async def statistics(self) -> Statistics:
        """Return a snapshot of the sizes, waiters and totals. Never suspends."""
        return self.statistics_nowait()

    def statistics_nowait(self) -> Statistics:
        """As `statistics`, for callbacks."""
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        if self._shared_name is not None:
            raise not_ownable(self._label)
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close_nowait(cancel_pending_enqueues=True, error=exc)

    def __repr__(self) -> str:
        return f"<{self._label}: {self._state()}>"

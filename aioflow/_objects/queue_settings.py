"""A queue's options. Nothing else declares them."""

from collections.abc import Mapping
from typing import Annotated, Literal, TypedDict, get_args

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.schema import Schema
from aioflow._objects.settings import Handling, Option, Settings

Overflow = Literal["wait", "drop_oldest", "drop_newest"]


def _overflow(name: str, overflow: object) -> object:
    if not isinstance(overflow, str) or overflow not in get_args(Overflow):
        raise InvalidArgumentError(
            f"{name} must be one of {get_args(Overflow)}; got {arguments.brief(overflow)}"
        )
    return overflow


def _pause(name: str, milliseconds: object) -> float | None:
    """No pause becomes None, which is also what a release without this option stored."""
    pause = arguments.amount(name, milliseconds)
    if pause >= 10**15:
        raise InvalidArgumentError(f"{name} must be finite; got {milliseconds}")
    return pause or None


class _Behaviour(TypedDict, total=False):
    overflow: Annotated[Overflow, Option("wait", _overflow, stored_format=None)]
    max_attempts: Annotated[int | None, Option(None, arguments.positive, stored_format=2)]
    retry_after_ms: Annotated[float, Option(0, _pause, stored_format=2)]


class QueueOptions(_Behaviour, Handling, total=False):
    pass


class QueueSettings(Settings[QueueOptions]):
    """The other queues have `declaration`s of their own. An option that they lack is absent."""

    def __init__(
        self,
        kind: str,
        capacity: int | None,
        dtypes: object,
        shapes: object,
        options: Mapping[str, object],
        declaration: type = QueueOptions,
        is_ragged: bool = False,
    ) -> None:
        super().__init__(kind, declaration, options)
        self.schema = Schema(self.label, dtypes, shapes, ragged=is_ragged)
        self.shared |= {"capacity": arguments.limit("capacity", capacity), **self.schema.settings()}

"""A queue's options. Nothing else declares them."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, get_args

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.schema import Schema
from aioflow._objects.expiry import time_to_live, time_to_remember
from aioflow._objects.settings import Handling, Option, Settings

Overflow = Literal["wait", "drop_oldest", "drop_newest"]
UniqueKey = str | bytes | int
KeyFunction = Callable[[Any], UniqueKey]


def _overflow(name: str, overflow: object) -> object:
    if not isinstance(overflow, str) or overflow not in get_args(Overflow):
        raise InvalidArgumentError(
            f"{name} must be one of {get_args(Overflow)}; got {brief(overflow)}"
        )
    return overflow


def _pauses(name: str, milliseconds: Any) -> float | list[float] | None:
    """Return the shortest form, so that equal schedules agree, and 0.2 can share what it knows."""
    is_sequence = isinstance(milliseconds, Sequence) or getattr(milliseconds, "ndim", 0) == 1
    if not is_sequence or isinstance(milliseconds, str | bytes | bytearray):
        milliseconds = [milliseconds]
    pauses = [arguments.finite_amount(name, each) for each in milliseconds]
    if not pauses:
        raise InvalidArgumentError(f"{name} is empty: give at least one pause, or 0 for none")
    while len(pauses) > 1 and pauses[-1] == pauses[-2]:
        pauses.pop()
    return pauses if len(pauses) > 1 else pauses[0] or None


def _format_of_pauses(pauses: object) -> int:
    return 3 if isinstance(pauses, list) else 2


def unknown_key_function(value: object) -> UniqueKey:
    """Stands for the `unique_by` of a stored queue that is opened by its name alone."""
    raise NotImplementedError


class _Overflowing(TypedDict, total=False):
    overflow: Annotated[Overflow, Option("wait", _overflow, stored_format=3)]


class _Retrying(TypedDict, total=False):
    max_attempts: Annotated[int | None, Option(None, arguments.positive, stored_format=2)]
    retry_after_ms: Annotated[
        float | Sequence[float], Option(0, _pauses, stored_format=_format_of_pauses)
    ]


class _Behaviour(_Retrying, total=False):
    ttl_ms: Annotated[float | None, Option(None, time_to_live, stored_format=3)]
    unique_by: Annotated[KeyFunction | None, Option(None, arguments.callback, stored_format=3)]
    remember_ms: Annotated[float | None, Option(None, time_to_remember, stored_format=3)]


class PriorityOptions(_Behaviour, Handling, total=False):
    pass


class QueueOptions(_Overflowing, _Behaviour, Handling, total=False):
    pass


class SubscriptionOptions(_Overflowing, _Retrying, Handling, total=False):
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
        self.is_unique = self.options.get("unique_by") is not None
        if "unique_by" in self.shared:  # its users can agree only on having a function
            self.shared["unique_by"] = self.is_unique or None
        if not self.is_unique and self.options.get("remember_ms") is not None:
            raise InvalidArgumentError(f"{self.label}: remember_ms needs unique_by")
        if self.options.get("unique_by") is unknown_key_function:
            self.options["unique_by"] = None

    def key_of(self, element: object) -> UniqueKey:
        """Return the key of a checked element of a unique queue."""
        unique_by = self.options["unique_by"]
        if unique_by is None:
            raise InvalidArgumentError(
                f"{self.label} has a unique_by function, which cannot be stored: to write to it, "
                "open it with all its settings, and not by its name alone"
            )
        key = unique_by(element)
        if isinstance(key, str | bytes):
            return key
        with contextlib.suppress(TypeError):
            if not isinstance(key, bool) and -(1 << 63) <= operator.index(key) < 1 << 63:
                return operator.index(key)
        raise InvalidArgumentError(
            f"{self.label}: unique_by must give a str, bytes or an int64; got {brief(key)}"
        )


class PrioritySettings(QueueSettings):
    def __init__(
        self,
        kind: str,
        capacity: int | None,
        dtypes: object,
        shapes: object,
        options: Mapping[str, object],
    ) -> None:
        super().__init__(kind, capacity, dtypes, shapes, options, PriorityOptions)
        priority = self.schema.components[0]
        if priority.shape:
            raise InvalidArgumentError(f"{priority.label} is the priority, so its shape must be ()")

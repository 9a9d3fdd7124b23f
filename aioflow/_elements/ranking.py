"""Priorities and ordered keys, in a form that cannot break a heap."""

from typing import Any

import numpy as np

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.casting import Array


class _Rank:
    """A value whose comparisons never raise: `heapq` loses an item when one does.

    Two values that compared with their neighbours, and then not with each other, are a tie.
    """

    __slots__ = ("value",)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: object) -> None:
        self.value = value

    def __lt__(self, other: object) -> bool:
        return _less(self.value, _value_of(other))

    def __gt__(self, other: object) -> bool:
        return _less(_value_of(other), self.value)

    def __eq__(self, other: object) -> bool:
        return not (self < other or self > other)


def _value_of(rank: object) -> Any:
    return rank.value if type(rank) is _Rank else rank


def _less(left: Any, right: Any) -> bool:
    try:
        return bool(left < right)
    except Exception:
        return False


def check_rank(what: str, value: Any, peer: Any) -> Any:
    """Return the rank of `value`, which must have an order and compare with the rank `peer`."""
    if isinstance(value, np.number | np.bool_) and value.dtype.kind in "biuf":
        value = value.item()
    other = value if peer is None else _value_of(peer)
    try:
        if value != value or np.ndim(value if isinstance(value, np.ndarray) else 0):
            raise ValueError("it has no order")
        bool(value < other)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{what} {brief(value)} cannot be ranked: {error}") from None
    return value if type(value) in (int, float) else _Rank(value)


def plain_ranks(block: Array) -> list[Any] | None:
    """Return the ranks of a block of numbers that need no check; None for any other."""
    is_plain = block.dtype.kind in "iuf" and block.itemsize <= 8 and not np.isnan(block).any()
    return block.tolist() if is_plain else None

"""Priorities, as the scores of a sorted set."""

import contextlib
from decimal import Decimal
from numbers import Real

import numpy as np

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError

NUMERIC_KINDS = "biuf"
RULE = "on Redis or SQLite, a priority is a number that a float64 holds exactly, and not NaN"


def encode_priority(label: str, priority: object) -> bytes:
    number = priority
    if isinstance(priority, np.ndarray | np.generic):
        is_number = priority.shape == () and priority.dtype.kind in NUMERIC_KINDS
        number = priority.item() if is_number else None
    if isinstance(number, Real | Decimal):
        with contextlib.suppress(OverflowError, ValueError):
            if float(number) == number:
                return repr(float(number)).encode()
    raise InvalidArgumentError(f"{label}: {RULE}; got {brief(priority)}")

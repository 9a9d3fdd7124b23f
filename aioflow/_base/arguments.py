"""Checks of the plain arguments that several calls share: times, counts, names and keys."""

import inspect
import math
import operator
import reprlib
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from aioflow._base.errors import InvalidArgumentError

FOR_EVER_MS = 1e15
"""It stands for infinity where a time is stored."""


class _Repr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        bits = x.bit_length()  # Python may refuse to print an int of over 640 digits
        if bits > 2000:
            return f"<{'a negative' if x < 0 else 'an'} int of {bits} bits>"
        return super().repr_int(x, level)


_repr = _Repr()
_repr.maxstring = _repr.maxother = 80
brief = _repr.repr
"""`repr`, cut to a length that suits a message."""


def _number(value: Any) -> float:
    """Return the value of a real number of any type, and NaN for anything else."""
    if getattr(value, "shape", None) == () and hasattr(value, "dtype"):
        # numpy counts a timedelta64 among its integers, though its unit gives it another value.
        value = None if getattr(value.dtype, "kind", "") in ("m", "M") else value.item()
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
    except ValueError:  # a signalling NaN
        return math.nan


def amount(name: str, value: object) -> float:
    """Return a number that is 0 or more. Infinity is allowed."""
    number = _number(value)
    if not number >= 0:
        raise InvalidArgumentError(f"{name} must be a number, 0 or more; got {brief(value)}")
    return number


def finite_amount(name: str, value: object) -> float:
    number = amount(name, value)
    if number >= FOR_EVER_MS:
        raise InvalidArgumentError(
            f"{name} must be finite, and under {FOR_EVER_MS:g}; got {brief(value)}"
        )
    return number


def real(name: str, value: object) -> float:
    number = _number(value)
    if math.isnan(number):
        raise InvalidArgumentError(f"{name} must be a number; got {brief(value)}")
    return value if type(value) is int else number


def duration(name: str, milliseconds: object) -> float:
    """Return a time in seconds. Infinity is allowed."""
    number = amount(name, milliseconds)
    return number / 1000 if number < 10**18 else math.inf


def timeout(timeout_ms: Any) -> float | None:
    """Return `timeout_ms` in seconds, or None for no limit."""
    if timeout_ms is None:
        return None
    if type(timeout_ms) in (int, float) and 0 <= timeout_ms < 10**18:
        return float(timeout_ms / 1000)
    if _number(timeout_ms) == -1:
        return None
    seconds = duration("timeout_ms (None or -1 for no limit)", timeout_ms)
    return None if seconds == math.inf else seconds


def time_limit(name: str, milliseconds: object) -> float | None:
    """Return a limit on some work in seconds, or None for no limit."""
    seconds = math.inf if milliseconds is None else duration(name, milliseconds)
    if not seconds:
        raise InvalidArgumentError(f"{name}=0 leaves no time: use None for no limit")
    return None if seconds == math.inf else seconds


def linger(linger_ms: object) -> float | None:
    return None if linger_ms is None else duration("linger_ms", linger_ms)


def delay(delay_ms: object) -> float:
    """Return `delay_ms` in seconds."""
    return 0 if delay_ms is None else finite_amount("delay_ms", delay_ms) / 1000


def integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArgumentError(f"{name} must be an integer; got {brief(value)}")


def count(name: str, value: object, least: int = 0) -> int:
    number = value if type(value) is int else integer(name, value)
    if number < least:
        raise InvalidArgumentError(f"{name} must be at least {least}; got {brief(number)}")
    return number


def positive(name: str, value: object) -> int:
    return count(name, value, least=1)


def limit(name: str, value: object, *, zero_is_unbounded: bool = False) -> int | None:
    """Return a capacity or a memory limit, or None for unbounded."""
    if value is None:
        return None
    number = integer(name, value)
    if number == 0 and not zero_is_unbounded:
        raise InvalidArgumentError(f"{name}=0 is ambiguous: use None for unbounded, or 1 or more")
    return number if number > 0 else None


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{name} must be a str; got {brief(value)}")
    return value


def callback(name: str, function: object) -> object:
    """Accept None or a plain function."""
    if function is not None and not callable(function):
        raise InvalidArgumentError(f"{name} must be a plain function; got {brief(function)}")
    if is_async(function):
        raise InvalidArgumentError(f"{name} must be a plain function, not async; got {function!r}")
    return function


def is_generator(function: object) -> bool:
    kinds = inspect.isgeneratorfunction, inspect.isasyncgenfunction
    return any(is_kind(each) for is_kind in kinds for each in (function, type(function).__call__))


def is_async_generator(function: object) -> bool:
    return any(map(inspect.isasyncgenfunction, (function, type(function).__call__)))


def is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def key(label: str, value: object) -> None:
    try:
        hash(value)
    except TypeError:
        raise InvalidArgumentError(f"{label}: key {brief(value)} is not hashable") from None


def is_table(value: object) -> bool:
    """Whether this is a data frame, such as those of pandas, polars and pyarrow."""
    if isinstance(value, dict):  # some pass their keys off as attributes
        return False
    return hasattr(value, "columns") and hasattr(value, "shape")


def refuse_table(what: str, value: object) -> None:
    if is_table(value):
        raise InvalidArgumentError(
            f"{what} is a {type(value).__name__}, which iterates over its columns; give its rows, "
            'as from df.to_dict("records"), or one column'
        )


def listed(what: str, values: Any) -> list[Any]:
    """Return the items of an iterable. Text and mappings are one value, so they are refused."""
    if type(values) is list:
        return values.copy()
    refuse_table(what, values)
    if not isinstance(values, str | bytes | bytearray | Mapping):
        try:
            items = iter(values)
        except TypeError:
            pass
        else:
            return list(items)
    raise InvalidArgumentError(f"{what} must be a list or other iterable; got {brief(values)}")


def keys(label: str, values: Iterable[Hashable]) -> list[Any]:
    """Return a batch of keys as a list. Those in an array become Python values."""
    tolist = getattr(values, "tolist", None)
    # `tolist` would turn nanosecond times into ints, which no longer equal them.
    if tolist is None or getattr(getattr(values, "dtype", None), "kind", "") in ("m", "M"):
        return listed(f"{label}: keys", values)
    return listed(f"{label}: keys", tolist())

"""Classes and values for the tests of what travels, and a strict way to compare two values."""

import collections
import dataclasses
import enum
import functools
from datetime import datetime, time
from importlib import resources
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pydantic

T = TypeVar("T")
Colour, Right = enum.StrEnum("Colour", "RED"), enum.Flag("Right", "READ WRITE")
StringDType = getattr(np.dtypes, "StringDType", None)


class Status(enum.IntEnum):
    OK = 200

    @classmethod
    def _missing_(cls, value):
        member = int.__new__(cls, value)
        member._name_, member._value_ = "OK" if value == 201 else f"CODE_{value}", value
        if value == 202:
            cls._member_map_[member._name_] = member
        return member


class Point(NamedTuple):
    x: object
    y: object = 0


class Marked(Point):
    @functools.cached_property
    def helper(self):
        return object()


@dataclasses.dataclass(frozen=True, slots=True)
class Job:
    where: Point
    tries: int = 0

    def __post_init__(self):
        object.__setattr__(self, "tries", self.tries + 1)


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Slots:
    __slots__ = ("__hidden", "__weakref__", "mark", "never_set")


@dataclasses.dataclass
class Slotted(Slots):
    item: object


@dataclasses.dataclass
class Line(collections.deque):
    name: str


class Order(pydantic.BaseModel, extra="allow"):
    item: Any = pydantic.Field(None, alias="Item")
    _mark: Any = "default"


class Root(pydantic.RootModel[Any]):
    _mark: Any = "default"


TYPES = [Colour, Right, Status, Point, Marked, Job, Box, Slotted, Line, Order, Root]


def having(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def parsed(annotation, text):
    return pydantic.TypeAdapter(annotation).validate_python(text)


def zone_from_file(name, key):
    with resources.files("tzdata.zoneinfo").joinpath(name).open("rb") as file:
        return ZoneInfo.from_file(file, key=key)


def described(value, *, types=True):
    """Return what two values share if they are the same: with `types`, at every level."""
    each, kind = functools.partial(described, types=types), type(value)
    if isinstance(value, str | bytes | bytearray):
        content = str.__str__(value) if isinstance(value, str) else bytes(value)
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "OT":
            content = value.shape, types and repr(value.dtype), list(map(each, value.flat))
        else:
            dtype = value.dtype.newbyteorder("<")
            content = value.shape, dtype, np.array(value, dtype).tobytes()
    elif isinstance(value, datetime | time):
        content = value.isoformat(), value.fold
    elif isinstance(value, dict):
        content = [(each(key), each(item)) for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        content = sorted(map(each, value), key=repr)
    elif isinstance(value, list | tuple):
        content = list(map(each, value))
    elif dataclasses.is_dataclass(value):
        content = [each(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, pydantic.BaseModel):
        fields = [getattr(value, name) for name in kind.model_fields]
        content = each([fields, value.model_extra, value.model_fields_set])
    else:
        content = value if isinstance(value, int) else repr(value)
    if not types:
        return content
    marks = "mark", "_mark", "_Slots__hidden", "never_set"
    return (
        kind,
        content,
        {name: each(getattr(value, name)) for name in marks if hasattr(value, name)},
    )

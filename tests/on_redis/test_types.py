"""The standard types, and users' own."""

import collections
import dataclasses
import enum
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest

import aioflow
from aioflow import InvalidArgumentError

pytestmark = pytest.mark.real_time
Colour, Right = enum.StrEnum("Colour", "RED"), enum.Flag("Right", "READ WRITE")


class Point(NamedTuple):
    x: int
    y: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Job:
    where: Point
    tries: int = 0

    def __post_init__(self):
        object.__setattr__(self, "tries", self.tries + 1)


class Order(pydantic.BaseModel):
    due: date = pydantic.Field(alias="dueDate")
    note: str = ""


TYPES = [Colour, Right, Point, Job, Order]
VALUES = [
    datetime(2026, 10, 25, 2, 30, 0, 1, ZoneInfo("Europe/Paris"), fold=1),
    datetime(1, 1, 1, tzinfo=timezone(timedelta(hours=1), "mine")),
    datetime.max,
    time(1, 2, tzinfo=UTC),
    timedelta.min,
    UUID(int=5),
    Decimal("-0.10"),
    {Colour.RED: Right.READ | Right.WRITE},
    Job(Point(1, [date(2026, 1, 2), np.float32(2)])),
    Order(dueDate="2026-01-02"),
]


async def test_values_come_back_equal_and_of_their_type(connect):
    writer, reader = [await (await connect(types=TYPES)).fifo_queue("q") for _ in range(2)]
    await writer.enqueue_many(VALUES)
    got = await reader.dequeue_many(len(VALUES))
    assert got == VALUES and repr(got) == repr(VALUES) and got[-1].model_fields_set == {"due"}


async def test_what_would_change_is_refused_at_the_write(connect):
    q = await (await connect(types=[Job])).fifo_queue("q")
    for value in (Job(Point(1)), time(tzinfo=type("Zone", (tzinfo,), {})())):
        with pytest.raises(InvalidArgumentError, match="would not come back"):
            await q.enqueue(value)
    assert await q.size() == 0


async def test_an_element_stays_until_a_reader_has_its_type(connect):
    async def queue(*types):
        return await (await connect(types=types)).fifo_queue("q", max_attempts=1)

    await (await queue(Point)).enqueue(Point(1))
    for types in ([], [dataclasses.make_dataclass("Point", ["z"])]):
        q = await queue(*types)
        for read in (q.dequeue(), q.lease().__aenter__()):
            with pytest.raises(InvalidArgumentError, match=r"stays.*'Point'"):
                await read
    later = collections.namedtuple("Point", "x y z", defaults=[5])
    assert await (await queue(later)).dequeue() == (1, 0, 5)


@pytest.mark.parametrize("types", [Job, [int], [Job(None)], [Point, enum.Enum("Point", "A")]])
def test_bad_types(types):
    with pytest.raises(InvalidArgumentError, match="types"):
        aioflow.connect(types=types)

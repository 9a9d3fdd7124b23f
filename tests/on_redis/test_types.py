"""The standard types, and users' own."""

import array
import collections
import dataclasses
import enum
import functools
import io
import random
import sys
import threading
import types
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pydantic_core
import pytest
from pydantic import BaseModel, Field, PrivateAttr
from value_samples import (
    TYPES,
    Box,
    Colour,
    Job,
    Marked,
    Order,
    Point,
    Right,
    Root,
    Slotted,
    Status,
    StringDType,
    described,
    having,
    parsed,
    zone_from_file,
)

import aioflow
from aioflow import InvalidArgumentError

pytestmark = pytest.mark.real_time
PYDANTIC = tuple(map(int, pydantic.VERSION.split(".")[:2]))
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
    Order(Item=date(2026, 1, 2)),
]


def needs_pydantic(*version):
    return pytest.mark.skipif(version > PYDANTIC, reason=f"needs pydantic {version}")


@pytest.fixture
def send(connect):
    """Returns what a client with the classes `read_as` gets of a value."""

    async def sent(value, types=TYPES, read_as=None):
        await (await (await connect(types=types)).fifo_queue("q")).enqueue(value)
        return await (await (await connect(types=read_as or types)).fifo_queue("q")).dequeue()

    return sent


@pytest.fixture
def refused(connect):
    async def check(value, types=TYPES):
        q = await (await connect(types=types)).fifo_queue("q")
        for write in (q.enqueue(value), q.enqueue_many([1, {"deep": [value]}])):
            with pytest.raises(InvalidArgumentError, match="would not come back"):
                await write
        assert await q.size() == 0

    return check


async def test_values_come_back_equal_and_of_their_type(connect):
    writer, reader = [await (await connect(types=TYPES)).fifo_queue("q") for _ in range(2)]
    await writer.enqueue_many(VALUES)
    got = await reader.dequeue_many(len(VALUES))
    assert got == VALUES and repr(got) == repr(VALUES) and got[-1].model_fields_set == {"item"}


EQUAL_AND_THE_SAME = {
    "parsed times": [
        Order(Item=parsed(datetime, "2026-01-01T00:00:00Z")),
        parsed(datetime, "2026-01-01T00:00:00-05:30"),
        parsed(time, "01:02+03:00"),
    ],
    "zones that their key gives": [
        datetime(2026, 7, 1, tzinfo=zone_from_file("Europe/Paris", "Europe/Paris")),
        datetime(2026, 7, 1, tzinfo=ZoneInfo.no_cache("Asia/Tokyo")),
    ],
    "URLs": [
        Order(Item=parsed(pydantic.HttpUrl, "https://bücher.example/a b?c#d")),
        parsed(pydantic.AnyUrl, "x://a:b@host"),
        parsed(pydantic.FileUrl, "file:///a"),
        parsed(pydantic.RedisDsn, "redis://host"),
        parsed(pydantic.PostgresDsn, "postgres://a:b@one:1,two/db"),
        parsed(pydantic.MongoDsn, "mongodb://one,two"),
        pydantic_core.Url("ftp://host"),
        pydantic_core.MultiHostUrl("x://one,two"),
    ],
    "generic classes": [Box[int](1), Box[Box[int]](Box[int](1))],
    "bytes and text": [
        kind(text.encode()) if kind is not np.str_ else kind(text)
        for kind in (bytearray, np.bytes_, np.str_)
        for text in ("", "a", "\0a", "a\0\0", "\0", "猫" * 1000)
    ],
    "other scalars": [np.longlong(-1), np.ulonglong(2**64 - 1), {np.str_("\udc80"): 1}],
    "attributes": [
        having(Slotted(1), mark=[2], _Slots__hidden=np.float32(3), _mark=4),
        having(Marked(np.int8(1)), mark=np.int16(2)),
        having(Root([1]), _mark="set"),
        having(Order(more=1), _mark="set"),
    ],
}


@pytest.mark.parametrize("kind", EQUAL_AND_THE_SAME)
async def test_it_comes_back_the_same(send, kind):
    values = EQUAL_AND_THE_SAME[kind]
    got = await send(values)
    assert got == values and described(got) == described(values)


async def test_a_memmap_comes_back_as_one_with_no_file(send, tmp_path):
    mapped = np.memmap(tmp_path / "file", "int16", "w+", shape=(2, 3))
    mapped[:] = 7
    values = [mapped, mapped[:, ::2], mapped.astype(object)]
    got = await send(values)
    assert described(got) == described(values)
    assert got[0].filename is None and got[0].flags.writeable


@pytest.mark.skipif(StringDType is None, reason="needs numpy 2")
async def test_arrays_of_strings_keep_their_dtype(send, refused):
    values = [
        np.array("a\0", StringDType()),
        np.empty((0, 2), StringDType(coerce=False)),
        np.array([["a", None]], StringDType(na_object=None)),
        np.array(["a", np.nan], StringDType(na_object=np.nan, coerce=False)),
        np.array(["a", "?"], StringDType(na_object="?")),
    ]
    assert described(await send(values)) == described(values)
    await refused(np.array(["a"], StringDType(na_object=object())))


@needs_pydantic(2, 12)
async def test_a_url_keeps_its_empty_path(send):
    constraints = pydantic.UrlConstraints(preserve_empty_path=True)
    url = parsed(Annotated[pydantic.AnyUrl, constraints], "http://host?a")
    assert await send(url) == url


@needs_pydantic(2, 11)
async def test_a_subclass_of_a_url_must_be_named(send, refused):
    class Link(pydantic.AnyUrl):
        pass

    link = having(Link("http://host"), mark=1)
    await refused(link)
    assert described(await send(link, [Link])) == described(link)


async def test_what_a_value_lacks_or_has_cached_is_not_added(send):
    order, point = Order(), Marked(1)
    del order._mark
    assert point.helper
    got = await send([order, point])
    assert got == [order, point] and not hasattr(got[0], "_mark") and vars(got[1]) == {}


@pytest.mark.parametrize("cls", [Slotted, Marked])
async def test_a_slot_or_a_tuples_attribute_that_cannot_be_stored_is_left_out(send, cls):
    """0.2 accepted such values."""
    locked, looped = cls(np.int8(1)), cls(np.int8(2))
    locked.mark, looped.mark = [np.zeros(3), threading.Lock()], [looped, looped]
    got = await send([locked, looped, having(cls(3), mark=np.int16(4))])
    assert got == [locked, looped, cls(3)]
    assert [getattr(each, "mark", None) for each in got] == [None, None, 4]


@pytest.mark.parametrize("method", ["__eq__", "__hash__"])
async def test_a_slot_that_cannot_be_stored_is_refused_if_comparing_needs_it(send, method):
    class Owned:
        __slots__ = ("owner",)

    @dataclasses.dataclass(eq=False)
    class Ticket(Owned):
        number: int

        def __eq__(self, other):
            return self.number == other.number and (method != "__eq__" or self.owner == other.owner)

        def __hash__(self):
            return hash(self.owner if method == "__hash__" else self.number)

    with pytest.raises(InvalidArgumentError, match="hash needs what cannot be stored: owner"):
        await send({having(Ticket(1), owner=object())}, [Ticket])
    tickets = {having(Ticket(1), owner="me")}
    assert await send(tickets, [Ticket]) == tickets


async def test_writing_a_value_does_not_run_its_finaliser(server):
    class Owner:
        __slots__ = ("file",)

    @dataclasses.dataclass
    class Log(Owner):
        name: str

        def __del__(self):
            self.file.close()

    log = having(Log("today"), file=io.StringIO())
    async with aioflow.connect(server.url, types=[Log]) as backend:
        q = await backend.fifo_queue("logs")
        await q.enqueue(log)
        assert await q.size() == 1 and not log.file.closed


async def test_fields_that_are_properties_change_no_second_time(send):
    @dataclasses.dataclass
    class Price:
        cents: int
        euros: float = dataclasses.field(init=False)

    Price.cents = property(lambda p: vars(p)["cents"], lambda p, n: vars(p).update(cents=n * 100))
    Price.euros = property(lambda p: p.cents / 100)
    assert await send(Price(2), [Price]) == Price(2)


async def test_a_property_may_keep_its_field_in_a_form_that_cannot_be_stored(send):
    @dataclasses.dataclass
    class Upload:
        path: str

    Upload.path = property(
        lambda upload: str(vars(upload)["path"]),
        lambda upload, path: vars(upload).update(path=Path(path)),
    )
    assert vars(await send(Upload("a/b"), [Upload])) == {"path": Path("a/b")}


async def test_that_form_travels_if_it_can_and_is_refused_if_no_setter_makes_it(send):
    @dataclasses.dataclass(init=False, eq=False)
    class Upload:
        path: str

    def refuse(upload, path):
        raise ValueError("it is fixed")

    upload = Upload()
    Upload.path = property(lambda upload: str(vars(upload)["path"]), refuse)
    vars(upload)["path"] = 7
    assert vars(await send(upload, [Upload])) == {"path": 7}
    Upload.path = property(Upload.path.fget)
    vars(upload)["path"] = Path("a")
    with pytest.raises(InvalidArgumentError, match="Path"):
        await send(upload, [Upload])


async def test_a_setter_changes_no_other_field(send):
    @dataclasses.dataclass
    class Page:
        version: int
        text: str

    def edit(page, text):
        page._text, page.version = text, page.version + 1

    Page.text = property(lambda page: page._text, edit)
    assert (await send(Page(0, "a"), [Page])).version == 1


async def test_a_reader_computes_a_cached_hash_again(send):
    @dataclasses.dataclass
    class Key:
        __slots__ = ("_hash", "name")
        name: str

        def __hash__(self):
            self._hash = getattr(self, "_hash", hash(self.name))
            return self._hash

    key = Key("a")
    hash(key)
    assert not hasattr(await send(key, [Key]), "_hash")


async def test_a_write_runs_no_setter(server):
    class Locked:
        __slots__ = ("lock",)

    @dataclasses.dataclass
    class Node(Locked):
        child: int

    calls = []
    Node.child = property(lambda node: 1, lambda node, child: calls.append(child))
    async with aioflow.connect(server.url, types=[Node]) as backend:
        q = await backend.fifo_queue("nodes")
        await q.enqueue(having(Node(1), lock=threading.Lock()))
        assert await q.size() == 1 and calls == [1]


async def test_a_named_tuple_may_iterate_in_its_own_way(send):
    class Span(collections.namedtuple("Span", "start stop")):
        def __iter__(self):
            return iter(range(self.start, self.stop))

    for span in (Span(3, 5), Span(0, 9)):
        assert await send(span, [Span]) == span


async def test_a_setter_that_checks_against_another_attribute(send):
    @dataclasses.dataclass
    class Gauge:
        level: int
        top = 1

    def set_level(gauge, level):
        if level > gauge.top:
            raise ValueError("too high")
        gauge._level = level

    Gauge.level = property(lambda gauge: gauge._level, set_level)
    gauge = having(Gauge(0), top=9)
    gauge.level = 5
    got = await send(gauge, [Gauge])
    assert got == gauge and got.top == 9


async def test_reading_runs_no_code_that_makes_values(send):
    def forbidden(*args, **kwargs):
        raise AssertionError

    class Model(BaseModel):
        a: int

    class Pair(Point):
        pass

    values = [Model(a=1), Pair(1), Box(1)]
    Model.__new__ = Model.__setstate__ = Model.model_post_init = forbidden
    Pair.__new__ = Pair._make = forbidden
    assert await send(values, [Model, Pair, Box]) == values


@pytest.mark.parametrize(
    "value",
    [
        Status(404),
        Status(201),
        Status(202),
        time(tzinfo=type("Zone", (tzinfo,), {})()),
        *(
            datetime(2026, 1, 1, tzinfo=zone_from_file("Asia/Tokyo", key))
            for key in (None, "Europe/Paris", "Mars/Olympus", "Europe", "../a", 1)
        ),
        time(tzinfo=zone_from_file("Asia/Tokyo", "UTC")),
        type("Real", (np.float64,), {})(1),
        type("Text", (np.str_,), {})("a"),
        type("Point", (Point,), {})(1),
        object.__new__(Box),
        Root.__new__(Root),
        having(Box(1), mark=object()),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_what_would_change_is_refused_at_the_write(refused, value):
    await refused(value)


@pytest.mark.parametrize(
    "base",
    [
        collections.deque,
        collections.OrderedDict,
        list,
        Exception,
        Decimal,
        random.Random,
        io.BytesIO,
        io.BufferedReader,
        types.SimpleNamespace,
        array.array,
        functools.partial,
    ],
)
async def test_a_dataclass_that_extends_a_c_type_is_refused_at_the_write(refused, base):
    cls = dataclasses.make_dataclass("Mixed", [], bases=(base,))
    arguments = {array.array: ["b"], functools.partial: [print]}.get(base, [])
    await refused(base.__new__(cls, *arguments), [cls])


@pytest.mark.parametrize("decorate", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
async def test_a_readers_dataclass_may_gain_fields(send, decorate):
    earlier = dataclasses.make_dataclass("Box", ["item"])

    @decorate
    class Box:
        item: int
        was_extra: int
        a: int = 2
        b: int = Field(3)
        c: list = Field(default_factory=list)
        d: list = dataclasses.field(default_factory=list)

    got = await send(having(earlier(1), was_extra=9), [earlier], [Box])
    assert vars(got) == {"item": 1, "was_extra": 9, "a": 2, "b": 3, "c": [], "d": []}


async def test_a_gained_field_without_a_default_leaves_the_element(send):
    later = pydantic.dataclasses.dataclass(
        type("Box", (), {"__annotations__": {"item": int, "b": int}, "b": Field(gt=0)})
    )
    with pytest.raises(InvalidArgumentError, match=r"stays.*'Box'.*'b'"):
        await send(Box(1), read_as=[later])


@pytest.mark.parametrize("extra", ["allow", "ignore", "forbid"])
async def test_a_readers_model_may_gain_fields_and_private_attributes(send, extra):
    earlier = pydantic.create_model("Model", __config__={"extra": "allow"}, a=(int, ...))

    class Model(BaseModel, extra=extra):
        a: int
        b: int = Field(3)
        was_extra: int
        with_default: int = 0
        renamed: int = Field(0, alias="Old")
        chosen: int = Field(0, validation_alias=pydantic.AliasChoices("first", "second"))
        _seen: list = PrivateAttr(default_factory=list)
        _count: int = 5
        _unset: int

    data = {"a": 1, "was_extra": 6, "with_default": 7, "Old": 8, "second": 9}
    got, wanted = await send(earlier(**data), [earlier], [Model]), Model(**data)
    assert got == wanted and got.model_extra == wanted.model_extra
    assert got.model_fields_set == wanted.model_fields_set


async def test_a_readers_model_may_begin_to_allow_extras(send):
    earlier = pydantic.create_model("Order", item=(Any, None))
    assert having(await send(earlier(), [earlier], [Order]), more=1) == Order(more=1)


async def test_a_readers_root_model_may_gain_a_private_attribute(send):
    earlier = type("Root", (pydantic.RootModel[Any],), {"__module__": __name__})
    assert await send(earlier(1), [earlier], [Root]) == Root(1)


@needs_pydantic(2, 10)
async def test_a_gained_factory_gets_the_data(send):
    model = pydantic.create_model("Model", a=(int, ...))
    box = dataclasses.make_dataclass("Box", ["item"])

    class Model(BaseModel):
        a: int
        b: int = Field(default_factory=lambda data: data["a"] + 1)
        c: int = Field(default_factory=lambda data: data["b"] + 1)

    @pydantic.dataclasses.dataclass
    class Box:
        item: int
        b: int = Field(default_factory=lambda data: data["item"] + 1)

    got = await send([model(a=1), box(5)], [model, box], [Model, Box])
    assert got[0] == Model(a=1) and got[1].b == 6


async def test_an_element_stays_until_a_reader_has_its_type(connect):
    async def queue(*types):
        return await (await connect(types=types)).fifo_queue("q", max_attempts=1)

    await (await queue(Point)).enqueue(Point(1))
    for classes in ([], [dataclasses.make_dataclass("Point", ["z"])]):
        q = await queue(*classes)
        for read in (q.dequeue(), q.lease().__aenter__()):
            with pytest.raises(InvalidArgumentError, match=r"stays.*'Point'"):
                await read
    later = collections.namedtuple("Point", "x y z", defaults=[5])
    assert await (await queue(later)).dequeue() == (1, 0, 5)


async def test_a_url_stays_until_a_reader_has_pydantic(connect, monkeypatch):
    q, url = await (await connect()).fifo_queue("q"), parsed(pydantic.HttpUrl, "http://host")
    await q.enqueue(url)
    with monkeypatch.context() as patch, pytest.raises(InvalidArgumentError, match="stays"):
        patch.setitem(sys.modules, "pydantic_core", None)
        await q.dequeue()
    assert await q.dequeue() == url


@pytest.mark.parametrize("types", [Job, [int], [Job(None)], [Point, enum.Enum("Point", "A")]])
def test_bad_types(types):
    with pytest.raises(InvalidArgumentError, match="types"):
        aioflow.connect(types=types)


@pytest.mark.parametrize("key", [10**5000, (-(10**5000),)], ids=["alone", "nested"])
async def test_a_message_can_show_a_huge_int(connect, key):
    with pytest.raises(InvalidArgumentError, match="int of 16610 bits"):
        await (await (await connect()).staging_map("m")).stage(key, 1)

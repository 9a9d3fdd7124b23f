"""What an earlier run has stored opens whole."""

import asyncio
import shutil

import pydantic
import pytest
from helpers import ROOT, drain, until
from test_stored_data import VALUES

import aioflow

pytestmark = pytest.mark.real_time
SCHEMA = "SELECT sql FROM sqlite_master ORDER BY name"


@pytest.fixture
def format_1(sqlite_file):
    for ending in ("", "-wal"):
        shutil.copy(ROOT / f"tests/data/sqlite-format-1.db{ending}", f"{sqlite_file.path}{ending}")
    return sqlite_file


async def test_format_1_opens_whole(format_1):
    async with aioflow.connect(format_1.url, container="app/1", lease_ms=1000) as backend:
        names = [info.shared_name for info in await backend.list()]
        assert names == ["g", "jobs", "join", "mail", "objects", "rows", "urls"]
        group, jobs, join, mail, objects, rows, urls = [await backend.open(n) for n in names]
        await until(objects, size=len(VALUES))  # two were leased
        assert repr(await drain(objects)) == repr(VALUES)
        await until(rows, waiting_writers=0)
        assert [(row[0], row[-1]) for row in await drain(rows)] == [
            (0, 299),
            (300, 599),
            (600, 899),
        ]
        assert await drain(jobs) == ["resting"]
        assert await drain(jobs.dead_letters) == [("dead" * 500, 2, "KeyError: 'stored'")]
        assert await drain(mail) == ["in the mail"]  # only the log has it
        await join.insert(0, "whole", 9)  # it is remembered
        await join.insert(1, 2, "two")
        assert [each[1:] for each in await drain(join)] == [("whole", (1, "one")), (2, (2, "two"))]
        assert await drain(urls) == [(-1, "minus"), (5, pydantic.HttpUrl("https://example.org/a"))]
        async with group.member(0) as first, group.member(1) as second:
            assert await asyncio.gather(first.all_reduce(1, 0), second.all_reduce(2, 0)) == [3, 3]
    assert format_1.is_sound()


async def test_a_new_file_has_the_tables_of_its_version(format_1, tmp_path):
    new = type(format_1)(tmp_path / "new.db")
    async with aioflow.connect(new.url):
        pass
    for statement in (SCHEMA, "PRAGMA user_version", "PRAGMA application_id", "PRAGMA auto_vacuum"):
        assert new.rows(statement) == format_1.rows(statement)

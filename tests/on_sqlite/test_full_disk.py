"""A disk with no more room."""

import contextlib

import pytest
import sqlite_programs as programs
from sqlite_programs import output_of

import aioflow
from aioflow import BackendError
from aioflow._stored.sqlite import space

pytestmark = pytest.mark.real_time


@pytest.mark.parametrize("size", [16, 3000, 1_200_000])
@pytest.mark.mostly_slow(quick_one_in=3)
async def test_a_full_disk_refuses_writes_and_can_be_drained(sqlite_file, size):
    lines = await output_of(programs.fill_and_drain, sqlite_file.url, size)
    assert lines == ["BackendError: full; nothing was written", "True"] * 2 + [str(5 << 20)]
    assert sqlite_file.is_sound() and sqlite_file.keys("*blob*") == []


async def test_a_read_that_does_not_fit_leaves_room_for_smaller_ones_and_a_delete(
    sqlite_file, tmp_path, monkeypatch
):
    """The file and its log share the room."""
    room = 6 << 20

    def free_bytes(_=None):
        return room - sum(each.stat().st_size for each in tmp_path.iterdir())

    monkeypatch.setattr(space, "free_bytes", free_bytes)
    async with aioflow.connect(sqlite_file.url) as backend:
        q = await backend.fifo_queue("q")
        with contextlib.suppress(BackendError):
            while True:
                await q.enqueue_many([bytes(900)] * 50)
        size, room = await q.size(), room - free_bytes() + 500_000  # another program takes some
        with pytest.raises(BackendError, match=r"is full.* a smaller one may fit"):
            await q.dequeue_many(900)
        for _ in range(10):
            assert free_bytes() > 0 and len(await q.dequeue_many(20)) == 20
        assert await q.size() == size - 200
        await backend.delete("q")
        assert free_bytes() > 0
    assert sqlite_file.is_sound() and sqlite_file.keys() == []


async def test_writes_stop_while_another_programs_read_makes_the_log_grow(
    sqlite_file, tmp_path, monkeypatch
):
    def free_bytes(_=None):
        return (6 << 20) - sum(each.stat().st_size for each in tmp_path.iterdir())

    monkeypatch.setattr(space, "free_bytes", free_bytes)
    async with aioflow.connect(sqlite_file.url) as backend:
        q = await backend.fifo_queue("q")
        await q.enqueue(bytes(900_000))
        await q.dequeue()  # later writes fit into its pages
        with sqlite_file.opened() as reader, pytest.raises(BackendError, match="is full"):
            reader.executescript("BEGIN; SELECT count(*) FROM hashes")
            for _ in range(100):
                await q.enqueue(bytes(200_000))
                await q.dequeue()
        assert free_bytes() > 0 and await q.size() == 0
        await q.enqueue(bytes(200_000))

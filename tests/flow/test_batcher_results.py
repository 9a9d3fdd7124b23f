"""Each caller's answer is exact, and its own."""

import asyncio
import errno
import json
import traceback

import numpy as np
import pandas as pd
import pytest
from helpers import FrozenError

import aioflow

pytestmark = pytest.mark.virtual_time
LARGE = 1234567890123456789


async def answers(fn, count, max_batch_size=None):
    async with aioflow.Batcher(fn, max_batch_size=max_batch_size or count) as batcher:
        return await asyncio.gather(*map(batcher.submit, range(count)), return_exceptions=True)


class SlottedError(Exception):
    __slots__ = ("status", "unset")

    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


@pytest.mark.parametrize(
    ("error", "attribute"),
    [
        (KeyError("k"), "args"),
        (FrozenError(7), "code"),
        (SlottedError(status=503), "status"),
        (OSError(errno.ENOENT, "gone", "model.bin"), "filename"),
        (OSError(errno.EIO, "broken"), "errno"),
        (json.JSONDecodeError("bad", "{", 1), "pos"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object"),
        (ExceptionGroup("several", [KeyError()]), "message"),
    ],
    ids=lambda each: type(each).__name__,
)
async def test_each_caller_gets_an_exception_of_its_own(error, attribute):
    cause = ValueError()

    async def fn(batch):
        raise error from cause

    vars(error)["__notes__"] = ["from fn"]
    errors = await answers(fn, 200)
    errors[0].add_note("the first caller's")
    assert len(set(map(id, errors))) == 200 and errors[1].__notes__ == ["from fn"]
    for each in errors:
        assert (type(each), str(each), each.__cause__) == (type(error), str(error), cause)
        assert getattr(each, attribute) == getattr(error, attribute)
        frames = [frame.name for frame in traceback.extract_tb(each.__traceback__)]
        assert frames.count("submit") == 1 and frames[-1] == "fn"


async def test_an_exception_for_one_caller_is_itself_and_a_shared_one_is_copied():
    alone, shared = KeyError(), KeyError()
    got = await answers(lambda _: [alone, shared, shared], 3)
    assert got[0] is alone and got[1] is not got[2]


async def test_data_frame_gives_a_dict_of_exact_values_for_each_row():
    frame = pd.DataFrame({"id": [LARGE, 1], "score": [0.5, 1.5]})
    frame["maybe"] = pd.array([LARGE, None], "Int64")
    first, second = await answers(lambda _: frame, 2)
    assert first == {"id": LARGE, "score": 0.5, "maybe": LARGE} and int(first["id"]) == LARGE
    assert second["maybe"] is pd.NA
    assert (await answers(lambda _: (frame["maybe"], frame[["id"]]), 2))[0] == (
        LARGE,
        {"id": LARGE},
    )
    [refusal, _] = await answers(lambda _: frame[["id", "id"]], 2)
    assert isinstance(refusal, aioflow.InvalidArgumentError)


@pytest.mark.parametrize("form", [lambda rows: rows, list, lambda rows: {"x": rows}])
@pytest.mark.parametrize("buffer", [np.zeros(4, "i8,i8"), np.zeros((4, 2), "i8")])
async def test_answers_do_not_view_a_buffer_that_fn_uses_again(buffer, form):
    async def fn(batch):
        buffer[:1] = batch[0]
        return form(buffer[:1])

    got = await answers(fn, 3, max_batch_size=1)
    assert [(each["x"] if type(each) is dict else each)[0] for each in got] == [0, 1, 2]

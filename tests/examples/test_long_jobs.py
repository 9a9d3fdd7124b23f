"""The two examples that resume: one with the real model, and one against the mock API."""

import contextlib
import json
import os
import re
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import ROOT
from sqlite_files import SqliteFile

FILES = 60


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_item_is_fetched_or_noted_as_failed_and_a_second_run_tries_only_those(tmp_path):
    def run(items):
        command = [sys.executable, ROOT / "examples/call_api.py", tmp_path, "--items", str(items)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return output, lines(tmp_path / "failures.jsonl")

    _, failures = run(200)
    failed = {each["id"]: each["error"] for each in failures}
    fetched = [each["id"] for each in lines(tmp_path / "results.jsonl")]
    assert sorted([*fetched, *failed]) == list(range(200))
    assert {number for number, error in failed.items() if "404" in error} == {13, 63, 113, 163}
    assert 77 in failed  # it always hangs
    assert 7 in fetched  # it hangs once
    output, all_failures = run(70)
    assert f"{len([number for number in fetched if number < 70])} passed over" in output
    assert all_failures[: len(failures)] == failures
    assert sorted(each["id"] for each in all_failures[len(failures) :]) == [13, 63]


def stored_files(path):
    with contextlib.suppress(sqlite3.OperationalError):  # it has yet to make its table
        return SqliteFile(path).rows("SELECT count(DISTINCT file) FROM vectors")[0][0]
    return 0


@pytest.mark.slow
def test_a_folder_is_embedded_whole_through_kills(model_folder, tmp_path):
    from embedder import Embedder

    texts, output = tmp_path / "texts", tmp_path / "vectors.db"
    (texts / "deeper").mkdir(parents=True)
    words = {n: [f"word{n * place % 97}" for place in range(200 + n)] for n in range(FILES)}
    for number, each in words.items():
        (texts / "deeper" / f"{number}.txt").write_text(" ".join(each))
    (texts / "empty.txt").touch()
    (texts / "deeper/0.txt").rename(texts / os.fsdecode(b"caf\xe9 0.txt"))
    (texts / "binary.txt").write_bytes(b"\xff\xfe\xfa")
    command = [
        sys.executable,
        ROOT / "examples/embed_folder.py",
        texts,
        output,
        "--model",
        model_folder,
    ]
    endings = []
    for files in (1, 20):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            while stored_files(output) < files and job.poll() is None:
                time.sleep(0.01)
            job.kill()
        endings.append(job.returncode)
    assert endings in ([-9, -9], [-9, 0])  # on a busy machine, the second kill may come too late
    last = subprocess.run(command, capture_output=True, text=True, check=True)
    assert int(re.search(r"(\d+) passed over", last.stdout)[1]) > 0
    assert "binary.txt cannot be read" in last.stderr
    rows = SqliteFile(output).rows("SELECT file, number, vector FROM vectors")
    assert len(rows) == sum(-(-len(each) // 120) for each in words.values())
    model = Embedder(model_folder)
    for file, number, vector in rows[::10]:
        passage = words[int(re.search(r"(\d+)\.txt$", file)[1])][120 * number :][:120]
        inputs = model.tokenize(" ".join(passage))
        [alone] = model({name: np.array([value], "int64") for name, value in inputs.items()})
        np.testing.assert_allclose(np.frombuffer(vector, "float32"), alone, atol=1e-4)

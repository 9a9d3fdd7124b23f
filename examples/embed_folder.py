"""Embed every passage of a folder's text files, and store the vectors in a SQLite file.

Stop it in any way, even with kill -9, and run it again: it goes on with the files that are left,
and with any that have been added. To start afresh, delete DATABASE and DATABASE.checkpoint.
"""

import argparse
import asyncio
import contextlib
import sqlite3
import sys
from functools import partial
from pathlib import Path

from embedder import MODEL, Embedder, Tokenizer, bucket

import aioflow

WORDS_IN_A_PASSAGE = 120
INPUTS = "input_ids", "attention_mask"
DTYPES = {"file": object, "number": object, **dict.fromkeys(INPUTS, "int64")}
SHAPES = {"file": (), "number": (), **dict.fromkeys(INPUTS, (None,))}


def passages(tokenizer, path):
    words = path.read_text(encoding="utf-8-sig").split()
    file = bytes(path).decode(errors="backslashreplace")  # a name need not be valid text
    for number, start in enumerate(range(0, len(words), WORDS_IN_A_PASSAGE)):
        text = " ".join(words[start : start + WORDS_IN_A_PASSAGE])
        yield {"file": file, "number": number, **tokenizer.tokenize(text)}


def embed(model, batch):
    vectors = model({name: batch[name] for name in INPUTS})
    return list(zip(batch["file"], batch["number"], map(bytes, vectors), strict=True))


@contextlib.contextmanager
def database(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute(
            "CREATE TABLE IF NOT EXISTS vectors (file, number, vector, PRIMARY KEY (file, number))"
        )
        yield connection


def store(connection, rows):
    """After a kill, some rows come a second time. So they replace what is there."""
    with connection:
        connection.executemany("REPLACE INTO vectors VALUES (?, ?, ?)", rows)


def pipeline(folder, output, model):
    def pass_over(path, error):
        print(f"{path} cannot be read: {error}", file=sys.stderr)

    files = (path for path in folder.resolve().rglob("*.txt") if path.is_file())
    return (
        aioflow.Pipeline(files, checkpoint=f"{output}.checkpoint")
        .flat_map(passages, setup=partial(Tokenizer, model), on_error=pass_over)
        .batch(
            64,
            key=bucket,
            weight=bucket,
            max_batch_weight=2048,
            linger_ms=5000,
            dtypes=DTYPES,
            shapes=SHAPES,
        )
        .map(embed, setup=partial(Embedder, model), timeout_ms=60_000)
        .map(store, setup=partial(database, output))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("database", type=Path)
    parser.add_argument(
        "--model", type=Path, help=f"a folder with tokenizer.json and onnx/model.onnx ({MODEL})"
    )
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    print(asyncio.run(pipeline(args.folder, args.database, args.model).run(progress=True)))

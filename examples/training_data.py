"""An image loader: files are decoded in processes, shuffled and batched, for a plain loop.

It makes its own images, a few of them corrupt. It needs Pillow, and aioflow's extras `process`
and `progress`.
"""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import aioflow

SIDE = 128


def make_images(folder, count, corrupt_every=100):
    """Write JPEG files whose brightness tells their label, and return their paths."""
    noise = np.random.default_rng(0).integers(0, 30, (384, 512, 3), dtype="uint8")
    paths = [Path(folder, f"{number}-{number % 10}.jpg") for number in range(count)]
    for number, path in enumerate(paths):
        Image.fromarray(noise + np.uint8(20 * (number % 10))).save(path)
        if number % corrupt_every == 7:
            path.write_bytes(path.read_bytes()[:2000])
    return paths


def decode(path):
    with Image.open(path) as image:
        pixels = np.asarray(image.convert("RGB").resize((SIDE, SIDE)))
    return {"image": pixels, "label": int(path.stem.split("-")[1])}


def loader(paths):
    return (
        aioflow.Pipeline(paths)
        .map(decode, workers=2, executor="process", on_error="skip")
        .shuffle(200, seed=0)
        .batch(
            64,
            dtypes={"image": "uint8", "label": "int64"},
            shapes={"image": (SIDE, SIDE, 3), "label": ()},
        )
    )


def main():
    brightness, seen = np.zeros(10), np.zeros(10)
    with tempfile.TemporaryDirectory() as folder:
        with loader(make_images(folder, 500)).open(progress=True) as run:
            for batch in run:
                np.add.at(brightness, batch["label"], batch["image"].mean(axis=(1, 2, 3)))
                np.add.at(seen, batch["label"], 1)
        print(run.report())
    print(f"{seen.sum():.0f} images; mean brightness by label: {(brightness / seen).round()}")


if __name__ == "__main__":
    main()

"""Cutting an encoded list of arrays into one slice for each member, and joining the results.

The members of a reduction agree on dtypes and shapes, so their encodings are laid out alike. A
slice is then the same range of bytes in each.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from aioflow._elements.casting import Array, DType
from aioflow._stored.codec.values import Bytes, array_offsets


class _Part(NamedTuple):
    """Some of one array's elements, by where their bytes are."""

    array: int
    dtype: DType
    start: int
    stop: int


class Slice:
    def __init__(self, parts: list[_Part]) -> None:
        self.parts = parts
        self.start, self.stop = (parts[0].start, parts[-1].stop) if parts else (0, 0)

    def arrays_in(self, data: Bytes) -> list[Array]:
        """Return views of `data`, which is the bytes from `start` to `stop`."""
        view = memoryview(data)
        return [
            np.frombuffer(view[part.start - self.start : part.stop - self.start], part.dtype)
            for part in self.parts
        ]


class Slicing:
    """It keeps no reference to the arrays, which their owner may change once it is cancelled."""

    def __init__(self, arrays: Sequence[Array], encoded: Sequence[Bytes], count: int) -> None:
        self._shapes = [array.shape for array in arrays]
        bytes_each = sum(map(len, encoded)) // count + 1
        by_slice: list[list[_Part]] = [[] for _ in range(count)]
        for number, (array, start) in enumerate(zip(arrays, array_offsets(encoded), strict=True)):
            dtype, end = array.dtype.newbyteorder("<"), start + array.nbytes
            while True:  # an empty array gets a part too, which gives its result a dtype
                index = start // bytes_each
                room = (index + 1) * bytes_each - start
                stop = min(end, start + -(-room // dtype.itemsize) * dtype.itemsize)
                by_slice[index].append(_Part(number, dtype, start, stop))
                if stop == end:
                    break
                start = stop
        self.slices = [Slice(parts) for parts in by_slice]

    def join(self, results: Sequence[Sequence[Array]]) -> list[Array]:
        """Return whole arrays, given a result for each part of each slice."""
        by_array: list[list[Array]] = [[] for _ in self._shapes]
        for each, its_results in zip(self.slices, results, strict=True):
            for part, result in zip(each.parts, its_results, strict=True):
                by_array[part.array].append(result)
        return [_joined(*pair) for pair in zip(by_array, self._shapes, strict=True)]


def _joined(parts: list[Array], shape: tuple[int, ...]) -> Array:
    whole = np.empty(shape, parts[0].dtype.newbyteorder("="))
    np.concatenate(parts, out=whole.reshape(-1))
    return whole

"""Memory for the large buffers of results, since fresh pages are slow to fill."""

import sys
from collections import deque
from typing import Any

import numpy as np

_MOST_KEPT = 8


class Recycler:
    """Remembers its last few copies, and writes over one that nothing else refers to any more."""

    def __init__(self) -> None:
        self._blocks: deque[Any] = deque(maxlen=_MOST_KEPT)
        self._unused = deque([object()])
        """To learn the reference count of what only a deque holds."""

    def copy(self, buffer: memoryview) -> Any:
        blocks = self._blocks
        for index in range(len(blocks)):
            is_unused = sys.getrefcount(blocks[index]) == sys.getrefcount(self._unused[0])
            if is_unused and len(blocks[index]) == len(buffer):
                blocks[index][:] = buffer
                return blocks[index]
        blocks.appendleft(np.array(buffer))  # numpy asks for huge pages, unlike a bytearray
        return blocks[0]

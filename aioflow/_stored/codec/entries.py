"""A queue's entries, as `rows.lua` keeps them."""

from typing import Literal, NamedTuple

from aioflow._stored.codec.payloads import Piece


class Entry(NamedTuple):
    """It has False for what it lacks."""

    position: int
    piece: Piece
    attempts: int = False
    ms_alone: float = False
    first_due: float = False
    key: bytes | Literal[False] = False
    priority: bytes | Literal[False] = False

    @property
    def rows(self) -> int:
        return int(self.piece[0])

    @property
    def place(self) -> tuple[float, int]:
        return float(self.priority), self.position

"""What travels through a run: items, and the markers between them."""

from typing import Any

from aioflow._waiting.seam import Loan

Loans = tuple[Loan[Any], ...]


class Item:
    """A value, and the borrowed elements that it was made from. An iterable lends none."""

    __slots__ = ("loans", "value")

    def __init__(self, value: Any, loans: Loans = ()) -> None:
        self.value = value
        self.loans = loans


class Marker(Item):
    """It keeps its place behind all that came before it, and no function is called on it."""

    __slots__ = ()


END = Marker("nothing follows")
FLUSH = Marker("the source waits for what the run holds, so pass on partial batches and buffers")
PARTIAL_FLUSH = Marker("the same for one of several sources, so cut no remainder")

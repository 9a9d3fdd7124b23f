"""A map's fast path for requests and replies: one reader waits for a key, and then it comes whole.

Such a pair concerns nobody else, so it is kept aside, out of the store and the lines. Before any
call that it could affect, the map takes it in, as if it had gone the plain way from the start.
"""

from collections.abc import Hashable

from aioflow._memory.staging_map.store import Entry
from aioflow._waiting.keyed_lines import KeyedRead


class SoleRead(KeyedRead):
    is_aside: bool
    reply: Entry | None
    """Set from when it is woken until it runs."""


class Replies:
    def __init__(self) -> None:
        self.reads: dict[Hashable, SoleRead] = {}
        self.given = self.nbytes = 0
        """How many of those have their reply, and its size."""

    def give(self, reply: Entry) -> bool:
        """Wake the reader of a whole entry. Return False, with nothing done, if there is none."""
        read = self.reads.get(reply.key)
        if read is None or read.reply is not None or not read.caller.wake():
            return False
        read.reply = reply
        self.given += 1
        self.nbytes += reply.nbytes
        return True

    def remove(self, read: SoleRead) -> None:
        del self.reads[read.key]
        read.is_aside = False
        if read.reply is not None:
            self.given -= 1
            self.nbytes -= read.reply.nbytes

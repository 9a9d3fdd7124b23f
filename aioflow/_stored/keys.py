"""The names of an object's keys, and telling them apart again. `docs/redis-format.md` has them."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

Owner = tuple[bytes, bytes | None]
_KEY = re.compile(rb"(aioflow:\{[^:]*\}:)(?:meta|([^:]*):.*)", re.DOTALL)


def _escaped(text: str) -> bytes:
    """Return ASCII without braces, slashes, colons or anything special in a SCAN pattern."""
    return quote(text, safe="", errors="surrogatepass").encode()


def prefix_of(container: str, shared_name: str) -> bytes:
    return b"aioflow:{%s/%s}:" % (_escaped(container), _escaped(shared_name))


def name_in(prefix: bytes) -> str:
    return unquote(prefix.partition(b"/")[2].removesuffix(b"}:"), errors="surrogatepass")


def container_prefix(container: str) -> bytes:
    return b"aioflow:{%s/" % _escaped(container)


def parse(key: bytes) -> Owner | None:
    """Return a key's prefix and its incarnation, which `meta` lacks; None if it is not ours.

    A pattern would not do: a key may end in a user's text, which can look like anything.
    """
    match = _KEY.fullmatch(key)
    return match and (match[1], match[2])


class ObjectKeys(NamedTuple):
    kind: str
    prefix: bytes
    incarnation: bytes

    def key(self, name: bytes) -> bytes:
        return b"%s%s:%s" % (self.prefix, self.incarnation, name)

    def of_dead_letters(self) -> "ObjectKeys":
        return ObjectKeys("DeadLetters", self.key(b"dead:"), b"letters")

    def of_subscription(self, number: int) -> "ObjectKeys":
        return ObjectKeys("Subscription", self.key(b"subscription:"), b"%d" % number)

    def chunk(self, blob: bytes, number: int) -> bytes:
        """Dead letters share their queue's blobs."""
        return b"%sblob:%s:%d" % (self.key(b"").removesuffix(b"dead:letters:"), blob, number)

"""An element's key, in the form in which it is stored. `docs/long-jobs.md` describes that."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, SupportsIndex

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError

Key = str | bytes | SupportsIndex | os.PathLike[str] | os.PathLike[bytes]
StoredKey = int | str | bytes
KeyFunction = Callable[[Any], Key]
_INT64 = range(-(1 << 63), 1 << 63)


def stored_key(element: object, checkpoint_key: KeyFunction | None) -> StoredKey:
    key = element if checkpoint_key is None else checkpoint_key(element)
    if type(key) is str and key.isascii():
        return key
    if isinstance(key, str):
        return _text(key)
    if type(key) is int:
        return _integer(key)
    if isinstance(key, bytes):
        return b"b" + key
    if isinstance(key, os.PathLike):
        return _text(os.fsdecode(key))
    with contextlib.suppress(InvalidArgumentError):
        return _integer(int(arguments.integer("a key", key)))
    kinds, got = "a str, bytes, an integer or a path", arguments.brief(key)
    if checkpoint_key is None:
        raise InvalidArgumentError(
            f"a checkpoint needs a key for the element {got}, which is not {kinds}: "
            "pass checkpoint_key, a function that gives one"
        )
    raise InvalidArgumentError(
        f"checkpoint_key must give {kinds}; got {got} for the element {arguments.brief(element)}"
    )


def _integer(key: int) -> StoredKey:
    return key if key in _INT64 else b"i%x" % key


def _text(key: str) -> StoredKey:
    try:
        return str.encode(key).decode()  # which also makes a plain str of a subclass
    except UnicodeEncodeError:  # as in a file's name that is not UTF-8
        return b"s" + str.encode(key, errors="surrogatepass")

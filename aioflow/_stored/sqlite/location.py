"""What a `sqlite:` URL or a path says."""

import os
from typing import NamedTuple
from urllib.parse import unquote

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError

_START = "sqlite:///"
_OPTIONS = {"": "FULL", "synchronous=full": "FULL", "synchronous=normal": "NORMAL"}


class Location(NamedTuple):
    path: str
    """Absolute and without links, so that every process finds the same files beside it."""
    synchronous: str

    @property
    def name(self) -> str:
        return f"the SQLite file {self.path!r}"


def from_path(path: str, synchronous: str = "FULL") -> Location:
    if path in ("", ":memory:") or "\0" in path:
        raise InvalidArgumentError(
            f"url must name a file; got {brief(path)}. For objects in memory, give no url"
        )
    return Location(os.path.realpath(os.path.expanduser(path)), synchronous)


def from_url(url: str) -> Location:
    if not url.lower().startswith(_START):
        raise InvalidArgumentError(
            f"url must be sqlite:///relative/path or sqlite:////absolute/path; got {brief(url)}"
        )
    path, _, options = url[len(_START) :].partition("?")
    if options.lower() not in _OPTIONS:
        raise InvalidArgumentError(
            f"the only options of a sqlite URL are ?synchronous=full and ?synchronous=normal; got "
            f"{brief(options)}. In a path, write ? as %3F"
        )
    return from_path(unquote(path, errors="surrogateescape"), _OPTIONS[options.lower()])

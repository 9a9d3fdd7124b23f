"""What a `sqlite:` URL or a path says."""

from urllib.parse import unquote

from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._sqlite.location import Location, real_path

_START = "sqlite:///"
_OPTIONS = {"": "FULL", "synchronous=full": "FULL", "synchronous=normal": "NORMAL"}


def from_path(path: str, synchronous: str = "FULL") -> Location:
    if (real := real_path(path)) is None:
        raise InvalidArgumentError(
            f"url must name a file; got {brief(path)}. For objects in memory, give no url"
        )
    return Location(real, synchronous)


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

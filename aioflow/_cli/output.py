"""Tables, JSON and error lines. Stored text is escaped, so it cannot control the terminal."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from aioflow._objects.backend import ObjectInfo

_LONGEST_CELL = 200
_SECRETS = re.compile(r"(?<=://).*(?=@)|(?<=password=)[^&\s]*")
COLUMNS = "name", "kind", "size", "capacity", "leased", "incomplete", "dead", "writers", "readers"


def escaped(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def error_line(message: str) -> str:
    return "aioflow: " + escaped(_SECRETS.sub("***", message))


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [["-" if cell is None else escaped(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, headers, tablefmt="plain", disable_numparse=True)


def summary(info: ObjectInfo) -> list[Any]:
    """Return the cells for `COLUMNS`."""
    stats = info.statistics
    kind = info.kind + " (closed)" * stats.closed
    held = stats.size, stats.capacity, stats.leased, getattr(stats, "incomplete", None), stats.dead
    return [info.shared_name, kind, *held, stats.waiting_writers, stats.waiting_readers]


def shown(value: Any) -> str:
    with np.printoptions(threshold=20, linewidth=10_000):
        text = repr(value)
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def as_json(value: Any) -> str:
    return json.dumps(_plain(value), indent=2)


def _plain(value: Any) -> Any:
    """What JSON has no form for is given as its `repr`."""
    if isinstance(value, ObjectInfo):
        return _plain(value._asdict() | {"statistics": dataclasses.asdict(value.statistics)})
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gGmM":
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {k if isinstance(k, str) else repr(k): _plain(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else repr(value)

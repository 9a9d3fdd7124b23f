"""Tables, JSON and error lines. Stored text is escaped, so it cannot control the terminal."""

import dataclasses
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from aioflow._objects.backend import ObjectInfo
from aioflow._stored.catalog import Record
from aioflow._stored.subscriptions import SubscriptionRecord

_LONGEST_CELL = 200
_TOO_LONG_FOR_JSON = 10**sys.int_info.default_max_str_digits
"""Python's JSON parser refuses a whole document for one number of this size."""
# The pattern in the message about a bad URL is no secret.
_SECRETS = re.compile(r"(?<=://)(?!\[\[user]:password@).*(?=@)|(?<=password=)[^&\s]*")
COLUMNS = "name", "kind", "size", "capacity", "leased", "incomplete", "dead", "writers", "readers"


def escaped(text: str) -> str:
    """Escape what is not printable, and what the output's encoding lacks."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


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


def fields_of(info: ObjectInfo) -> dict[str, Any]:
    return info._asdict() | {"statistics": dataclasses.asdict(info.statistics)}


def subscription_info(topic: Record, subscription: SubscriptionRecord) -> ObjectInfo:
    name = f"({subscription.client})" if subscription.name is None else subscription.name
    path = f"{topic.shared_name}/{name}"
    return ObjectInfo("Subscription", path, subscription.settings, subscription.statistics)


def subscription_fields(subscription: SubscriptionRecord) -> dict[str, Any]:
    return {
        "name": subscription.name,
        "client": subscription.client,
        "settings": subscription.settings,
        "statistics": dataclasses.asdict(subscription.statistics),
    }


def whole_seconds(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds)


def shown(value: object) -> str:
    with np.printoptions(threshold=20, linewidth=10_000):
        text = repr(value)
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."


def as_json(value: object) -> str:
    with np.printoptions(threshold=sys.maxsize):
        return json.dumps(_plain(value), indent=2)


def _plain(value: object) -> Any:
    """What JSON has no form for is given as its `repr`."""
    if isinstance(value, str | None):
        return value
    if isinstance(value, bytes):
        return bytes.__repr__(value)  # that of numpy's drops the NULs at the end
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gGmM":
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        by_text = {k if isinstance(k, str) else repr(k): v for k, v in value.items()}
        if len(by_text) < len(value):  # as 1 and "1" do, some keys have the same text
            return _plain(list(value.items()))
        return {key: _plain(each) for key, each in by_text.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    is_short = isinstance(value, int) and abs(value) < _TOO_LONG_FOR_JSON
    return value if is_finite or is_short else repr(value)

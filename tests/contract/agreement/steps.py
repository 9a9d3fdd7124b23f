"""The steps of a run, as data that both back ends can be given."""

import enum
from typing import Any, NamedTuple

CLIENTS = "a", "b"
OPENERS = (
    *("fifo_queue", "priority_queue", "barrier", "staging_map", "broadcast_group", "topic"),
    *("open", "dead_letters"),
)
BLOCKS = "lease", "writer", "member", "subscribe"
ENDINGS = "leave", "fail", "cancel"
WRITES = "enqueue", "enqueue_many", "insert", "insert_many", "stage", "send", "publish"
READS = (
    *("dequeue", "dequeue_many", "dequeue_up_to", "take", "take_many", "lease", "batches"),
    *("unstage", "unstage_no_key", "peek", "__aiter__"),
)
PAUSE = "pause"


class Time(enum.Enum):
    SPAN = "A time that runs out in the next pause, and never before"

    def __repr__(self):
        return self.name


SPAN = Time.SPAN
NEVER = 10**9


def with_span(value, span_ms):
    """Return an option's value, with SPAN as a number."""
    if isinstance(value, tuple):
        return tuple(with_span(each, span_ms) for each in value)
    return span_ms if value is SPAN else value


def has_span(step):
    return any(v is SPAN or (isinstance(v, tuple) and SPAN in v) for v in step.options.values())


class Step(NamedTuple):
    number: int
    on: str | int | None
    """A client, or the number of the step that gave the handle, member, block or waiting call."""
    method: str
    args: tuple[Any, ...]
    options: dict[str, Any]

    def __str__(self):
        if self.method == PAUSE:
            return "SPAN passes"
        if self.method in ENDINGS:
            return f"{self.method} x{self.on}"
        given = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.options.items())]
        target = self.on if self.on in CLIENTS else f"x{self.on}"
        return f"x{self.number} = {target}.{self.method}({', '.join(given)})"

"""The Lua scripts, put together from the files in `lua/`."""

from importlib import resources
from importlib.resources.abc import Traversable

_FOLDER = resources.files(__package__) / "lua"


def _tick(*rules: str, opening: tuple[str, ...] = ("opening",)) -> tuple[str, ...]:
    return "arguments", *opening, "calls", *rules, "clients", "control", "holds", "tick"


_PLAIN_QUEUE = "counted", "rows", "queue"
_QUEUE_RULES = *_PLAIN_QUEUE, "remembered", "queue_options", "queue_times", "retries"
_QUEUE = _tick(*_QUEUE_RULES, opening=("opening", "fast_path"))
_TICK_PARTS = {
    "FIFOQueue": _QUEUE,
    "PriorityQueue": _QUEUE,
    "DeadLetters": _tick(
        *(*_PLAIN_QUEUE, "buried", "dead_letters"),
        opening=("empty_state", "dead_letters_opening", "opening"),
    ),
    "Topic": _tick(*_QUEUE_RULES, "empty_state", "buried", "log", "subscriptions", "topic"),
    "Barrier": _tick("counted", "remembered", "keyed", "barrier"),
    "StagingMap": _tick("remembered", "keyed", "map"),
    "BroadcastGroup": _tick("members", "broadcast"),
}


def joined(parts: tuple[str, ...], folder: Traversable = _FOLDER) -> str:
    return "\n".join((folder / f"{part}.lua").read_text("utf-8") for part in parts)


def source(script: str) -> str:
    """Return `open`, `renew`, `reset`, or the tick of a kind of object."""
    return joined(_TICK_PARTS.get(script, (script,)))

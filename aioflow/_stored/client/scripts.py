"""The Lua scripts, put together from the files in `lua/`."""

import functools
import hashlib
from importlib import resources
from typing import Any


def _tick(*rules: str, opening: tuple[str, ...] = ("opening",)) -> tuple[str, ...]:
    return "arguments", *opening, "calls", *rules, "clients", "control", "tick"


_TICK_PARTS = {
    "FIFOQueue": _tick("counted", "queue", "retries", opening=("opening", "fast_path")),
    "DeadLetters": _tick(
        "counted", "queue", "dead_letters", opening=("dead_letters_opening", "opening")
    ),
    "Barrier": _tick("counted", "keyed", "barrier"),
    "StagingMap": _tick("keyed", "map"),
    "BroadcastGroup": _tick("members", "broadcast"),
}


class Script:
    def __init__(self, parts: tuple[str, ...], when_full: bool) -> None:
        folder = resources.files("aioflow._stored") / "lua"
        # Without allow-oom, a full server refuses the script before it has done anything.
        header = "#!lua flags=allow-oom\n" if when_full else "#!lua\n"
        self.source = header + "\n".join((folder / f"{p}.lua").read_text("utf-8") for p in parts)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest().encode()

    def command(self, prefix: bytes, *args: Any, cached: bool = False) -> tuple[Any, ...]:
        head = (b"EVALSHA", self.sha) if cached else (b"EVAL", self.source)
        return *head, b"2", prefix + b"meta", prefix + b"absent", *args


@functools.cache
def script(name: str, when_full: bool = True) -> Script:
    """Return `open`, `renew`, `reset`, or the tick of a kind of object."""
    return Script(_TICK_PARTS.get(name, (name,)), when_full)

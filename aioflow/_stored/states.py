"""The stored state of an object or a subscription: how it begins, and what it counts."""

from typing import Any

from aioflow._objects.queue_settings import PrioritySettings, QueueSettings
from aioflow._objects.settings import Settings

_COUNTERS = (
    *("order", "last_tick", "size", "held", "readers", "writers", "pending", "index"),
    *("total_in", "total_out", "incomplete", "expired", "nbytes"),
)


def first_state(settings: Settings[Any]) -> dict[str, object]:
    """The scripts find each setting that is a number or a flag here, without its `_ms`."""
    state: dict[str, object] = dict.fromkeys(_COUNTERS, 0)
    state |= dict.fromkeys(("closed", "cancelled", "reason"), False)
    for name, value in settings.shared.items():
        if isinstance(value, int | float):
            state[name.removesuffix("_ms")] = min(value, 1 << 50)
    if isinstance(settings, QueueSettings):
        state |= _queue_state(settings)
    elif "ttl_ms" in settings.shared:
        dtypes = settings.shared["dtypes"]
        state["width"] = len(dtypes) if isinstance(dtypes, list) else 1
    return state


def counts_in(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state, with its counts under the names that `Statistics` has for them."""
    return {
        **state,
        "waiting_writers": state["writers"],
        "waiting_readers": state["readers"],
        "leased": state["held"],
    }


def _queue_state(settings: QueueSettings) -> dict[str, object]:
    """Return the rest of what a queue's scripts need. What is not in use costs a tick nothing."""
    options, is_ranked = settings.options, isinstance(settings, PrioritySettings)
    overflow = options.get("overflow", "wait")
    state = {
        "is_ranked": is_ranked,
        "is_dated": is_ranked or options.get("ttl_ms") is not None,
        "overflow": overflow != "wait" and overflow,
        "retry_after": options["retry_after_ms"],
    }
    return {name: value for name, value in state.items() if value}

"""The objects of this process that are shared by name."""

from typing import Any, TypeVar

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._waiting import tracking
from aioflow._waiting.rules import Rules

T = TypeVar("T")

_containers: dict[str, dict[str, tuple[Any, Rules[Any]]]] = {}


def register(new: T, rules: Rules[Any]) -> T:
    """Return `new`, or the object that already has its `shared_name`."""
    names = rules.names
    if names.shared_name is not None:
        container = _containers.setdefault(names.container, {})
        shared: T
        shared, shared_rules = container.setdefault(names.shared_name, (new, rules))
        if shared is not new:
            names.require_same(shared_rules.settings, rules.settings)
            if rules.sharing is not None and shared_rules.sharing is None:
                raise InvalidArgumentError(
                    f"shared_name {names.shared_name!r} already exists without thread_safe=True"
                )
            shared_rules.adopt_callbacks(rules)
            return shared
    tracking.track(rules)
    return new


def reset(container: str = "") -> None:
    """Cancel, close and forget every object that has a `shared_name` in `container`."""
    objects = list(_containers.get(arguments.text("container", container), {}).values())
    for _, rules in objects:
        rules.guard()
    _containers.pop(container, None)
    for _, rules in objects:
        rules.reset()

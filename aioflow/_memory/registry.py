"""The objects of this process that are shared by name."""

from typing import Any, NamedTuple, TypeVar

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._objects.catalog import not_found, to_match
from aioflow._waiting import tracking
from aioflow._waiting.rules import Rules

T = TypeVar("T")


class Shared(NamedTuple):
    public: Any
    rules: Rules[Any]
    first_capacity: int | None


_containers: dict[str, dict[str, Shared]] = {}


def register(new: T, rules: Rules[Any]) -> T:
    """Return `new`, or the object that already has its `shared_name`."""
    names = rules.names
    if names.shared_name is not None:
        container = _containers.setdefault(names.container, {})
        shared: T
        entry = Shared(new, rules, rules.settings.get("capacity"))
        shared, shared_rules, first_capacity = container.setdefault(names.shared_name, entry)
        if shared is not new:
            existing = to_match(shared_rules.settings, first_capacity, rules.settings)
            names.require_same(existing, rules.settings)
            if rules.lock is not None and shared_rules.lock is None:
                raise InvalidArgumentError(
                    f"shared_name {names.shared_name!r} already exists without thread_safe=True"
                )
            shared_rules.adopt_callbacks(rules)
            return shared
    tracking.track(rules)
    return new


def everything(container: str) -> dict[str, Shared]:
    return _containers.get(container, {}).copy()


def find(container: str, shared_name: str) -> Shared:
    found = _containers.get(container, {}).get(arguments.text("shared_name", shared_name))
    if found is None:
        raise not_found(shared_name, container)
    return found


def delete(container: str, shared_name: str) -> None:
    rules = find(container, shared_name).rules
    rules.guard()
    del _containers[container][shared_name]
    rules.exclusively(rules.delete)


def reset(container: str = "") -> None:
    """Cancel, close and forget every object that has a `shared_name` in `container`."""
    objects = list(_containers.get(arguments.text("container", container), {}).values())
    for each in objects:
        each.rules.guard()
    _containers.pop(container, None)
    for each in objects:
        each.rules.reset()

"""The objects of this process that are shared by name."""

from typing import Any, NamedTuple

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError
from aioflow._memory.storage import MemoryStorage
from aioflow._objects.backend import not_found
from aioflow._objects.settings import require_same
from aioflow._waiting import tracking


class Shared(NamedTuple):
    front: object
    storage: MemoryStorage[Any]


_containers: dict[str, dict[str, Shared]] = {}


def register(new: object, storage: MemoryStorage[Any]) -> object:
    """Return `new`, or the object that already has its `shared_name`."""
    names = storage.names
    if names.shared_name is not None:
        container = _containers.setdefault(names.container, {})
        front, existing = container.setdefault(names.shared_name, Shared(new, storage))
        if front is not new:
            require_same(existing.settings.shared, existing.max_size, storage.settings)
            if storage.is_thread_safe and not existing.is_thread_safe:
                raise InvalidArgumentError(
                    f"shared_name {names.shared_name!r} already exists without thread_safe=True"
                )
            existing.settings.adopt_callbacks(storage.settings)
            return front
    tracking.track(storage)
    return new


def everything(container: str) -> dict[str, Shared]:
    return _containers.get(container, {}).copy()


def find(container: str, shared_name: str) -> Shared:
    found = _containers.get(container, {}).get(arguments.text("shared_name", shared_name))
    if found is None:
        raise not_found(shared_name, container)
    return found


def delete(container: str, shared_name: str) -> None:
    storage = find(container, shared_name).storage
    storage.guard()
    del _containers[container][shared_name]
    storage.exclusively(storage.delete)


def reset(container: str = "") -> None:
    """Cancel, close and forget every object that has a `shared_name` in `container`."""
    objects = everything(arguments.text("container", container)).values()
    for each in objects:
        each.storage.guard()
    _containers.pop(container, None)
    for each in objects:
        each.storage.reset()

"""The objects of this process: those shared by name, and a weak list of all for test reports."""

import inspect
import itertools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from aioflow._base import arguments
from aioflow._base.errors import InvalidArgumentError

if TYPE_CHECKING:
    from aioflow._local.primitive import Primitive

_containers: dict[str, dict[str, "Primitive"]] = {}
_serials = itertools.count()
_live: "weakref.WeakValueDictionary[int, Primitive]" = weakref.WeakValueDictionary()
recorders: list[list["Primitive"]] = []
"""Each list here is given every new object."""
_tracking = ContextVar("aioflow tracking", default=True)


@contextmanager
def untracked() -> Iterator[None]:
    """Keep the objects made in this block out of test reports: they are not the user's."""
    token = _tracking.set(False)
    try:
        yield
    finally:
        _tracking.reset(token)


def live() -> list["Primitive"]:
    """Return the objects that are still referenced, oldest first."""
    return list(_live.values())


def require_same(label: str, existing: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse to reach a shared object under another kind or other settings."""
    names = ["kind"] if existing.get("kind") != wanted["kind"] else list(wanted)
    differences = [
        f"{name}={existing.get(name)!r}, not {wanted[name]!r}"
        for name in names
        if existing.get(name) != wanted[name]
    ]
    if differences:
        raise InvalidArgumentError(f"{label} already exists with {'; '.join(differences)}")


def _register(new: "Primitive") -> "Primitive":
    if new._shared_name is not None:
        shared = _containers.setdefault(new._container, {}).setdefault(new._shared_name, new)
        if shared is not new:
            require_same(f"shared_name {new._shared_name!r}", shared._settings, new._settings)
            shared._adopt_callbacks(new)
            return shared
    if _tracking.get():
        _live[next(_serials)] = new
        for recorder in recorders:
            recorder.append(new)
    return new


class Registered(type):
    """Makes a constructor return the existing object when its `shared_name` is taken."""

    if not TYPE_CHECKING:  # type checkers should see each class's own __init__

        def __call__(cls, *args, **kwargs):
            return _register(super().__call__(*args, **kwargs))

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        signature = inspect.signature(cls.__init__)
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def reset(container: str = "") -> None:
    """Cancel, close and forget every object that has a `shared_name` in `container`."""
    objects = list(_containers.get(arguments.text("container", container), {}).values())
    for shared in objects:
        shared._guard()
    _containers.pop(container, None)
    for shared in objects:
        shared.close_nowait(cancel_pending_enqueues=True)

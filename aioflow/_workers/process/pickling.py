"""cloudpickle, taught what the functions and classes of a main script need."""

import functools
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from aioflow._workers.process.spans import global_tracer, scope_of_a_tracer

PLAIN = {int, float, str, bytes, bool, type(None)}
"""The types that `pickle` alone handles, and several times as fast."""
_Cached = type(functools.cache(len))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What the main script defines travels by value, in every message that refers to it.

    Only the first such copy is used. So a cache lasts from item to item, and a result does not
    replace the methods of the parent's own class with copies.
    """

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is _Cached and not _is_importable(obj):
            name = _cache_names.setdefault(obj, os.urandom(16))
            _caches[name] = obj
            return _cached, (name, obj.__wrapped__, obj.cache_parameters())
        if scope := scope_of_a_tracer(obj):  # it has locks
            return global_tracer, scope
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) == 6:
            _complete_classes.add(obj)
            make, arguments, state, _, _, set_state = reduced
            return make, arguments, (set_state, state), None, None, _complete_once
        return reduced


_cache_names: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_caches: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_received_caches: list[Any] = []
"""Keeps them alive between items."""
_complete_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _complete_once(cls: type, contents: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls not in _complete_classes:
        set_state, state = contents
        set_state(cls, state)
        _complete_classes.add(cls)


def _is_importable(function: Any) -> bool:
    if function.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return False
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


def _cached(name: bytes, function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    if (cached := _caches.get(name)) is None:
        _caches[name] = cached = functools.lru_cache(**parameters)(function)
        _cache_names[cached] = name
        _received_caches.append(cached)
    return cached


def dumps(value: Any, buffer_callback: Callable[[Any], bool] | None = None) -> bytes:
    if type(value) in PLAIN:
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback).dump(value)
    return file.getvalue()

"""The back end that `connect` gives without a URL."""

import builtins
from typing import Any

from aioflow._memory import registry
from aioflow._memory.barrier.api import Barrier
from aioflow._memory.broadcast.api import BroadcastGroup
from aioflow._memory.queue.api import FIFOQueue, PriorityQueue
from aioflow._memory.staging_map.api import StagingMap
from aioflow._memory.topic.api import Topic
from aioflow._objects.backend import Backend, ObjectInfo, info, new_capacity

_CLASSES = {
    cls.__name__: cls
    for cls in (FIFOQueue, PriorityQueue, Barrier, StagingMap, BroadcastGroup, Topic)
}


class MemoryBackend(Backend):
    async def _create(self, kind: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return _CLASSES[kind](*args, **options)

    async def list(self) -> "builtins.list[ObjectInfo]":
        return [
            info(name, each.storage.settings.shared, each.storage.snapshot_nowait())
            for name, each in sorted(registry.everything(self._container).items())
        ]

    async def open(self, shared_name: str) -> Any:
        return registry.find(self._container, shared_name).front

    async def resize(self, shared_name: str, capacity: int | None) -> None:
        storage = registry.find(self._container, shared_name).storage
        storage.exclusively(storage.resize, new_capacity(storage.settings, capacity))

    async def delete(self, shared_name: str) -> None:
        registry.delete(self._container, shared_name)

    async def reset(self) -> None:
        registry.reset(self._container)

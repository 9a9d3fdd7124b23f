"""The back end that `connect` gives without a URL."""

import builtins
from typing import Any

from aioflow._base import arguments
from aioflow._memory import registry
from aioflow._memory.barrier.api import Barrier
from aioflow._memory.broadcast.api import BroadcastGroup
from aioflow._memory.queue.kinds import FIFOQueue
from aioflow._memory.staging_map.api import StagingMap
from aioflow._objects.broadcast import group_name
from aioflow._objects.catalog import ObjectInfo, info, new_capacity


class LocalBackend:
    def __init__(self, container: str) -> None:
        self._container = container

    def _open(self, kind: Any, shared_name: Any, args: Any, settings: dict[str, Any]) -> Any:
        arguments.text("shared_name", shared_name)
        return kind(*args, shared_name=shared_name, container=self._container, **settings)

    async def fifo_queue(self, shared_name: str, *args: Any, **settings: Any) -> Any:
        return self._open(FIFOQueue, shared_name, args, settings)

    async def barrier(self, shared_name: str, *args: Any, **settings: Any) -> Any:
        return self._open(Barrier, shared_name, args, settings)

    async def staging_map(self, shared_name: str, *args: Any, **settings: Any) -> Any:
        return self._open(StagingMap, shared_name, args, settings)

    async def broadcast_group(self, group_size: int, group_key: int | str, **settings: Any) -> Any:
        return self._open(BroadcastGroup, group_name(group_key, None), [group_size], settings)

    async def list(self) -> "builtins.list[ObjectInfo]":
        shared = sorted(registry.everything(self._container).items())
        return [
            info(name, each.rules.settings, each.public.statistics_nowait())
            for name, each in shared
        ]

    async def open(self, shared_name: str) -> Any:
        return registry.find(self._container, shared_name).public

    async def resize(self, shared_name: str, capacity: int | None) -> None:
        rules = registry.find(self._container, shared_name).rules
        rules.exclusively(rules.resize, new_capacity(rules.label, rules.settings, capacity))

    async def delete(self, shared_name: str) -> None:
        registry.delete(self._container, shared_name)

    async def reset(self) -> None:
        registry.reset(self._container)

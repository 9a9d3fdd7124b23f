"""The back end that `connect` gives without a URL."""

from typing import Any

from aioflow._base import arguments
from aioflow._contract.broadcast import group_name
from aioflow._local.barrier.api import Barrier
from aioflow._local.broadcast.api import BroadcastGroup
from aioflow._local.queue.kinds import FIFOQueue
from aioflow._local.registry import reset
from aioflow._local.staging_map.api import StagingMap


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

    async def reset(self) -> None:
        reset(self._container)

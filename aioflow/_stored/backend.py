"""The back end that `connect` gives for a URL, and the block that it lives in."""

import asyncio
import builtins
import os
import socket
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio

from aioflow._elements.user_types import UserTypes
from aioflow._objects.backend import Backend, ObjectInfo, new_capacity
from aioflow._objects.queue_settings import KeyFunction, QueueOptions, QueueSettings
from aioflow._objects.settings import Settings
from aioflow._stored.catalog import KINDS, Catalog
from aioflow._stored.client.call import Call
from aioflow._stored.client.keepalive import Keepalive
from aioflow._stored.client.session import Session
from aioflow._stored.home import Home
from aioflow._stored.keys import ObjectKeys, prefix_of
from aioflow._stored.objects.base import Client, StoredObject
from aioflow._stored.store import Connection, Store
from aioflow._workers.cancelling import wait_until_done


class StoredBackend(Backend):
    def __init__(self, client: Client, catalog: Catalog) -> None:
        super().__init__(catalog.container)
        self._client, self._catalog = client, catalog
        self._by_prefix = weakref.WeakValueDictionary[bytes, StoredObject]()
        self._key_functions: dict[bytes, tuple[ObjectKeys, KeyFunction | None]] = {}
        """By prefix, each unique queue's `unique_by`, which outlives its handles."""

    async def _create(self, kind: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        settings = KINDS[kind].settings_type(kind, *args, options)
        KINDS[kind].require_storable(settings)
        connection = self._catalog.connect()
        record = await self._catalog.create_or_find(connection, settings)
        return await self._attach(settings, connection, record.keys)

    async def open(self, shared_name: str) -> Any:
        record = await self._catalog.find(shared_name)
        settings = record.settings(self._container)
        return await self._attach(settings, self._catalog.connect(), record.keys)

    async def _attach(
        self, settings: Settings[Any], connection: Connection, keys: ObjectKeys
    ) -> Any:
        has_restarted, kind = await connection.check(), KINDS[keys.kind]
        if isinstance(settings, QueueSettings) and settings.is_unique:
            self._use_first_key_function(keys, settings.options)
        stored = self._by_prefix.get(keys.prefix)
        if stored is None or stored.session.ended or stored.session.keys != keys:
            stored = kind(settings, self._client, connection, keys, {"restarted": has_restarted})
            self._by_prefix[keys.prefix] = stored
        front = stored.get_front(kind.front_type)
        stored.settings.adopt_callbacks(settings)
        await stored.opened()
        await stored.snapshot()
        await stored.session.ticker.wait_until_listening()
        return front

    def _use_first_key_function(self, keys: ObjectKeys, options: QueueOptions) -> None:
        first_keys, first = self._key_functions.get(keys.prefix, (None, None))
        if first is not None and first_keys == keys:
            options["unique_by"] = first
        else:
            self._key_functions[keys.prefix] = keys, options["unique_by"]

    async def list(self) -> "builtins.list[ObjectInfo]":
        return [record.info() for record in await self._catalog.records()]

    async def resize(self, shared_name: str, capacity: int | None) -> None:
        front = await self.open(shared_name)
        stored: StoredObject = front._flow_storage
        capacity = new_capacity(stored.settings, capacity)
        await stored.change({"op": "resize", "capacity": min(capacity or 0, 1 << 50) or False})

    async def delete(self, shared_name: str) -> None:
        await self._catalog.delete(shared_name)
        prefix = prefix_of(self._container, shared_name)
        self._key_functions.pop(prefix, None)
        if (stored := self._by_prefix.get(prefix)) is not None:
            await stored.catch_up()

    async def reset(self) -> None:
        await self._catalog.reset()
        self._key_functions.clear()
        for each in list(self._client.objects):
            await each.catch_up()

    async def _send_what_is_owed(self) -> None:
        """Wait until the store has it, for at most a `grace`."""
        with anyio.move_on_after(self._client.home.grace):
            await asyncio.gather(*(each.catch_up() for each in self._client.objects))


class ClientBlock(AbstractAsyncContextManager[StoredBackend]):
    """The block of `connect`. Times are in seconds."""

    _client: Client | None = None
    _keepalive: Keepalive | None = None

    def __init__(
        self,
        make_store: Callable[[Home], Store],
        container: str,
        grace: float,
        max_stall: float | None,
        types: UserTypes,
        name: str | None = None,
    ) -> None:
        self._make_store, self._container, self._types = make_store, container, types
        self._grace, self._max_stall, self._name = grace, max_stall, name

    async def __aenter__(self) -> StoredBackend:
        if self._client is not None:
            raise RuntimeError("a connect() is for one block: call it again")
        anyio.current_time()  # loads its back end now, so that no Ctrl-C splits that at the exit
        home = Home(self._grace)
        store = self._store = self._make_store(home)
        name = f"{socket.gethostname()}:{os.getpid()}" if self._name is None else self._name
        client = self._client = Client(home, self._types, name, set())
        try:
            await store.start()
        except BaseException:
            await self.__aexit__(None, None, None)
            raise

        def sessions() -> list[Session]:
            return [each.session for each in client.objects.copy()]

        if self._max_stall is not None:
            self._keepalive = Keepalive(home, store, self._max_stall, sessions)
        self.catalog = Catalog(home, store, self._container)
        return StoredBackend(client, self.catalog)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._client is not None
        home, objects = self._client.home, self._client.objects
        if self._keepalive is not None:
            self._keepalive.stop()
        if not home.is_at_home():  # the store will drop this client, unless it is the parent
            home.closed = True
            return
        with anyio.CancelScope(shield=True):
            try:
                await self._leave(home, objects)
            finally:
                for each in list(objects):
                    each.session.abort(home.disconnected())
                try:
                    await home.close()
                finally:
                    await self._store.close()

    async def _leave(self, home: Home, objects: set[StoredObject]) -> None:
        """Hand back what is held and send what is owed, for at most a `grace`.

        A cancellation is put off until then, or the store would take this client for dead.
        """
        reachable = [each for each in objects if not each.session.ticker.is_in_an_outage()]
        deadline, cancellation = anyio.current_time() + self._grace, None
        calls: list[Call] = []

        async def hand_back() -> None:
            with anyio.CancelScope(deadline=deadline):
                if not calls:
                    for each in reachable:
                        await each.finish_tasks()
                    calls.extend(each.leave() for each in reachable)
                for each, call in zip(reachable, calls, strict=True):
                    await each.driver.run(call, None)

        while not home.closed:
            task = home.spawn(hand_back())
            cancellation = await wait_until_done([task]) or cancellation
            if not task.cancelled():  # the end of `asyncio.run` cancels every task, this one too
                task.result()
                break
        if cancellation is not None:
            raise cancellation

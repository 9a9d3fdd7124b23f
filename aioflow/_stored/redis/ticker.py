"""Running scripts on Redis: a session's ticks, with its subscription."""

import asyncio
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from aioflow._base.errors import BackendError
from aioflow._stored import scripts
from aioflow._stored.redis.connections import Command
from aioflow._stored.redis.jobs import Job, Route
from aioflow._stored.redis.network import Node
from aioflow._stored.redis.replies import Action, Refusal
from aioflow._stored.store import UNADOPTED_MS, Chunk, TickSource

_TRIES_OF_AN_OUTAGE = 8


@functools.cache
def _eval(script: str, runs_when_full: bool, is_loaded: bool) -> Command:
    # Without allow-oom, a full server refuses the script before it has done anything.
    source = ("#!lua flags=allow-oom\n" if runs_when_full else "#!lua\n") + scripts.source(script)
    digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()
    return (b"EVALSHA", digest) if is_loaded else (b"EVAL", source)


def run_script(
    script: str, prefix: bytes, *args: object, runs_when_full: bool = True, is_loaded: bool = False
) -> Command:
    head = _eval(script, runs_when_full, is_loaded)
    return *head, b"2", prefix + b"meta", prefix + b"absent", *args


def store_chunks(chunks: Sequence[Chunk]) -> list[Command]:
    return [(b"SET", key, data, b"NX", b"PX", UNADOPTED_MS) for key, data in chunks]


class RedisTicker(Job):
    def __init__(self, route: Route, source: TickSource) -> None:
        super().__init__(route)
        self._source = source
        self._script_is_loaded = self._server_is_full = self._has_preview = False
        self._subscription: tuple[Node, bytes] | None = None
        self._is_listening = asyncio.Event()

    # Ticks

    def is_in_an_outage(self) -> bool:
        return self.failures >= _TRIES_OF_AN_OUTAGE

    def commands(self) -> Sequence[Command]:
        tick = self._source.next_tick(not self.failures, self._server_is_full, store_was_away=False)
        script = run_script(
            tick.script,
            tick.prefix,
            tick.argument,
            runs_when_full=self._server_is_full or not tick.adds_data,
            is_loaded=self._script_is_loaded,
        )
        commands = [*store_chunks(tick.chunks), script] if tick.chunks else [script]
        self._has_preview = tick.preview_key is not None
        return [*commands, (b"GETDEL", tick.preview_key)] if self._has_preview else commands

    def postponed(self, replies: list[Any] | None) -> None:
        reply = replies and replies[-1 - self._has_preview]
        if isinstance(reply, Refusal) and reply.action is not Action.FAIL:
            self._source.not_run()

    def finish(self, replies: list[Any]) -> None:
        reply = replies[-1 - self._has_preview]
        if isinstance(reply, Refusal):
            self._refused(reply)
            return
        self._server_is_full, self._script_is_loaded = False, True
        has_preview = self._has_preview and isinstance(replies[-1], bytes)
        self._source.answered(reply, replies[-1] if has_preview else None)

    def _refused(self, refusal: Refusal) -> None:
        error = self.route.node.refused(refusal)
        if refusal.action is Action.FAIL:
            self.abort(error)
            return
        self._source.not_run()
        if refusal.code == "NOSCRIPT" and self._script_is_loaded:
            self._script_is_loaded = False
            self.submit()
        elif refusal.code == "OOM" and not self._server_is_full:
            self._server_is_full = True  # the other script refuses the writes, and does the rest
            self.submit()
        else:
            self._source.refused(error)

    def give_up(self, error: BackendError) -> bool:
        return self._source.give_up(error)

    def abort(self, error: BackendError) -> None:
        self._source.abort(error)

    # Wake-ups

    def listen(self, channel: bytes | None) -> None:
        wanted = None if channel is None else (self.route.node, channel)
        if self._subscription != wanted:
            if self._subscription is not None:
                self._subscription[0].subscriber.unsubscribe(self._subscription[1])
            self._subscription = wanted
            if channel is not None:
                self.route.node.subscriber.subscribe(channel, self._hear)

    def _hear(self, message: bytes | None) -> None:
        if message is None:
            self._subscription = None
        else:
            self._is_listening.set()
        self._source.hear(message or b"")

    async def wait_until_listening(self) -> None:
        try:
            async with asyncio.timeout(max(1, self.route.network.home.grace)):
                await self._is_listening.wait()
        except TimeoutError:
            node = self.route.node
            trouble = node.subscriber.trouble or "no answer"
            raise BackendError(f"{node.name} allows no subscription: {trouble}") from None

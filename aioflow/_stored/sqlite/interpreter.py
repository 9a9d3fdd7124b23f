"""Runs the scripts of `_stored/lua/` with Redis's commands on SQLite's tables.

Redis has Lua 5.1, but lupa's build of that hashes only a sample of a long string's bytes. Thousands
of similar values, such as paths or URLs, then take quadratic time. So this is Lua 5.4.
"""

import functools
import sqlite3
from collections.abc import Sequence
from importlib import resources
from itertools import chain
from typing import Any

from lupa import lua54

from aioflow._stored import scripts

_COMMAND_PARTS = "statements", "hashes", "sorted_sets", "lists", "commands"


@functools.cache
def _source(*parts: str) -> bytes:
    return scripts.joined(parts, resources.files(__package__) / "lua").encode()


@functools.cache
def _script_source(script: str) -> bytes:
    return scripts.source(script).encode()


class Interpreter:
    """For one connection. Its cache is valid for as long as nothing else writes to the tables."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._lua = lua = lua54.LuaRuntime(
            encoding=None, register_eval=False, register_builtins=False
        )
        cursor, table_from = database.cursor(), lua.table_from

        def execute(statement: bytes, *parameters: object) -> int:
            # sqlite3 binds a bytearray at once, but first looks for an adapter for bytes.
            bound = [bytearray(each) if type(each) is bytes else each for each in parameters]
            return cursor.execute(statement.decode(), bound).rowcount

        def query(statement: bytes, *parameters: object) -> object:
            execute(statement, *parameters)
            return table_from(list(chain.from_iterable(cursor)))

        lua.execute(_source("msgpack"))
        interface = lua.execute(_source(*_COMMAND_PARTS), query, execute)
        self._run, self._finish = interface[b"run"], interface[b"finish"]
        self._forget = interface[b"forget"]
        self._compiled: dict[str, object] = {}

    def run(self, script: str, microseconds: int, key: bytes, arguments: Sequence[bytes]) -> Any:
        """Return what Redis would answer."""
        if script not in self._compiled:
            self._compiled[script] = self._lua.compile(_script_source(script))
        reply = self._run(self._compiled[script], microseconds, key, *arguments)
        if lua54.lua_type(reply) == "table":
            return [None if item is False else item for item in reply.values()]
        return reply

    def finish(self, clock: bytes) -> list[tuple[bytes, bytes]]:
        """Write what was held back, and the clock. Return what was published, by channel."""
        published = self._finish(clock)
        if published is None:
            return []
        cells = list(published.values())
        return list(zip(cells[::2], cells[1::2], strict=True))

    def forget(self) -> None:
        """Drop the cache, with what was held back or published."""
        self._forget()

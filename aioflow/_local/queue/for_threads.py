"""The fast path of a plain FIFO queue's blocking `enqueue` and `dequeue`, when they need not wait.

The usual path takes three times as long, and from the main thread also a trip to another thread, to
be safe from Ctrl-C. This one is safe where it is. Its data moves in statements that call nothing,
so no signal handler runs between them, and `settle` can be interrupted and begun again.
"""

from collections import deque
from functools import wraps
from typing import Any

from aioflow._base import arguments
from aioflow._local.queue.buffers import DequeBuffer
from aioflow._local.queue.rules import QueueRules
from aioflow._waiting.threads.sharing import Sharing
from aioflow._workers.errands import put_off_ctrl_c


def has_fast_path(rules: QueueRules) -> bool:
    buffer = rules.buffer
    return isinstance(buffer, DequeBuffer) and not buffer.schema.typed


def _parts(rules: QueueRules) -> tuple[Sharing, deque[Any]]:
    assert rules.sharing is not None and isinstance(rules.buffer, DequeBuffer)
    return rules.sharing, rules.buffer.rows


def fast_dequeue(rules: QueueRules, usual_path: Any) -> Any:
    sharing, rows = _parts(rules)

    def take(taken: list[Any]) -> None:
        is_quiet = rules.size > rules.quiet_read_above
        if is_quiet or (not rules.watched and not rules.buffer.returned and rules.offers(1)):
            taken += (rows[0],)
            del rows[0]
            rules.size -= 1
            rules.total_out += 1
            if not is_quiet:
                try:
                    rules.settle()
                except BaseException:
                    rules.settle()
                    raise

    @wraps(usual_path)
    def dequeue(*, timeout_ms: float | None = None) -> Any:
        if timeout_ms is not None:
            arguments.timeout(timeout_ms)
        taken: list[Any] = []
        try:
            sharing.run(take, taken)
        except KeyboardInterrupt:
            if not taken:
                raise
            put_off_ctrl_c()
        return taken[0] if taken else usual_path(timeout_ms=timeout_ms)

    return dequeue


def fast_enqueue(rules: QueueRules, usual_path: Any) -> Any:
    sharing, rows = _parts(rules)
    may_drop = rules.settings.get("overflow", "wait") != "wait"

    def put(unwritten: list[Any]) -> None:
        nonlocal rows
        is_quiet = rules.size < rules.quiet_write_below
        if is_quiet or (not rules.watched and not may_drop and rules.admits(1)):
            rows += unwritten
            del unwritten[0]
            rules.size += 1
            rules.total_in += 1
            if not is_quiet:
                try:
                    rules.settle()
                except BaseException:
                    rules.settle()
                    raise

    @wraps(usual_path)
    def enqueue(value: Any, *, timeout_ms: float | None = None) -> None:
        if timeout_ms is not None:
            arguments.timeout(timeout_ms)
        unwritten = [value]
        try:
            if not sharing.is_in_a_step():
                sharing.run(put, unwritten)
        except KeyboardInterrupt:
            if unwritten:
                raise
            put_off_ctrl_c()
        if unwritten:
            usual_path(value, timeout_ms=timeout_ms)

    return enqueue

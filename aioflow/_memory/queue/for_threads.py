"""The fast paths of a queue's blocking `enqueue` and `dequeue`, for calls that need not wait.

A coroutine and an operation take three times as long as a quiet call, so threads try that first.

The main thread cannot, since Ctrl-C could split it, and its usual path adds a trip to another
thread. So for a plain FIFO queue it has steps that are safe where they are. Their data moves in
statements that call nothing, so no signal handler runs between them, and `settle` can be
interrupted and begun again.
"""

from functools import wraps
from typing import Any

from aioflow._base import arguments
from aioflow._base.errors import WouldBlockError
from aioflow._memory.queue.buffers import DequeBuffer
from aioflow._memory.queue.rules import QueueRules
from aioflow._waiting.seam import NOT_YET
from aioflow._workers.errands import gets_signals, put_off_ctrl_c


def fast_dequeue(rules: QueueRules, usual_path: Any) -> Any:
    assert rules.lock is not None
    run, take_if_fast, is_plain = rules.lock.run, rules.take_if_fast, _is_plain(rules)

    @wraps(usual_path)
    def dequeue(*, timeout_ms: float | None = None) -> Any:
        if timeout_ms is not None:
            arguments.timeout(timeout_ms)
        if not gets_signals():
            if (element := run(take_if_fast)) is not NOT_YET:
                return element
        elif is_plain:
            taken: list[Any] = []
            try:
                run(_take_whole, rules, taken)
            except KeyboardInterrupt:
                if not taken:
                    raise
                put_off_ctrl_c()
            if taken:
                return taken[0]
        return usual_path(timeout_ms=timeout_ms)

    return dequeue


def fast_enqueue(rules: QueueRules, usual_path: Any) -> Any:
    """For a queue without `dtypes`."""
    assert rules.lock is not None
    run, put_if_fast, is_plain = rules.lock.run, rules.put_if_fast, _is_plain(rules)

    @wraps(usual_path)
    def enqueue(value: Any, *, timeout_ms: float | None = None) -> None:
        if timeout_ms is not None:
            arguments.timeout(timeout_ms)
        unwritten = [value]
        try:
            if not gets_signals():
                if run(put_if_fast, value):
                    return
            elif is_plain:
                run(_put_whole, rules, unwritten)
        except WouldBlockError:  # this has interrupted a step, and the usual path puts it off
            pass
        except KeyboardInterrupt:
            if unwritten:
                raise
            put_off_ctrl_c()
        if unwritten:
            usual_path(value, timeout_ms=timeout_ms)

    return enqueue


def _is_plain(rules: QueueRules) -> bool:
    return isinstance(rules.buffer, DequeBuffer) and not rules.buffer.schema.typed


def _take_whole(rules: QueueRules, taken: list[Any]) -> None:
    buffer: Any = rules.buffer
    is_fast = rules.size > rules.fast_read_above
    if is_fast or (not rules.watched and not buffer.returned and rules.can_take(1)):
        taken += (buffer.rows[0],)
        del buffer.rows[0]
        rules.size -= 1
        rules.total_out += 1
        try:
            if not is_fast:
                rules.settle()
        except BaseException:
            rules.settle()
            raise


def _put_whole(rules: QueueRules, unwritten: list[Any]) -> None:
    buffer: Any = rules.buffer
    is_fast = rules.size < rules.fast_write_below
    never_drops = rules.capacity == rules.bound
    if is_fast or (not rules.watched and never_drops and rules.can_put(1)):
        buffer.rows += unwritten
        del unwritten[0]
        rules.size += 1
        rules.total_in += 1
        try:
            if not is_fast:
                rules.settle()
        except BaseException:
            rules.settle()
            raise

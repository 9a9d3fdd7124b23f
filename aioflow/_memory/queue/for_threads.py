"""A thread's `enqueue` and `dequeue` that need not wait, without a coroutine or an operation.

Those would take three times as long. The main thread has more to do, since Ctrl-C could split a
step, and its usual path adds a trip to another thread. So for a plain FIFO queue it has steps that
are safe where they are. Their data moves in statements that call nothing, so no signal handler runs
between them, and `settle` can be interrupted and begun again.
"""

from collections import deque
from typing import Any

from aioflow._base.errors import WouldBlockError
from aioflow._memory.queue.buffers import DequeBuffer
from aioflow._memory.queue.rules import QueueRules
from aioflow._waiting.seam import NOT_YET
from aioflow._workers.errands import gets_signals, put_off_ctrl_c


def try_take(rules: QueueRules) -> Any:
    lock, buffer = rules.lock, rules.buffer
    assert lock is not None
    if not gets_signals():
        return lock.run(rules.try_take)
    taken: list[object] = []
    try:
        if isinstance(buffer, DequeBuffer) and buffer.check is None:
            lock.run(_take_whole, rules, buffer.rows, taken)
    except KeyboardInterrupt:
        if not taken:
            raise
        put_off_ctrl_c()
    return taken[0] if taken else NOT_YET


def try_put(rules: QueueRules, value: object) -> bool:
    lock, buffer = rules.lock, rules.buffer
    assert lock is not None
    if buffer.check is not None:
        return False
    unwritten = [value]
    try:
        if not gets_signals():
            return lock.run(rules.try_put, value)
        if isinstance(buffer, DequeBuffer):
            lock.run(_put_whole, rules, buffer.rows, unwritten)
    except WouldBlockError:  # this has interrupted a step, and the usual path puts it off
        pass
    except KeyboardInterrupt:
        if unwritten:
            raise
        put_off_ctrl_c()
    return not unwritten


def _take_whole(rules: QueueRules, rows: deque[object], taken: list[object]) -> None:
    is_fast = rules.size > rules.fast_read_above
    if is_fast or (not rules.watched and not rules.buffer.returned and rules.can_take(1)):
        taken += (rows[0],)
        del rows[0]
        rules.size -= 1
        rules.total_out += 1
        try:
            if not is_fast:
                rules.settle()
        except BaseException:
            rules.settle()
            raise


def _put_whole(rules: QueueRules, rows: deque[object], unwritten: list[object]) -> None:
    is_fast = rules.size < rules.fast_write_below
    never_drops = rules.capacity == rules.bound
    if is_fast or (not rules.watched and never_drops and rules.can_put(1)):
        rows += unwritten
        del unwritten[0]
        rules.size += 1
        rules.total_in += 1
        try:
            if not is_fast:
                rules.settle()
        except BaseException:
            rules.settle()
            raise

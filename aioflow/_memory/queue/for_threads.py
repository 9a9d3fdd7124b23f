"""A thread's `enqueue` and `dequeue` that need not wait, as one step under the lock.

A coroutine and an operation would take three times as long. In the main thread Ctrl-C can split a
step, so the usual path there adds a trip to another thread. The steps of a plain FIFO queue are
safe in any thread. Their data moves in statements that call nothing, so no signal handler runs
between them, and `settle` can be interrupted and begun again.
"""

from aioflow._memory.queue.buffers import DequeBuffer
from aioflow._memory.queue.rules import QueueRules
from aioflow._objects.queue import ThreadSteps
from aioflow._waiting.seam import NOT_YET
from aioflow._workers.errands import gets_signals


def thread_steps(rules: QueueRules, checks_values: bool) -> ThreadSteps:
    assert rules.lock is not None
    buffer = rules.buffer
    if isinstance(buffer, DequeBuffer) and not checks_values:
        return _plain_steps(rules, buffer)

    def put(unwritten: list[object]) -> None:
        if not checks_values and not gets_signals() and rules.try_put(unwritten[0]):
            unwritten.clear()

    def take(taken: list[object]) -> None:
        if not gets_signals() and (element := rules.try_take()) is not NOT_YET:
            taken.append(element)

    return ThreadSteps(rules.lock.run, put, take)


def _plain_steps(rules: QueueRules, buffer: DequeBuffer) -> ThreadSteps:
    assert rules.lock is not None
    never_drops = rules.settings.options.get("overflow", "wait") == "wait"

    def put(unwritten: list[object]) -> None:
        is_fast = rules.size < rules.fast_write_below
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

    def take(taken: list[object]) -> None:
        is_fast = rules.size > rules.fast_read_above
        if is_fast or (
            not (rules.watched or rules.delayed or buffer.must_merge) and rules.can_take(1)
        ):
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

    return ThreadSteps(rules.lock.run, put, take)

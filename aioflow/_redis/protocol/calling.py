"""Waiting for a verdict: what a timeout or a cancellation does to a call that is on its way.

A read can always be left: its grant goes back. A write that was sent must hear the verdict, or
its caller could not know whether it happened.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from aioflow._base.errors import OutcomeUnknownError
from aioflow._redis.protocol.session import Call, Session
from aioflow._waiting.line import wrong_thread

_GRACE_SECONDS = 1.0
"""How long past its deadline a call waits for the server to agree."""
_owed_a_cancellation: set[asyncio.Task[Any]] = set()

OnNotice = Callable[[Call, Any], Awaitable[None]]


async def perform(
    session: Session, call: Call, timeout: float | None, on_notice: OnNotice | None = None
) -> None:
    """Send a call, and return once it has its verdict."""
    loop, task = session.loop, asyncio.current_task()
    if task is None or task.get_loop() is not loop:
        raise wrong_thread(session.label)
    if task in _owed_a_cancellation and not call.insists:
        await asyncio.sleep(0)  # or a loop of writes could outrun its cancellation for ever
    payload = call.payload
    if payload is not None:
        call.op |= payload.fields
        if payload.chunks > 1 and session.ended is None:
            await session.blobs.upload(payload)
        elif payload.chunks:
            call.stores = list(session.blobs.stores(payload))
    timers = []
    if timeout == 0:
        call.op["now"] = True
    elif timeout is not None:
        timers.append(loop.call_later(timeout, _expire, session, call))
    if timeout is not None:
        timers.append(loop.call_later(timeout + _GRACE_SECONDS, _stop_waiting, session, call))
    earlier_requests = task.cancelling()
    session.start(call)
    try:
        while call.code is None:
            if call.notice is not None and on_notice is not None:
                notice, call.notice = call.notice, None
                await on_notice(call, notice)
            else:
                call.future = loop.create_future()
                await call.future
    except (Exception, asyncio.CancelledError) as error:
        if not (call.insists or (call.writes and call.sent)):
            session.abandon(call)
            raise
        if not call.insists:
            session.follow_up(b"cancel", call)
        cancellation = await _await_verdict(call) or error
        if call.code != b"ok" and not isinstance(call.value, OutcomeUnknownError):
            raise cancellation from None
        if isinstance(cancellation, asyncio.CancelledError):
            _cancel_later(task, cancellation, min(earlier_requests, task.cancelling() - 1))
    finally:
        for timer in timers:
            timer.cancel()


def _expire(session: Session, call: Call) -> None:
    if call.sent:
        session.follow_up(b"expire", call)
    elif call.op:
        call.op["now"] = True


def _stop_waiting(session: Session, call: Call) -> None:
    if call.code is not None:
        return
    if call.writes and call.sent:
        call.op["overdue"] = True
        session.follow_up(b"cancel", call)
    else:
        call.decide(b"silent", None)
        session.abandon(call)


async def _await_verdict(call: Call) -> asyncio.CancelledError | None:
    """Wait, whatever happens, for at most a lease. Return the last cancellation meanwhile."""
    cancellation = None
    with anyio.CancelScope(shield=True):
        while call.code is None:
            call.future = asyncio.Future()
            try:
                await call.future
            except asyncio.CancelledError as error:
                cancellation = error
    return cancellation


def _cancel_later(task: asyncio.Task[Any], error: asyncio.CancelledError, settled: int) -> None:
    """Deliver a cancellation at the task's next wait, unless its scope has ended by then."""
    repeats_itself = bool(error.args) and anyio.current_effective_deadline() == -math.inf
    message = error.args[:1]

    def deliver() -> None:
        _owed_a_cancellation.discard(task)
        if not repeats_itself and task.cancelling() > max(0, settled) and task.cancel(*message):
            task.uncancel()  # it is the same request, and `asyncio.timeout` counts them

    _owed_a_cancellation.add(task)
    task.get_loop().call_soon(deliver)

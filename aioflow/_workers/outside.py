"""Who waits for a thread or a process. Virtual time stands still while anyone does."""

import asyncio
import weakref
from typing import Protocol


class Waiter(Protocol):
    loop: asyncio.AbstractEventLoop

    def is_waiting_outside(self) -> bool: ...


_waiters: weakref.WeakValueDictionary[int, Waiter] = weakref.WeakValueDictionary()


def hold_virtual_time(waiter: Waiter) -> None:
    """Have it asked, for as long as it exists."""
    _waiters.setdefault(id(waiter), waiter)


def is_waiting_outside(loop: asyncio.AbstractEventLoop) -> bool:
    waiters = [reference() for reference in _waiters.valuerefs()]
    return any(each and each.loop is loop and each.is_waiting_outside() for each in waiters)

"""The one fork hook. A child has a copy of its parent's objects, but none of its other threads."""

import os
import sys
import threading
from collections.abc import Callable

Callback = Callable[[], object]
_EXIT_THREAD = "aioflow exit"
_before: list[Callback] = []
_in_parent: list[Callback] = []
_in_child: list[Callback] = []


def after_fork(callback: Callback) -> None:
    """Call this in each forked child, for as long as the program runs."""
    _in_child.append(callback)


def around_fork(before: Callback, after: Callback) -> None:
    """Call these in the parent."""
    _before.append(before)
    _in_parent.append(after)


def at_exit_of_a_child(callback: Callback) -> None:
    """Stand in for `atexit`, which a child that `multiprocessing` has forked may skip.

    Its finalisers can run before its threads are joined, so the callback waits for those.
    """

    def busy_threads() -> list[threading.Thread]:
        own = threading.main_thread(), threading.current_thread()
        return [
            each
            for each in threading.enumerate()
            if not each.daemon and each not in own and each.name != _EXIT_THREAD
        ]

    def call_after_threads() -> None:
        while threads := busy_threads():
            threads[0].join()
        callback()

    def wait_in_a_thread() -> None:
        """Some threads, such as an executor's, end only after the finalisers."""
        threading.Thread(target=call_after_threads, name=_EXIT_THREAD, daemon=False).start()

    def finalise() -> None:
        if busy_threads():
            wait_in_a_thread()
        else:
            callback()

    util, caller = sys.modules.get("multiprocessing.util"), threading.current_thread()
    if util is None:
        return
    if util.is_exiting() and not caller.daemon and caller is not threading.main_thread():
        wait_in_a_thread()  # the finalisers may have run already
    else:
        util.Finalize(None, finalise, exitpriority=-100)


def _call_all(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _call_all(_before),
        after_in_parent=lambda: _call_all(_in_parent),
        after_in_child=lambda: _call_all(_in_child),
    )

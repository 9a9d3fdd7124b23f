"""Checking that a block leaves nothing behind."""

from collections.abc import Iterator
from contextlib import contextmanager

from aioflow._local import registry
from aioflow._local.primitive import Primitive
from aioflow.testing._diagnosis import describe_objects, has_waiters


@contextmanager
def assert_no_leaks() -> Iterator[None]:
    """Fail if an object made in the block is left with waiters, elements or incomplete keys.

    Such objects are kept alive until the block ends, so that dropping one hides nothing. A block
    that raises is not checked.
    """
    __tracebackhide__ = True
    made: list[Primitive] = []
    registry.recorders.append(made)
    try:
        yield
    finally:
        registry.recorders[:] = [other for other in registry.recorders if other is not made]
    leaking = [each for each in made if each._leftovers() or has_waiters(each)]
    if leaking:
        raise AssertionError(f"left with waiters or unread data:\n{describe_objects(leaking)}")

"""`writer` blocks, which close an object once all its producers have finished."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar

from aioflow._base import arguments
from aioflow._base.errors import FlowError, InvalidArgumentError

W = TypeVar("W")


def different_count(label: str, existing: int, wanted: int) -> FlowError:
    return InvalidArgumentError(f"{label} already has writer(of={existing}), not of={wanted}")


class Writable:
    """Its port supplies `begin_writer` and `finish_writer`."""

    def __port__(self) -> Any:
        raise NotImplementedError

    def writer(self, *, of: int = 1, name: str | None = None) -> AbstractAsyncContextManager[Self]:
        """Mark an `async with` block as one of `of` producers. The last to finish closes this.

        Blocks count whenever they began, and those with one `name` count once.

        Cancellation:
            A block that fails or is cancelled closes the object with that error. If the object
            has a `shared_name`, the block only does not count, so that another can take its place.
        """
        name = None if name is None else arguments.text("name", name)
        return _WriterBlock(self, self.__port__(), arguments.count("of", of, least=1), name)


class _WriterBlock(AbstractAsyncContextManager[W]):
    def __init__(self, owner: W, port: Any, of: int, name: str | None) -> None:
        self._owner, self._port, self._of, self._name = owner, port, of, name

    async def __aenter__(self) -> W:
        await self._port.begin_writer(self._of)
        return self._owner

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            await self._port.finish_writer(self._name)
        elif self._port.names.shared_name is None:
            self._port.close(cancel=True, error=error)

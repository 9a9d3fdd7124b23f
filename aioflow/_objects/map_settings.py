"""A staging map's options, what its `values` and `indices` mean, and the bytes of a part."""

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypedDict

import numpy as np

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import FlowError, InvalidArgumentError, ResourceExhaustedError
from aioflow._elements.component import Component
from aioflow._elements.schema import Schema
from aioflow._objects.expiry import KeyOptions
from aioflow._objects.settings import Handling, Option, Settings, as_bool

Indices = Iterable[int] | Iterable[str] | None
Sizeof = Callable[[Any], int]
_BUILT_IN = frozenset({int, float, bool, type(None), tuple, list, dict})
_TEXT, _ARRAYS = (str, bytes), (np.ndarray, np.generic)


def map_limit(name: str, value: object) -> int | None:
    return arguments.limit(name, value, zero_is_unbounded=True)


class _Limits(TypedDict, total=False):
    capacity: Annotated[int | None, Option(None, map_limit)]
    memory_limit: Annotated[int | None, Option(None, map_limit)]
    ordered: Annotated[bool, Option(False, as_bool)]
    sizeof: Annotated[Sizeof | None, Option(None, arguments.callback, is_shared=False)]


class MapOptions(_Limits, KeyOptions, Handling, total=False):
    pass


class MapSettings(Settings[MapOptions]):
    """It also converts between a caller's values and parts by position."""

    def __init__(
        self, kind: str, dtypes: object, shapes: object, options: Mapping[str, object]
    ) -> None:
        super().__init__(kind, MapOptions, options)
        self.schema = Schema(self.label, dtypes, shapes, ragged=True)
        self.shared |= self.schema.settings()
        self.everything = range(self.schema.width)

    def positions(self, indices: Indices) -> Sequence[int]:
        if indices is None:
            return self.everything
        given = arguments.listed(f"{self.label}: indices", indices)
        places = [self.schema.position(index) for index in given]
        in_order = sorted(places) if self.schema.named else places
        if not places or in_order != sorted(set(places)):
            raise InvalidArgumentError(
                f"{self.label}: indices must be rising positions, or different names, "
                f"and at least one; got {brief(given)}"
            )
        return places

    def check(self, values: object, indices: Indices, copy: bool = True) -> dict[int, Any]:
        """Return the checked values of a stage, by position."""
        schema, check = self.schema, Component.own if copy else Component.check
        if indices is None and schema.single:
            return {0: check(schema.components[0], values) if schema.typed else values}
        if schema.named and isinstance(values, Mapping):
            places = self.positions(list(values))
            if indices is not None and set(self.positions(indices)) != set(places):
                raise InvalidArgumentError(
                    f"{self.label}: values has the names {brief(list(values))}, unlike indices"
                )
            values = list(values.values())
        else:
            places = self.positions(indices)
            values = schema.unpack(values) if indices is None else values
        if not isinstance(values, list | tuple) or len(values) != len(places):
            raise InvalidArgumentError(
                f"{self.label}: expected a list of {len(places)} values, one for each index; "
                f"got {brief(values)}"
            )
        return {p: check(schema.components[p], v) for p, v in zip(places, values, strict=True)}

    def weigh(self, place: int, cell: object) -> int:
        sizeof = self.options["sizeof"]
        if type(cell) in _BUILT_IN and sizeof is None:
            return sys.getsizeof(cell)
        if isinstance(cell, _TEXT):
            return len(cell)
        if isinstance(cell, _ARRAYS):
            text = self.schema.components[place].text
            return sum(map(len, cell.ravel().tolist())) if text else cell.nbytes
        if sizeof is not None:
            return arguments.count(f"{self.label}: the result of sizeof", sizeof(cell))
        nbytes = getattr(cell, "nbytes", None)
        return int(nbytes) if isinstance(nbytes, int | np.integer) else sys.getsizeof(cell)

    def pack(self, places: Sequence[int], cells: list[Any]) -> Any:
        """Return what a read of these positions gives."""
        if places is self.everything:
            return self.schema.pack(cells)
        if self.schema.named:
            return {self.schema.names[p]: cell for p, cell in zip(places, cells, strict=True)}
        return tuple(cells)

    def whole(self, parts: dict[int, Any]) -> Any:
        schema = self.schema
        return parts[0] if schema.single else schema.pack([parts[p] for p in self.everything])

    def read_only(self, place: int, cell: object) -> Any:
        return self.schema.components[place].read_only(cell)

    def already_staged(self, key: Hashable) -> FlowError:
        return InvalidArgumentError(
            f"{self.label}: key {brief(key)} is already staged, or has that component; "
            "nothing was staged"
        )

    def already_taken(self, key: Hashable) -> FlowError:
        return InvalidArgumentError(
            f"{self.label}: a wanted component of key {brief(key)} was already unstaged; "
            "ask for the others with indices="
        )

    def too_large(self, key: Hashable, nbytes: int) -> FlowError:
        return ResourceExhaustedError(
            f"{self.label}: key {brief(key)} needs {nbytes} bytes and can never fit "
            f"memory_limit={self.options['memory_limit']}"
        )

"""An element's structure, as `dtypes` and `shapes` declare it: one value, a tuple or a dict."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError
from aioflow._elements.casting import Array
from aioflow._elements.component import Component


class Schema:
    """Takes elements and batches apart into components, and puts them together again."""

    def __init__(self, label: str, dtypes: Any, shapes: Any, *, ragged: bool = False) -> None:
        self.label = label
        self.typed = dtypes is not None
        self.named = isinstance(dtypes, Mapping)
        self.single = not self.named and not isinstance(dtypes, list | tuple)
        if not self.typed and shapes is not None:
            raise InvalidArgumentError(f"{label}: shapes need dtypes")
        if self.single:
            dtypes, shapes = [dtypes if self.typed else object], [shapes]
        if not dtypes:
            raise InvalidArgumentError(f"{label}: dtypes is empty; use None for Python objects")
        self.names: list[Any] = list(dtypes if self.named else range(len(dtypes)))
        self.width = len(self.names)
        self.components = [
            Component(
                f"{label}: {'the value' if self.single else f'component {name!r}'}",
                dtypes[name],
                shape,
            )
            for name, shape in zip(self.names, self._mirror(shapes), strict=True)
        ]
        self.fixed = all(component.fixed for component in self.components)
        self._positions = {name: place for place, name in enumerate(self.names)}
        self._unshaped = next((c for c in self.components if c.shape is None), None)
        for component in self.components:
            if not ragged and None in (component.shape or ()):
                raise InvalidArgumentError(
                    f"{component.label} has a None dimension, which needs a PaddingFIFOQueue, "
                    "a Batcher or a StagingMap"
                )

    def _mirror(self, shapes: object) -> Sequence[Any]:
        if shapes is None:
            return [None] * self.width
        if self.named and isinstance(shapes, Mapping) and shapes.keys() <= set(self.names):
            return [shapes.get(name) for name in self.names]
        if not self.named and isinstance(shapes, list | tuple) and len(shapes) == self.width:
            return shapes
        raise InvalidArgumentError(
            f"{self.label}: shapes must mirror dtypes, with one shape for each of the "
            f"components {self.names}; got {brief(shapes)}"
        )

    def settings(self) -> dict[str, Any]:
        """Return `dtypes` and `shapes` in a form that is equal for equal declarations."""
        if not self.typed:
            return {"dtypes": None, "shapes": None}
        dtypes = [component.dtype_name for component in self.components]
        shapes = [None if c.shape is None else list(c.shape) for c in self.components]
        if self.single:
            return {"dtypes": dtypes[0], "shapes": shapes[0]}
        if self.named:
            dtypes = [f"{name!r}: {dtype}" for name, dtype in zip(self.names, dtypes, strict=True)]
        return {"dtypes": dtypes, "shapes": shapes}

    def require_shapes(self, cure: str = "or read one element at a time") -> None:
        if self._unshaped is not None:
            raise InvalidArgumentError(
                f"{self._unshaped.label} has no declared shape, so it cannot be batched: "
                f"pass shapes= to the constructor (a scalar's is ()) {cure}".strip()
            )

    def position(self, component: object) -> int:
        """Return the position of a component that is given by position or by name."""
        if isinstance(component, str):
            place = self._positions.get(component, -1)
        else:
            place = arguments.integer(f"{self.label}: a component that is no name", component)
            place = self._positions.get(place, place) if self.named else place
        if not 0 <= place < self.width:
            raise InvalidArgumentError(
                f"{self.label} has no component {brief(component)}; it has {self.names}"
            )
        return place

    def pack(self, cells: Sequence[Any]) -> Any:
        if self.single:
            return cells[0]
        return dict(zip(self.names, cells, strict=True)) if self.named else tuple(cells)

    def unpack(self, value: Any) -> Sequence[Any]:
        if self.single:
            return (value,)
        if self.named:
            if hasattr(value, "keys") and set(value.keys()) == self._positions.keys():
                return [value[name] for name in self.names]
            wanted = f"a dict with the names {self.names}"
        else:
            if isinstance(value, tuple | list) and len(value) == self.width:
                return value
            wanted = f"a tuple of {self.width} components"
        raise InvalidArgumentError(f"{self.label}: expected {wanted}; got {brief(value)}")

    def priority_of(self, element: object) -> Any:
        """Return the first component; without `dtypes`, the first item or else the element."""
        if self.typed:
            return self.unpack(element)[0]
        return element[0] if isinstance(element, tuple | list) and element else element

    def _pairs(self, value: object) -> Iterable[tuple[Component, Any]]:
        return zip(self.components, self.unpack(value), strict=True)

    def check(self, value: object) -> list[Any]:
        """Return an element's valid cells, which may still share memory with it."""
        return [component.check(part) for component, part in self._pairs(value)]

    def own(self, value: object) -> Any:
        """Return a checked copy of an element."""
        if not self.typed:
            return value
        return self.pack([component.own(part) for component, part in self._pairs(value)])

    def check_many(self, values: object) -> list[Array]:
        """Return a batch as one valid block per component, all of one length."""
        if self.single:
            return [self.components[0].check_many(values)]
        if isinstance(values, list) and not self.named:
            raise InvalidArgumentError(
                f"{self.label}: a batch is a tuple with one column per component, not a list; "
                "to turn a list of rows into one, use tuple(zip(*rows))"
            )
        blocks = [component.check_many(part) for component, part in self._pairs(values)]
        lengths = [len(block) for block in blocks]
        if len(set(lengths)) > 1:
            raise InvalidArgumentError(
                f"{self.label}: the components {self.names} of a batch have {lengths} rows"
            )
        return blocks

    def rows(self, blocks: Sequence[Array]) -> list[Any]:
        """Return copies of the elements in checked blocks."""
        columns = [c.cells(block) for c, block in zip(self.components, blocks, strict=True)]
        if self.single:
            return columns[0]
        return [self.pack(cells) for cells in zip(*columns, strict=True)]

    def stack(self, elements: Sequence[Any]) -> Any:
        """Return a new batch of checked elements."""
        if not self.typed:
            return list(elements)
        if self.single:
            return self.components[0].stack(elements)
        pairs = zip(self.components, self.names, strict=True)
        return self.pack([c.stack([element[name] for element in elements]) for c, name in pairs])

"""Declaring options, and checking the arguments that an object is made with.

An option is declared once, as a field of a `TypedDict`: `name: Annotated[type, Option(...)]`.
Constructors and back ends take that as `**options`, so none of them repeats it.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import (
    Annotated,
    Any,
    Generic,
    NamedTuple,
    TypedDict,
    TypeVar,
    cast,
    get_args,
    get_type_hints,
)

from aioflow._base.errors import InvalidArgumentError
from aioflow._base.names import Names

Options = TypeVar("Options", bound=Mapping[str, object], covariant=True)
F = TypeVar("F", bound=Callable[..., object])


def _as_given(name: str, value: object) -> object:
    return value


def as_bool(name: str, value: object) -> bool:
    return bool(value)


class Option(NamedTuple):
    default: object
    check: Callable[[str, Any], object] = _as_given
    """Takes its name and a value, and returns the value to use. A default of None needs none."""
    is_shared: bool = True
    """Whether all who use a `shared_name` must agree on it. A store records those that are."""
    stored_format: int | Callable[[Any], int] = 1
    """The oldest stored format that can hold a value other than the default."""

    def checked(self, name: str, value: object) -> object:
        return None if value is self.default is None else self.check(name, value)

    def format_for(self, name: str, value: object) -> int:
        """Return the oldest stored format that can hold a checked value."""
        if value == self.checked(name, self.default):
            return 1
        return self.stored_format(value) if callable(self.stored_format) else self.stored_format


class Handling(TypedDict, total=False):
    thread_safe: Annotated[bool, Option(False, is_shared=False)]
    name: Annotated[str | None, Option(None, is_shared=False)]


class Naming(TypedDict, total=False):
    """What a constructor takes, and a back end supplies."""

    shared_name: Annotated[str | None, Option(None, is_shared=False)]
    container: Annotated[str, Option("", is_shared=False)]


class ConstructorOptions(Handling, Naming, total=False):
    """Those of a class that has none of its own."""


@functools.cache
def _fields(declaration: type) -> dict[str, tuple[object, Option]]:
    """Return the type and the `Option` of each field."""
    hints = get_type_hints(declaration, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items()}


def spelled_out(function: F) -> F:
    """Have `help` and `inspect.signature` show the options that `**options` stands for."""
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    [declaration] = get_args(options.annotation)
    parameters += [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=option.default, annotation=hint)
        for name, (hint, option) in _fields(declaration).items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


class Settings(Generic[Options]):
    """An object's checked arguments. Each kind adds those that it takes by position."""

    def __init__(self, kind: str, declaration: type, given: Mapping[str, object]) -> None:
        fields = _fields(declaration) | _fields(Naming)
        self.declared = {name: option for name, (_, option) in fields.items()}
        for unknown in given.keys() - self.declared.keys():
            raise TypeError(f"{kind} got an unexpected keyword argument {unknown!r}")
        values: dict[str, Any] = {}
        for name, option in self.declared.items():
            values[name] = option.checked(name, given.get(name, option.default))
        self.options = cast(Options, values)
        self.names = Names(kind, values["name"], values["shared_name"], values["container"])
        self.label = self.names.label
        self.is_thread_safe = bool(values["thread_safe"])
        self.shared: dict[str, Any] = {"kind": kind}
        """What must agree between the users of a `shared_name`."""
        self.shared |= {
            name: values[name] for name, each in self.declared.items() if each.is_shared
        }

    def adopt_callbacks(self, other: "Settings[Any]") -> None:
        """Take over the callbacks that a later user of the name gives and this object lacks."""
        options = cast(dict[str, object], self.options)
        for name, value in other.options.items():
            if callable(value) and options[name] is None:
                options[name] = value


def require_same(
    existing: Mapping[str, object],
    current_capacity: int | None,
    settings: Settings[Any],
    what: str | None = None,
) -> None:
    """Refuse to reach a shared object as another kind, or with other settings.

    A resized object has two capacities that will do: its first, and its current one. One that an
    older release has stored has the defaults of the options that came later.
    """
    wanted, what = settings.shared, what or f"shared_name {settings.names.shared_name!r}"
    defaults = {name: each.checked(name, each.default) for name, each in settings.declared.items()}
    existing = {**defaults, **existing}
    if wanted.get("capacity") != existing.get("capacity"):
        existing = {**existing, "capacity": current_capacity}
    compared = ["kind"] if existing.get("kind") != wanted["kind"] else list(wanted)
    differences = [
        f"{name}={existing.get(name)!r}, not {wanted[name]!r}"
        for name in compared
        if existing.get(name) != wanted[name]
    ]
    if differences:
        raise InvalidArgumentError(f"{what} already exists with {'; '.join(differences)}")

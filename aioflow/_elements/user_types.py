"""The classes that a program lets travel: each is taken apart into plain data, and built again.

No constructor or validator runs on the way back, so a value cannot change a second time.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError

Defaults = Mapping[str, Callable[[], Any]]


class UnreadableError(InvalidArgumentError):
    """A stored value is sound, but this reader cannot build it. It must stay."""


class _Form(NamedTuple):
    take_apart: Callable[[Any], Any]
    build: Callable[[Any, Any], Any]


def _filled(names: Iterable[str], stored: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
    """A field that the writer's class lacked gets its default."""
    fields = {name: stored[name] if name in stored else defaults[name]() for name in names}
    if unknown := stored.keys() - fields.keys():
        raise KeyError(min(unknown))
    return fields


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _dataclass_parts(value: Any) -> Any:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    return [fields, {name: each for name, each in attributes.items() if name not in fields}]


def _dataclass(cls: Any, parts: Any) -> Any:
    fields, missing = dataclasses.fields(cls), dataclasses.MISSING
    defaults: dict[str, Any] = {
        f.name: _constant(f.default) for f in fields if f.default is not missing
    }
    defaults |= {f.name: f.default_factory for f in fields if f.default_factory is not missing}
    value = object.__new__(cls)
    for name, each in _filled([field.name for field in fields], parts[0], defaults).items():
        object.__setattr__(value, name, each)
    if parts[1]:
        vars(value).update(parts[1])
    return value


def _named_tuple(cls: Any, fields: Any) -> Any:
    defaults = {name: _constant(value) for name, value in cls._field_defaults.items()}
    return cls._make(_filled(cls._fields, fields, defaults).values())


def _model_parts(value: Any) -> Any:
    fields = {name: getattr(value, name) for name in type(value).model_fields}
    return [fields, value.model_extra, value.model_fields_set, value.__pydantic_private__]


def _model(cls: Any, parts: Any) -> Any:
    fields, extra, given, private = parts
    defaults = {
        name: _constant(field.get_default(call_default_factory=True))
        for name, field in cls.model_fields.items()
        if name not in fields and not field.is_required()
    }
    value = cls.__new__(cls)
    state = {"__pydantic_extra__": extra, "__pydantic_private__": private}
    filled = _filled(cls.model_fields, fields, defaults)
    value.__setstate__({"__dict__": filled, "__pydantic_fields_set__": given, **state})
    return value


def _is_plain_dataclass(cls: type) -> bool:
    """One that extends a built-in, such as a list or an exception, has more than its fields."""
    built_in = any(base.__module__ == "builtins" for base in cls.__mro__[:-1])
    return dataclasses.is_dataclass(cls) and not built_in


def _form_of(cls: Any) -> _Form:
    if isinstance(cls, type):
        if issubclass(cls, enum.Flag):
            return _Form(lambda flag: flag.value, lambda cls, value: cls(value))
        if issubclass(cls, enum.Enum):
            return _Form(lambda member: member.name, lambda cls, name: cls[name])
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return _Form(lambda value: value._asdict(), _named_tuple)
        if _is_plain_dataclass(cls):
            return _Form(_dataclass_parts, _dataclass)
        if hasattr(cls, "model_construct"):
            return _Form(_model_parts, _model)
    raise InvalidArgumentError(
        f"types takes dataclasses, enums, named tuples and pydantic 2 models; got {brief(cls)}"
    )


class UserTypes:
    def __init__(self, classes: Iterable[type] = ()) -> None:
        if isinstance(classes, type):
            raise InvalidArgumentError(f"types must be a list, as in [{classes.__name__}]")
        self._forms = {cls: _form_of(cls) for cls in arguments.listed("types", classes)}
        self._by_name: dict[str, type] = {}
        for cls in self._forms:
            if self._by_name.setdefault(cls.__name__, cls) is not cls:
                raise InvalidArgumentError(f"types has two classes named {cls.__name__}")

    def __contains__(self, cls: type) -> bool:
        return cls in self._forms

    def take_apart(self, value: Any) -> Any:
        return self._forms[type(value)].take_apart(value)

    def build(self, name: str, parts: Any) -> Any:
        cls = self._by_name.get(name)
        if cls is None:
            raise UnreadableError(f"it has the type {brief(name)}: give that to connect(types=...)")
        try:
            return self._forms[cls].build(cls, parts)
        except Exception as error:
            raise UnreadableError(
                f"its {brief(name)} does not fit this program's class ({error!r:.200})"
            ) from error

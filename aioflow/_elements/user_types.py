"""The classes that a program lets travel: each is taken apart into plain data, and built again.

No constructor or validator runs on the way back, so a value cannot change a second time.
"""

import dataclasses
import enum
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from typing import Any

from aioflow._base import arguments
from aioflow._base.arguments import brief
from aioflow._base.errors import InvalidArgumentError

Attributes = dict[str, Any]

_IMMUTABLE_TYPE = 1 << 8  # a flag that no class written in Python has
_PYDANTIC = "pydantic."
_PYDANTIC_MODULES = "pydantic.networks", "pydantic_core._pydantic_core"
_URL_BASES = "_BaseUrl", "_BaseMultiHostUrl", "Url", "MultiHostUrl"


class UnreadableError(InvalidArgumentError):
    """A stored value is sound, but this reader cannot build it. It must stay."""


def is_pydantics(cls: type, *names: str) -> bool:
    """Whether this is one of these classes of pydantic, which need not be installed."""
    return cls.__name__ in names and cls.__module__ in _PYDANTIC_MODULES


def _is_url(cls: type) -> bool:
    return any(is_pydantics(base, *_URL_BASES) for base in cls.__mro__)


def _has_state_in_c(cls: type) -> bool:
    allocates = getattr(vars(cls).get("__new__"), "__self__", None) is cls
    has_members = cls.__flags__ & _IMMUTABLE_TYPE and cls.__basicsize__ > object.__basicsize__
    return allocates or bool(has_members)


def _state(value: object, without: Container[str]) -> tuple[Attributes, Attributes]:
    """Return what is in the value's `__dict__`, and what is in its slots."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if type(state) is tuple else (state, None)
    return _other(in_dict, without), _other(in_slots, without)


def _other(state: Attributes | None, without: Container[str]) -> Attributes:
    if not state:
        return {}
    # A call such as `Box[int](1)` leaves its alias on the value, as `__orig_class__`.
    return {k: v for k, v in state.items() if k not in without and k != "__orig_class__"}


def _restore(value: object, attributes: Attributes) -> None:
    """Put attributes straight into slots or `__dict__`, past any setter."""
    for name, each in attributes.items():
        if inspect.ismemberdescriptor(inspect.getattr_static(type(value), name, None)):
            object.__setattr__(value, name, each)
        else:
            vars(value)[name] = each


def _filled(
    names: Iterable[str], stored: Attributes, default: Callable[[str, Attributes], object]
) -> Attributes:
    """A field that the writer's class lacked gets its default, which may use earlier fields."""
    fields: Attributes = {}
    for name in names:
        fields[name] = stored[name] if name in stored else default(name, fields)
    if unknown := stored.keys() - fields.keys():
        raise KeyError(min(unknown))
    return fields


def _has_default(info: Any) -> bool:
    """`info` is pydantic's description of a field or of a private attribute."""
    is_undefined = type(info.default).__name__ == "PydanticUndefinedType"
    return info.default_factory is not None or not is_undefined


def _pydantic_default(name: str, info: Any, data: Attributes) -> object:
    if not _has_default(info):
        raise KeyError(name)
    options = {"call_default_factory": True, "validated_data": data}
    known = inspect.signature(info.get_default).parameters  # these vary with pydantic's version
    return info.get_default(**{key: each for key, each in options.items() if key in known})


def _key_among(extras: Container[str], name: str, info: object) -> str | None:
    """Return the key under which a writer that did not declare this field kept it, if it did."""
    alias = getattr(info, "validation_alias", None)
    keys = *getattr(alias, "choices", [alias]), name
    return next((key for key in keys if isinstance(key, str) and key in extras), None)


class Form(ABC):
    """How the values of one class are stored."""

    format = 2
    """The oldest stored format whose clients can build them."""

    def __init__(self, cls: type[Any]) -> None:
        self.cls, self.name = cls, cls.__name__
        self._copy_has_effects = hasattr(cls, "__del__")
        """Whether a copy runs users' code, which may change what it shares with the value."""

    @abstractmethod
    def take_apart(self, value: Any) -> tuple[object, Attributes]:
        """Return the parts for `build`, and attributes to set after it. Raise to refuse it."""

    @abstractmethod
    def build(self, parts: Any) -> object: ...

    def trim(self, parts: Any, can_store: Callable[[object], bool]) -> None:
        """Take out of `parts` what cannot be stored, if `build` makes it again."""
        return None

    def without_cached_hash(self, value: object, attributes: Attributes) -> Attributes:
        """The hash of a text differs from process to process, so a reader must compute its own."""
        return {
            name: each
            for name, each in attributes.items()
            if not (name.startswith("_") and "hash" in name and type(each) is int)
            or self.comparison_needs(value, [name])
        }

    def comparison_needs(self, value: object, names: Container[str]) -> bool:
        """Whether a copy of the value that lacks these attributes fails at `==` or `hash`."""
        if self._copy_has_effects:
            return False
        parts, attributes = self.take_apart(value)

        def passes(test: Callable[[object], object], without: Container[str]) -> bool:
            try:
                copy = self.build(parts)
                _restore(copy, _other(attributes, without))
                return bool(test(copy))
            except Exception:
                return False

        # A whole copy may fail too, as with a field that is NaN. That is no attribute's doing.
        tests = (lambda copy: copy == value), (lambda copy: hash(copy) == hash(value))
        return any(passes(test, ()) and not passes(test, names) for test in tests)


class _Enum(Form):
    def __init__(self, cls: type[enum.Enum]) -> None:
        super().__init__(cls)
        self._members = cls.__members__

    def take_apart(self, value: enum.Enum) -> tuple[object, Attributes]:
        # `_missing_` may have registered a member of its own, but only in this process.
        if not hasattr(value, "_sort_order_") or self._members[value._name_] is not value:
            raise ValueError("its class does not declare it")
        return value._name_, {}

    def build(self, parts: str) -> object:
        return self._members[parts]


class _Flag(Form):
    def take_apart(self, value: enum.Flag) -> tuple[object, Attributes]:
        if self.build(value._value_)._value_ != value._value_:
            raise ValueError("its value gives another flag")
        return value._value_, {}

    def build(self, parts: int) -> enum.Flag:
        flag: enum.Flag = self.cls(parts)
        return flag


class _NamedTuple(Form):
    def take_apart(self, value: tuple[object, ...]) -> tuple[object, Attributes]:
        attributes = {
            name: each
            for name, each in _other(getattr(value, "__dict__", None), ()).items()
            if not isinstance(getattr(self.cls, name, None), functools.cached_property)
        }
        return dict(zip(self.cls._fields, tuple.__iter__(value), strict=True)), attributes

    def build(self, parts: Attributes) -> object:
        fields = _filled(self.cls._fields, parts, lambda name, _: self.cls._field_defaults[name])
        return tuple.__new__(self.cls, fields.values())


class _Dataclass(Form):
    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        self._fields = {field.name: field for field in dataclasses.fields(cls)}
        self._c_base = next(filter(_has_state_in_c, cls.__mro__[:-1]), None)
        on_class = {name: inspect.getattr_static(cls, name, None) for name in self._fields}
        self._plain = {
            name
            for name, each in on_class.items()
            if inspect.ismemberdescriptor(each) or not inspect.isdatadescriptor(each)
        }
        """The fields that are no property. What a property keeps travels as an attribute."""
        self._has_properties = self._plain != self._fields.keys()
        self._copy_has_effects |= self._has_properties

    def take_apart(self, value: object) -> tuple[object, Attributes]:
        if self._c_base is not None:
            raise ValueError(f"it extends {self._c_base.__name__}, which is more than its fields")
        in_dict, in_slots = _state(value, self._plain)
        return [{name: getattr(value, name) for name in self._fields}, in_dict], in_slots

    def trim(self, parts: list[Attributes], can_store: Callable[[object], bool]) -> None:
        """A property may keep its field in another form, under the same name."""
        fields, in_dict = parts
        for name in in_dict.keys() & fields.keys():
            has_setter = getattr(inspect.getattr_static(self.cls, name), "fset", True)
            if has_setter and in_dict[name] is not fields[name] and not can_store(in_dict[name]):
                del in_dict[name]

    def build(self, parts: list[Attributes]) -> object:
        fields, attributes = parts[:2]
        for name in self._fields.keys() - fields.keys():
            if key := _key_among(attributes, name, self._info(name)):
                fields[name] = attributes.pop(key)
        value, refusals = object.__new__(self.cls), {}
        for name, each in _filled(self._fields, fields, self._default).items():
            try:
                object.__setattr__(value, name, each)
            except AttributeError:  # a property need not have a setter
                if name in self._plain:
                    raise
            except Exception as error:  # a setter may check against what is yet to be restored
                refusals[name] = error
        if self._has_properties:  # a setter may have changed another field
            _restore(value, {name: fields[name] for name in self._plain & fields.keys()})
        _restore(value, attributes)
        for name, refusal in refusals.items():
            if not hasattr(value, name):
                raise refusal
        return value

    def _info(self, name: str) -> object:
        """Return pydantic's description of a field, if there is one."""
        default = self._fields[name].default
        given = default if type(default).__module__ == "pydantic.fields" else None
        return vars(self.cls).get("__pydantic_fields__", {}).get(name, given)

    def _default(self, name: str, data: Attributes) -> object:
        field, info = self._fields[name], self._info(name)
        if info is not None:
            return _pydantic_default(name, info, data)
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        if field.default is dataclasses.MISSING:
            raise KeyError(name)
        return field.default


class _Model(Form):
    def take_apart(self, value: Any) -> tuple[object, Attributes]:
        fields = {name: value.__dict__[name] for name in self.cls.model_fields}
        private = value.__pydantic_private__
        parts = [fields, value.__pydantic_extra__, value.__pydantic_fields_set__, private]
        # `build` would bring back a private attribute that has been deleted.
        return parts, {"__pydantic_private__": private} if self._lacking(private) else {}

    def _lacking(self, private: Attributes | None) -> Attributes:
        """Return the descriptions of the absent private attributes that have a default."""
        return {
            name: info
            for name, info in self.cls.__private_attributes__.items()
            if name not in (private or ()) and _has_default(info)
        }

    def build(self, parts: list[Any]) -> object:
        fields, extra, given, private = parts
        declared = self.cls.model_fields
        for name in declared.keys() - fields.keys():
            if key := _key_among(extra or (), name, declared[name]):
                fields[name], given = extra.pop(key), given - {key} | {name}
        fields = _filled(
            declared, fields, lambda name, data: _pydantic_default(name, declared[name], data)
        )
        for name, info in self._lacking(private).items():
            private = private or {}
            private[name] = _pydantic_default(name, info, fields | private)
        if not extra:
            extra = {} if self.cls.model_config.get("extra") == "allow" else None

        value = object.__new__(self.cls)
        object.__setattr__(value, "__dict__", fields)
        object.__setattr__(value, "__pydantic_fields_set__", given)
        for name, each in ("__pydantic_extra__", extra), ("__pydantic_private__", private):
            if each is not None or not self.cls.__pydantic_root_model__:  # it has no such slots
                object.__setattr__(value, name, each)
        return value


class _Url(Form):
    """Since pydantic 2.10, a URL wraps one of pydantic_core's, as `_url`."""

    format = 3

    def __init__(self, cls: type[Any]) -> None:
        super().__init__(cls)
        if cls.__module__ in _PYDANTIC_MODULES:
            self.name = _PYDANTIC + self.name

    def take_apart(self, value: object) -> tuple[object, Attributes]:
        text = str(getattr(value, "_url", value))
        if self.build(text) != value:
            raise ValueError("its text gives another URL")
        in_dict, in_slots = _state(value, ["_url"])
        return text, in_dict | in_slots

    def build(self, parts: str) -> object:
        from pydantic_core import MultiHostUrl, Url

        core: Any = MultiHostUrl if hasattr(self.cls, "hosts") else Url
        options = {} if str(core(parts)) == parts else {"preserve_empty_path": True}
        if issubclass(self.cls, core):
            return core.__new__(self.cls, parts, **options)
        value = object.__new__(self.cls)
        vars(value)["_url"] = core(parts, **options)
        return value


def _url_form(name: str) -> Form:
    """Find one of pydantic's own URL classes, which no program has to name."""
    import pydantic.networks
    import pydantic_core

    cls = vars(pydantic.networks).get(name) or vars(pydantic_core).get(name)
    if not (isinstance(cls, type) and _is_url(cls)):
        raise KeyError(name)
    return _Url(cls)


def _form_of(cls: object) -> Form:
    if isinstance(cls, type):
        if issubclass(cls, enum.Enum):
            return _Flag(cls) if issubclass(cls, enum.Flag) else _Enum(cls)
        if issubclass(cls, tuple) and hasattr(cls, "_fields"):
            return _NamedTuple(cls)
        if dataclasses.is_dataclass(cls):
            return _Dataclass(cls)
        if hasattr(cls, "model_construct"):
            return _Model(cls)
        if _is_url(cls):
            return _Url(cls)
    raise InvalidArgumentError(
        f"types takes dataclasses, enums, named tuples and pydantic 2 models; got {brief(cls)}"
    )


def _misfit(name: str, error: Exception) -> UnreadableError:
    return UnreadableError(f"its {brief(name)} does not fit this program's class ({error!r:.200})")


class UserTypes:
    def __init__(self, classes: Iterable[type] = ()) -> None:
        if isinstance(classes, type):
            raise InvalidArgumentError(f"types must be a list, as in [{classes.__name__}]")
        self._forms = {cls: _form_of(cls) for cls in arguments.listed("types", classes)}
        self._by_name: dict[str, Form] = {}
        for form in self._forms.values():
            if self._by_name.setdefault(form.name, form) is not form:
                raise InvalidArgumentError(f"types has two classes named {form.name}")

    def form(self, cls: type) -> Form | None:
        """Return None for a class that may not travel."""
        if cls.__module__ in _PYDANTIC_MODULES and _is_url(cls):
            return _Url(cls)
        return self._forms.get(cls)

    def build(self, name: str, parts: Any) -> Any:
        form = self._by_name.get(name)
        if form is None and not name.startswith(_PYDANTIC):
            raise UnreadableError(f"it has the type {brief(name)}: give that to connect(types=...)")
        try:
            return (form or _url_form(name.removeprefix(_PYDANTIC))).build(parts)
        except Exception as error:
            raise _misfit(name, error) from error

    def restore(self, value: object, attributes: Attributes) -> None:
        """Give a value from `build` its attributes, unless it only stands in for its class."""
        if form := self.form(type(value)):
            try:
                _restore(value, attributes)
            except Exception as error:
                raise _misfit(form.name, error) from error

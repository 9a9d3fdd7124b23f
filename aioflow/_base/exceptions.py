"""Taking users' exceptions apart and making them again, whatever their classes allow."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, which assigns to the exception: a frozen one does not allow that."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def attributes_of(error: BaseException) -> dict[str, Any]:
    """Return what is in its dict and in its slots."""
    attributes = dict(vars(error))
    for cls, name, slot in _slots(type(error)):
        if cls is BaseExceptionGroup:  # its message and members are its arguments
            continue
        with contextlib.suppress(AttributeError):  # it is empty
            if (value := slot.__get__(error)) is not None or cls.__module__ != "builtins":
                attributes[name] = value
    return attributes


def rebuild(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """Make one without its class's constructor, whose arguments need not be its `args`.

    For a group, `args` are its message and its members. A type from an extension module, which
    only that can make, raises `TypeError`.
    """
    builtin: Any = next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")
    is_group = issubclass(kind, BaseExceptionGroup)
    error: BaseException = builtin.__new__(kind, *args) if is_group else builtin.__new__(kind)
    object.__setattr__(error, "args", args)  # a frozen class refuses `setattr`
    set_attributes(error, attributes)
    return error


def set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    slots = {name: slot for _, name, slot in _slots(type(error))}
    for name, value in attributes.items():
        if name in slots:
            with contextlib.suppress(AttributeError):  # it is read-only
                slots[name].__set__(error, value)
        else:
            vars(error)[name] = value


def _slots(kind: type) -> Iterator[tuple[type, str, types.MemberDescriptorType]]:
    for cls in kind.__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType):
                yield cls, name, slot

"""What an object is called."""

from aioflow._base import arguments


class Names:
    def __init__(
        self, kind: str, name: str | None, shared_name: str | None = None, container: str = ""
    ) -> None:
        for argument, value in (("name", name), ("shared_name", shared_name)):
            if value is not None:
                arguments.text(argument, value)
        self.kind = kind
        self.name = shared_name if name is None else name
        self.shared_name = shared_name
        self.is_shared = shared_name is not None
        """Whether others may reach it by a name, as they may a named subscription."""
        self.container = arguments.text("container", container)
        self.label = kind if self.name is None else f"{kind} {arguments.brief(self.name)}"
        """How messages refer to the object."""

    def require_ownable(self) -> None:
        if self.is_shared:
            how = "has a shared_name" if self.shared_name is not None else "is shared by a name"
            raise TypeError(
                f"{self.label} {how}, so `async with` would end it for all its users; "
                "call close() if that is what you mean"
            )

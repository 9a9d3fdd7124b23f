"""Notes on users' exceptions."""


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, which assigns to the exception: a frozen one does not allow that."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]

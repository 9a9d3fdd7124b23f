"""Passing a process's log records to the parent's handlers."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from aioflow._workers.process.errors import sendable

_PLAIN = str, int, float, type(None)


class LogSettings(NamedTuple):
    levels: dict[str, int]
    handled: list[str]
    """The loggers that have handlers in the parent."""
    disabled_up_to: int


def settings_here() -> LogSettings:
    known = list(logging.root.manager.loggerDict.values())
    loggers = [logging.root, *(each for each in known if isinstance(each, logging.Logger))]
    return LogSettings(
        {each.name: each.level for each in loggers if each.level or each is logging.root},
        [each.name for each in loggers if each.handlers],
        logging.root.manager.disable,
    )


def handle(fields: dict[str, Any]) -> None:
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        logger.handle(record)


class Forwarder(logging.Handler):
    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._send = send

    def install(self, settings: LogSettings) -> None:
        """Call this after the function's modules are imported, since they may add handlers too."""
        logging.disable(settings.disabled_up_to)
        for name, level in settings.levels.items():
            logging.getLogger(name).setLevel(level)
        for name in settings.handled:
            logger = logging.getLogger(name)
            logger.handlers.clear()  # or a record would be written here, and again in the parent
            logger.propagate = True
        logging.root.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # which sets `message` and `exc_text`
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            self._send(
                {
                    name: value if isinstance(value, _PLAIN) else sendable(value)
                    for name, value in fields.items()
                }
            )
        except Exception:
            self.handleError(record)

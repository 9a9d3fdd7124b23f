"""Passing a process's log records to the parent's handlers."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from aioflow._workers.process.errors import sendable

_WAS_HANDLED = "aioflow_was_handled"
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
    was_handled = fields.pop(_WAS_HANDLED)
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno) and (logger.hasHandlers() or not was_handled):
        logger.handle(record)


def forward(settings: LogSettings, send: Callable[[dict[str, Any]], None]) -> None:
    """Call this after the function's modules are imported, since they may add handlers too.

    It is no handler, so that `basicConfig` in the function works whenever it would in the parent.
    """
    logging.disable(settings.disabled_up_to)
    for name, level in settings.levels.items():
        logging.getLogger(name).setLevel(level)
    for name in settings.handled:  # or a record would be written here, and again in the parent
        logging.getLogger(name).handlers.clear()
    if logging.root.name in settings.handled:  # or `logging.info` would add a handler by itself
        logging.root.addHandler(logging.NullHandler())
    sender, call_own_handlers = _Sender(send), logging.Logger.callHandlers

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        if was_handled := logger.hasHandlers():
            call_own_handlers(logger, record)
        vars(record)[_WAS_HANDLED] = was_handled
        sender.handle(record)

    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]


class _Sender(logging.Handler):
    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self._send = send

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

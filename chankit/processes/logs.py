"""A child's log records, on their way to its parent's handlers."""

from __future__ import annotations

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from chankit.processes.line import Line
from chankit.processes.pickling import ItemPickler

_PLAIN = str, int, float, bool, type(None)


class Settings(NamedTuple):
    levels: dict[str, int]
    disabled_up_to: int
    has_handlers: bool


def settings() -> Settings:
    """The parent's, now."""
    root = logging.root
    known = root.manager.loggerDict.copy().values()
    loggers = [root, *(each for each in known if isinstance(each, logging.Logger))]
    handlers = (handler for each in loggers for handler in each.handlers)
    return Settings(
        {each.name: each.level for each in loggers if each.level or each is root},
        root.manager.disable,
        any(not isinstance(handler, logging.NullHandler) for handler in handlers),
    )


def _name_this_process() -> None:
    """`logging` takes any process that `multiprocessing` did not start for the main one."""
    make = logging.getLogRecordFactory()

    def make_named(*args: Any, **kwargs: Any) -> logging.LogRecord:
        if (record := make(*args, **kwargs)).processName == "MainProcess":
            record.processName = f"chankit-{os.getpid()}"
        return record

    logging.setLogRecordFactory(make_named)


class Forwarder(logging.Handler):
    """The child's handler."""

    def __init__(self, line: Line, parents: Settings) -> None:
        super().__init__()
        self.has_sent = False
        self._line, self._pid = line, os.getpid()
        for name, level in parents.levels.items():
            logging.getLogger(name).setLevel(level)
        _name_this_process()
        logging.disable(parents.disabled_up_to)
        if parents.has_handlers:
            logging.root.addHandler(self)
        else:  # so that the child's own `basicConfig` works
            logging.lastResort = self

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._pid:
                self._line.send("log", *self._packed(record))
                self.has_sent = True
            else:  # a fork's messages would mingle with ours on the line
                logging.StreamHandler().handle(record)
        except Exception:
            self.handleError(record)

    def _packed(self, record: logging.LogRecord) -> tuple[object, ...]:
        fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None}
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        pickled = {}
        for name, value in fields.items():
            if type(value) not in _PLAIN:  # an extra. Its `repr` stands in if it cannot cross.
                fields[name] = repr(value)
                with suppress(Exception):
                    pickled[name] = ItemPickler().dumps(value)
        return fields, pickled, {_destination(handler) for handler in _handlers_for(record)}


def handle(fields: dict[str, Any], pickled: dict[str, bytes], written_to: set[object]) -> None:
    """In the parent. A module that adds a handler as it is imported has done so in both."""
    for name, value in pickled.items():
        with suppress(Exception):
            fields[name] = pickle.loads(value)
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if not (written_to := written_to - {None}):
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        for handler in _handlers_for(record):
            if _destination(handler) not in written_to:
                handler.handle(record)


def _handlers_for(record: logging.LogRecord) -> Iterator[logging.Handler]:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        yield from (handler for handler in logger.handlers if record.levelno >= handler.level)
        logger = logger.parent if logger.propagate else None


def _destination(handler: logging.Handler) -> str | int | None:
    """The file or the standard stream that it writes to, if any."""
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    with suppress(AttributeError, OSError, ValueError):
        if (fd := handler.stream.fileno()) in (1, 2):  # type: ignore[attr-defined]
            return int(fd)
    return None

"""Showing text that came from outside, such as labels and file names, in a terminal, a log or a picture."""

import logging


def printable(text: str) -> str:
    """Escape what `repr` would: control characters, bidi overrides, lone surrogates and unassigned code points."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_logger(name: str) -> logging.Logger:
    """Return the named logger, set to escape every message. A filter on a parent logger would miss them."""
    logger = logging.getLogger(name)
    logger.addFilter(_escape)
    return logger


def _escape(record: logging.LogRecord) -> bool:
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    return True

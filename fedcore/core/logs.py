"""The programs' logs: one JSON object a line, on stderr."""

import logging
import sys
from contextlib import suppress

import structlog
from structlog.typing import EventDict


class _Stderr(structlog.PrintLogger):
    def msg(self, message: str) -> None:
        with suppress(OSError):  # a full disk must be reported to the hub, and not end the program
            super().msg(message)

    info = warning = error = msg


def log_as_json() -> None:
    from fedcore.core import prometheus

    def counted(_: object, level: str, event: EventDict) -> EventDict:
        prometheus.LOG_LINES.labels(level).inc()
        return event

    structlog.configure(
        processors=[
            counted,
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Stderr(sys.stderr),
    )


def log_nothing() -> None:
    """Turns logging off for the command line, whose stdout is for results and whose stderr is for messages."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

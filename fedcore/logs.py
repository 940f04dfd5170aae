"""The programs' logs: one JSON object a line, on stderr."""

import logging
import sys

import structlog


def log_as_json() -> None:
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )


def log_nothing() -> None:
    """For the command line, whose stdout is for results and whose stderr is for sentences."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

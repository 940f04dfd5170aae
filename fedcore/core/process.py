"""Tunes Python's search for cycles, which by default takes a sixth of the time that torch and timm need to load."""

import gc

NEW_OBJECTS = 20_000  # between searches. Python 3.11 has 700.


def collect_rarely() -> None:
    """For fedcore's own processes. A caller of the Python API keeps its setting."""
    gc.set_threshold(NEW_OBJECTS)

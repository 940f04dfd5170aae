"""The errors that users read. Each message names the cause and the fix, and is printed without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedcoreError(Exception):
    """The run cannot go on."""

    exit_status = 1


class InputError(FedcoreError):
    """Something the user gave us is wrong: a file, a field, a flag or a model's name."""

    exit_status = 2


class DataError(InputError):
    """A site's files are wrong. The message may name one, so it stays at the site unless the policy says otherwise."""


def suggestion(given: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or lists them when none is near."""
    names = {name.lower(): name for name in valid}
    if nearest := get_close_matches(given.lower(), names, n=1):
        return f'Did you mean "{names[nearest[0]]}"?'
    return f"Choose from: {listing(names.values(), at_most=20)}."


def listing(names: Iterable[str], at_most: int = 5) -> str:
    everything = list(names)
    rest = len(everything) - at_most
    return ", ".join(everything[:at_most]) + (f" and {rest} more" if rest > 0 else "")

"""The errors that users read. Each message names the cause and the fix, and is printed without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class FedcoreError(Exception):
    """The base of the errors that fedcore expects. The message names the cause and the fix.

    The command prints it without a traceback, and exits with status 1.

    Example:
        try:
            api.run("eyes.yaml", data="photos", sites=3, out="runs/eyes")
        except api.FedcoreError as error:
            print(error)
    """

    exit_status = 1
    code: str | None = None  # for a failure that the hub acts on. It travels with the message, which may be reworded.


class InputError(FedcoreError):
    """The user's input is wrong: a file, a field, a flag or a model's name. The command exits with status 2.

    Example:
        try:
            api.run("missing.yaml", data="photos", sites=3, out="runs/eyes")
        except api.InputError as error:
            print(f"Correct the input: {error}")
    """

    exit_status = 2


class DataError(InputError):
    """A site's files are wrong. The message may name one, so it stays at the site unless the policy says otherwise."""


class DamagedFileError(InputError):
    """A stored file is not the one that was written: it is corrupt, was edited, or belongs to another run."""

    def __init__(self, file: object, reason: str = "it does not match its digest") -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason

    def __str__(self) -> str:
        return f"{self.file} is damaged: {self.reason}. Copy it again from the run that made it, or pull the run again."


class OwnCodeError(FedcoreError):
    """The user's own code has raised an error. Its text may quote the data, but the sentence `where` never does."""

    def __init__(self, where: str, raised: BaseException) -> None:
        super().__init__(f"{where} {type(raised).__name__}: {raised}")
        self.where, self.raised = where, raised


class SecureSumError(FedcoreError):
    """A secure sum cannot be finished with the secrets that it began with. One with new secrets may succeed."""

    code = "secure-sum"


class QuorumError(FedcoreError):
    """A round cannot have enough valid replies. `codes` are those of the sites' failures."""

    def __init__(self, message: str, codes: Iterable[str | None]) -> None:
        super().__init__(message)
        self.codes = set(codes)


class OtherVersionError(FedcoreError):
    """This code would replay a run differently from the code that began it. The message is a clause that says how."""


def suggestion(given: str, valid: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest valid name, or lists them when none is near."""
    names = {name.lower(): name for name in valid}
    if nearest := get_close_matches(given.lower(), names, n=1):
        return f'Did you mean "{names[nearest[0]]}"?'
    return f"Choose from: {listing(names.values(), at_most=20)}."


def listing(names: Iterable[str], at_most: int = 5) -> str:
    """Joins the first few names with commas, and says how many more there are."""
    everything = list(names)
    rest = len(everything) - at_most
    return ", ".join(everything[:at_most]) + (f" and {rest} more" if rest > 0 else "")


def by_reason(reasons: Mapping[str, str], at_most: int = 5) -> list[str]:
    """Groups sites by their reason, into lines such as "oslo, tartu: Its disk is full."."""
    sites: dict[str, list[str]] = {}
    for site, reason in sorted(reasons.items()):
        sites.setdefault(reason, []).append(site)
    lines = [f"{listing(names)}: {reason}" for reason, names in sites.items()]
    return lines[:at_most] + ([f"There are {len(lines) - at_most} more reasons."] if len(lines) > at_most else [])


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"

"""The user's own code: in an installed package as plugin:NAME, or in a plain Python file as FILE.py:NAME@DIGEST.

No code is ever sent between a hub and a site. A process runs such a file only if its owner has listed it, and only if
it has that SHA-256. The list is an environment variable, so that the processes of a run inherit it.
"""

import hashlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from fedcore.core.entry_points import entry_point
from fedcore.core.errors import FedcoreError, InputError, OwnCodeError, suggestion

LISTED = "FEDCORE_CODE"
REFERENCE = r"([^:]{1,500}\.py):(\w{1,200})(?:@([0-9a-f]{64}))?"
PACKAGED = r"plugin:\w[\w.-]{0,200}"

Role = Literal["trainer", "transform", "loss", "metric", "dataset"]
GROUPS: dict[Role, str] = {  # of entry points
    "trainer": "fedcore.trainers",
    "transform": "fedcore.transforms",
    "loss": "fedcore.losses",
    "metric": "fedcore.metrics",
    "dataset": "fedcore.datasets",
}


class Reference(NamedTuple):
    file: str
    name: str
    digest: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.name}" + (f"@{self.digest}" if self.digest else "")


def reference_in(text: str | None) -> Reference | None:
    return Reference(*found.groups()) if (found := re.fullmatch(REFERENCE, text or "")) else None


def without_digest(text: str) -> str:
    return str(found._replace(digest=None)) if (found := reference_in(text)) else text


def allow(files: Iterable[Path]) -> None:
    """Lets this process and its children run these files."""
    if listed := dict.fromkeys(str(file.absolute()) for file in (*_listed(), *files)):
        os.environ[LISTED] = os.pathsep.join(listed)


def pinned(text: str, folder: Path, allows: bool = True) -> str:
    """Adds its file's digest to a reference, whose path is relative to `folder`. With `allows`, the file may then run.

    A reference that already has a digest is looked up by the file's name alone, directly in `folder`. So a run folder
    from elsewhere cannot point to code inside itself.
    """
    if not (given := reference_in(text)):
        return text
    if given.digest and _source(given):
        return text
    file = (folder / (Path(given.file).name if given.digest else Path(given.file).expanduser())).absolute()
    if not file.is_file():
        raise InputError(f"{without_digest(text)} needs the file {file}, which does not exist. Put it there.")
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    if given.digest not in (None, digest):
        raise InputError(f"{file} has changed, as its SHA-256 is not {given.digest}. Put the old one back.")
    allow([file] if allows else [])
    return str(Reference(file.name, given.name, digest))


def listed_source(reference: Reference) -> tuple[Path, bytes]:
    """Returns the file and its content without running it. Raises InputError unless the file is listed."""
    if found := _source(reference):
        return found
    which = f" with the SHA-256 {reference.digest}" if reference.digest else ""
    raise InputError(
        f'It may not run {reference.file}{which}. List that very file, unchanged: under "code" in site.yaml, with '
        f"--code, or in {LISTED}."
    )


def load(reference: Reference) -> Any:
    module = _module(*listed_source(reference))
    if not hasattr(module, reference.name):
        advice = suggestion(reference.name, (name for name in vars(module) if not name.startswith("_")))
        raise InputError(f'{reference.file} has no "{reference.name}". {advice}')
    return getattr(module, reference.name)


def check_available(text: str, role: Role) -> None:
    """Raises InputError unless the file is listed, or the package installed. It runs neither."""
    if reference := reference_in(text):
        listed_source(reference)
    else:
        entry_point(GROUPS[role], text.removeprefix("plugin:"))


def find(text: str, role: Role) -> tuple[Any, str]:
    """Loads the object that a reference or `plugin:NAME` names, and returns it with the name of its file."""
    if reference := reference_in(text):
        return load(reference), reference.file
    entry = entry_point(GROUPS[role], text.removeprefix("plugin:"))
    with in_own_code(file := f"{entry.module.rpartition('.')[2]}.py", role):
        return entry.load(), file


def own_callable(text: str, role: Role) -> Callable[..., Any]:
    """Loads a callable, wrapped so that its errors name the user's file. A class is instantiated without arguments."""
    found, file = find(text, role)
    with in_own_code(file, role):
        found = found() if isinstance(found, type) else found

    @wraps(found, (), ())
    def call(*arguments: object) -> Any:
        with in_own_code(file, role):
            return found(*arguments)

    return call


@contextmanager
def in_own_code(file: str, role: str = "code") -> Iterator[None]:
    """Turns an error in the block into an OwnCodeError, which names the line of the user's file that it came from."""
    try:
        yield
    except FedcoreError:
        raise
    except (Exception, SystemExit) as error:
        name, frames = Path(file).name, traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).name == name]
        raise OwnCodeError(f"Its {role} failed in {name}{f', line {lines[-1]}' if lines else ''}.", error) from error


def _listed() -> list[Path]:
    return [Path(file) for file in os.environ.get(LISTED, "").split(os.pathsep) if file]


def _source(reference: Reference) -> tuple[Path, bytes] | None:
    """Finds a listed file by its digest or, for a site's own dataset, which has none, by its whole path."""
    for file in filter(Path.is_file, _listed()):
        source = file.read_bytes()
        is_the_file = reference.digest is None and file == Path(reference.file)
        if is_the_file or hashlib.sha256(source).hexdigest() == reference.digest:
            return file, source
    return None


def _module(file: Path, source: bytes) -> ModuleType:
    """Runs the bytes whose digest was checked, once. As in a script, the file's neighbours can be imported."""
    if (name := f"fedcore_code_{hashlib.sha256(bytes(file) + source).hexdigest()}") in sys.modules:
        return sys.modules[name]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    module = sys.modules[name] = ModuleType(name)  # a dataclass looks its module up
    module.__file__ = str(file)
    try:
        with in_own_code(str(file)):
            exec(compile(source, file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module

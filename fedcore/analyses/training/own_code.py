"""Finds the user's own trainer: in an installed package, or in a Python file that the site's owner has listed.

No code travels. An Experiment names such a file by its SHA-256, and a site runs it only if one of its own has that.
"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from fedcore.analyses.training.trainer import TRAINERS, LocalTrainer
from fedcore.bus.codec import digest_of
from fedcore.core.entry_points import entry_point
from fedcore.core.errors import FedcoreError, InputError, OwnCodeError, suggestion
from fedcore.spec.train import TrainSpec


def check_trainer(spec: TrainSpec, listed: Sequence[Path]) -> None:
    """Raises InputError unless the site has the trainer. It runs none of its code."""
    if spec.trainer_file:
        _source(spec, listed)
    elif spec.trainer:
        entry_point(TRAINERS, spec.trainer)


def trainer_class(spec: TrainSpec, listed: Sequence[Path]) -> type[LocalTrainer]:
    assert spec.trainer
    if not spec.trainer_file:
        return entry_point(TRAINERS, spec.trainer).load()
    offered = {
        name: found
        for name, found in vars(_module(*_source(spec, listed))).items()
        if isinstance(found, type) and issubclass(found, LocalTrainer) and found is not LocalTrainer
    }
    if (name := spec.trainer.rpartition(":")[2]) not in offered:
        advice = suggestion(name, offered) if offered else "Derive it from fedcore.plugin.LocalTrainer."
        raise InputError(f'{spec.trainer_file} has no LocalTrainer "{name}". {advice}')
    return offered[name]


@contextmanager
def in_own_code(file: str) -> Iterator[None]:
    """Says where in the user's file an error came from."""
    try:
        yield
    except FedcoreError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        line = f", line {lines[-1]}" if lines else ""
        raise OwnCodeError(f"Its trainer failed in {Path(file).name}{line}.", error) from error


def _source(spec: TrainSpec, listed: Sequence[Path]) -> tuple[Path, bytes]:
    for file in filter(Path.is_file, listed):
        if digest_of(source := file.read_bytes()) == spec.trainer_digest:
            return file, source
    raise InputError(
        f"It has no {spec.trainer_file} with the SHA-256 {spec.trainer_digest}. "
        'Its owner must list that very file under "code" in site.yaml, and leave it unchanged during the run.'
    )


def _module(file: Path, source: bytes) -> ModuleType:
    """Runs the bytes whose digest was checked, once. As in a script, the file's neighbours can be imported."""
    if (name := f"fedcore_trainer_{digest_of(source)}") in sys.modules:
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

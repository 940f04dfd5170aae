"""Pins each FILE.py:NAME in an Experiment to its file's digest, before the Experiment is run or submitted."""

from functools import partial
from pathlib import Path

from fedcore.core.own_code import pinned
from fedcore.spec.experiment import Experiment
from fedcore.spec.train import OWN_CODE


def with_code_pinned(experiment: Experiment, folder: Path, allows: bool = True) -> Experiment:
    """Adds the digests of the files below `folder`. With `allows`, this process and its children may run them."""
    if not experiment.spec.own_code:
        return experiment
    written, pin = experiment.as_written(), partial(pinned, folder=folder, allows=allows)
    model, train, evaluation = (written["spec"].get(section, {}) for section in ("model", "train", "evaluation"))
    model["name"] = pin(model["name"])
    train |= {field: pin(train[field]) for field in OWN_CODE if field in train}
    if "metrics" in evaluation:
        evaluation["metrics"] = list(map(pin, evaluation["metrics"]))
    return Experiment.model_validate(written)

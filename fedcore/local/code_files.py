"""The command's side of FILE.py:NAME in an Experiment: it finds each file, and pins the Experiment to its digest."""

from functools import partial
from pathlib import Path

from fedcore.core.own_code import pinned
from fedcore.spec.experiment import Experiment
from fedcore.spec.train import OWN_CODE


def with_code_pinned(experiment: Experiment, folder: Path, allows: bool = True) -> Experiment:
    """The files lie below `folder`. If it `allows`, this process and its children may then run them."""
    if not experiment.spec.own_code:
        return experiment
    written, pin = experiment.as_written(), partial(pinned, folder=folder, allows=allows)
    model, train, evaluation = (written["spec"].get(section, {}) for section in ("model", "train", "evaluation"))
    model["name"] = pin(model["name"])
    train |= {field: pin(train[field]) for field in OWN_CODE if field in train}
    if "metrics" in evaluation:
        evaluation["metrics"] = list(map(pin, evaluation["metrics"]))
    return Experiment.model_validate(written)

"""What the hub tells the sites for one round: the recipe, with its overrides and the cuts that a plateau has earned."""

import math
from collections.abc import Sequence

from fedcore.spec.train import Loss, Plateau, TrainSpec
from fedcore.values import Value

LEAST_GAIN = 1e-4  # of the lowest loss so far, as in torch's ReduceLROnPlateau


class Settings(Value):
    learning_rate: float
    local_epochs: int
    loss: Loss


def next_settings(spec: TrainSpec, val_losses: Sequence[float | None]) -> Settings:
    """`val_losses` has an entry for each round so far."""
    number, names = len(val_losses) + 1, set(Settings.model_fields)
    chosen = spec.model_dump(include=names)
    for override in spec.overrides or []:
        if override.from_round <= number <= (override.to_round or number):
            chosen |= override.model_dump(include=names, exclude_none=True)
    if spec.plateau:
        chosen["learning_rate"] *= spec.plateau.factor ** _cuts(spec.plateau, val_losses)
    return Settings(**chosen)


def _cuts(plateau: Plateau, val_losses: Sequence[float | None]) -> int:
    lowest, waited, cuts = math.inf, 0, 0
    for loss in (loss for loss in val_losses if loss is not None):
        lowest, waited = (loss, 0) if loss < lowest * (1 - LEAST_GAIN) else (lowest, waited + 1)
        if waited > plateau.patience:
            waited, cuts = 0, cuts + 1
    return cuts

"""The history of training, and what follows from it: the next round's settings, the best round, the privacy spent.

Only validation data has a say in which round is the best.
"""

import math
from collections.abc import Sequence
from typing import Annotated

from fedcore.bus.journal import Participation
from fedcore.core.values import IfSet, Value
from fedcore.problems.tallies import ValidationMetrics
from fedcore.report.figures import FIGURES
from fedcore.spec.privacy import PrivacySpec, Spend
from fedcore.spec.train import Loss, Plateau, SelectBy, TrainSpec

MIN_GAIN = 1e-4  # of the lowest loss so far, as in torch's ReduceLROnPlateau


class Settings(Value):
    """The hyperparameters that may change from round to round."""

    learning_rate: float
    local_epochs: int
    loss: Loss


def next_settings(spec: TrainSpec, val_losses: Sequence[float | None]) -> Settings:
    """The recipe with its overrides and its cuts on a plateau. `val_losses` has an entry for each round so far."""
    number, names = len(val_losses) + 1, set(Settings.model_fields)
    chosen = spec.model_dump(include=names)
    for override in spec.overrides or []:
        if override.from_round <= number <= (override.to_round or number):
            chosen |= override.model_dump(include=names, exclude_none=True)
    if spec.plateau:
        chosen["learning_rate"] *= spec.plateau.factor ** _cuts(spec.plateau, val_losses)
    return Settings(**chosen)


class RoundRecord(Value):
    attendance: Participation
    settings: Settings
    train_loss: float | None  # with noise, it stays at the sites
    val: ValidationMetrics | None
    validators: int  # a checksum of the sites that counted in `val`
    merit: float = 0  # an observer's selection bonus, which is added to the metric that chooses the best round
    val_by_site: Annotated[dict[str, dict[str, float]] | None, IfSet] = None

    def scalars(self) -> dict[str, float]:
        return training_by_tag(self.train_loss, self.settings.learning_rate, self.val.as_written() if self.val else {})


def training_by_tag(loss: float | None, learning_rate: float, val: dict[str, float]) -> dict[str, float]:
    """A round's metrics under their TensorBoard tags."""
    scalars = {} if loss is None else {"train/loss": loss}
    return scalars | {"train/learningRate": learning_rate} | by_tag("val", val)


def by_tag(group: str, figures: dict[str, float]) -> dict[str, float]:
    return {f"{group}/{name}": value for name, value in figures.items()}


class EarlierRounds(Value):
    """The rounds that a run has taken over from one that it goes on from."""

    count: int
    best: int  # as that run chose it. The others no longer compete, as their models have gone.


class History(Value):
    rounds: list[RoundRecord]
    select_by: Annotated[SelectBy | None, IfSet] = None
    start: Annotated[ValidationMetrics | None, IfSet] = None  # of given weights, which compete as round 0
    keeps_last: Annotated[bool, IfSet] = False  # a repair does, as validation data rewards the shortcut
    earlier: Annotated[EarlierRounds | None, IfSet] = None

    @property
    def earlier_rounds(self) -> int:
        return self.earlier.count if self.earlier else 0

    @property
    def best_round(self) -> int:
        """The best round, counted from 1. Ties go to the lower loss, and without validation data the last wins.

        It is 0 if the starting model is better. That has no observer's bonus, so it is compared without one.
        """
        if self.keeps_last:
            return len(self.rounds)
        numbers = [*range(self.earlier_rounds + 1, len(self.rounds) + 1), self.earlier.best if self.earlier else 0]
        records = {number: self.rounds[number - 1] for number in numbers if number}
        if not records:
            return 0
        best = max((self.rank(record.val, record.merit), number) for number, record in records.items())[1]
        return 0 if (val := self.rounds[best - 1].val) and self.rank(self.start) > self.rank(val) else best

    def rank(self, val: ValidationMetrics | None, bonus: float = 0) -> tuple[float, float]:
        """Higher is better. Where validation has one class, and so no AUROC, the loss decides."""
        if val is None:
            return -math.inf, 0
        figure = FIGURES[self.select_by or "macroF1"]
        score = val.as_written().get(figure.key, 0)
        return bonus + (-score if figure.is_error else score), -val.loss

    def is_complete(self, spec: TrainSpec) -> bool:
        done, stopping = len(self.rounds), spec.early_stopping
        return done == spec.rounds or bool(done and stopping and done - self.best_round >= stopping.patience)


def spend_of_round(multiplier: float, spec: TrainSpec, settings: Settings, patients: int) -> Spend:
    """What a round of DP-SGD spends of one patient's privacy. A batch has `batchSize` patients on average."""
    steps = settings.local_epochs * max(1, round(patients / spec.batch_size))
    return Spend(noise_multiplier=multiplier, sample_rate=spec.batch_size / max(patients, spec.batch_size), steps=steps)


def spends_of(
    site: str, patients: int, spec: TrainSpec, privacy: PrivacySpec, history: History, after: int = 0
) -> list[Spend]:
    """The privacy that a site has spent on training, `after` so many rounds.

    A round in which it was asked counts, even if its reply came too late. In asynchronous training every round does.
    """
    is_asynchronous = "asynchrony" in spec.needs
    return [
        _spend(spec, privacy, record.settings, patients)
        for record in history.rounds[after:]
        if is_asynchronous or site in (*(was := record.attendance).counted, *was.missing, *was.rejected)
        for _ in range(1 + repeats_of(site, record.attendance))
    ]


def repeats_of(site: str, attendance: Participation) -> int:
    """How many noisy replies the site had already given to this step, which the hub lost or could not use."""
    setbacks = (attendance.setbacks or {}).get(site)
    return setbacks.repeats if setbacks else 0


def spends_at_most(patients: int, spec: TrainSpec, privacy: PrivacySpec, after: int = 0) -> list[Spend]:
    return [_spend(spec, privacy, next_settings(spec, [None] * done), patients) for done in range(after, spec.rounds)]


def _cuts(plateau: Plateau, val_losses: Sequence[float | None]) -> int:
    lowest, waited, cuts = math.inf, 0, 0
    for loss in (loss for loss in val_losses if loss is not None):
        lowest, waited = (loss, 0) if loss < lowest * (1 - MIN_GAIN) else (lowest, waited + 1)
        if waited > plateau.patience:
            waited, cuts = 0, cuts + 1
    return cuts


def _spend(spec: TrainSpec, privacy: PrivacySpec, settings: Settings, patients: int) -> Spend:
    if privacy.level == "site":  # who is sampled is no secret, so it hides nothing
        return Spend(noise_multiplier=privacy.noise_multiplier)
    return spend_of_round(privacy.noise_multiplier, spec, settings, patients)

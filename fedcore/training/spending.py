"""What training with noise spends of each site's privacy."""

from fedcore.bus.journal import Attendance
from fedcore.spec.privacy import PrivacySpec, Spend
from fedcore.spec.train import TrainSpec
from fedcore.training.history import History
from fedcore.training.schedule import Settings, next_settings


def spend_of_round(multiplier: float, spec: TrainSpec, settings: Settings, examples: int) -> Spend:
    """For one record. A batch has `batchSize` examples on average."""
    steps = settings.local_epochs * max(1, round(examples / spec.batch_size))
    return Spend(noise_multiplier=multiplier, sample_rate=spec.batch_size / max(examples, spec.batch_size), steps=steps)


def spends_of(site: str, examples: int, spec: TrainSpec, privacy: PrivacySpec, history: History) -> list[Spend]:
    """A round in which the site was asked counts, even if its reply came too late. With `fedbuff`, every round does."""
    return [
        _spend(spec, privacy, record.settings, examples)
        for record in history.rounds
        if spec.strategy == "fedbuff" or site in (*(was := record.attendance).counted, *was.missing, *was.rejected)
        for _ in range(1 + repeats_of(site, record.attendance))
    ]


def repeats_of(site: str, attendance: Attendance) -> int:
    """How many noisy replies the site had already given to this step, which the hub lost or could not use."""
    setbacks = (attendance.setbacks or {}).get(site)
    return setbacks.repeats if setbacks else 0


def spends_at_most(examples: int, spec: TrainSpec, privacy: PrivacySpec) -> list[Spend]:
    return [_spend(spec, privacy, next_settings(spec, [None] * done), examples) for done in range(spec.rounds)]


def _spend(spec: TrainSpec, privacy: PrivacySpec, settings: Settings, examples: int) -> Spend:
    if privacy.level == "site":  # who is sampled is no secret, so it hides nothing
        return Spend(noise_multiplier=privacy.noise_multiplier)
    return spend_of_round(privacy.noise_multiplier, spec, settings, examples)

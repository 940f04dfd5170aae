"""Federated training as a part of a run. It replaces the starting model with the best round's."""

from typing import Any

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.evaluation.analysis import PersonalLayers
from fedcore.analyses.training.contributions import ContributionTracker
from fedcore.analyses.training.section import SECTION
from fedcore.analyses.training.strategies.base import check_enough_sites
from fedcore.analyses.training.trainable import Trainable, trainable_of
from fedcore.analyses.training.workflow import NOBODY, Observer, Trained, Training
from fedcore.protocol.federation import Federation
from fedcore.protocol.tasks import Noise
from fedcore.spec.privacy import PrivacySpec


class TrainingAnalysis(Analysis):
    run_stage = "training"
    report_sections = (SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return context.spec.train is not None

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        spec, model, trainers = context.spec, context.model, len(context.census.sites_with("train"))
        assert spec.train
        check_enough_sites(spec.train, spec.participation, trainers)
        noise = noise_on_training(spec.privacy)
        parts = await fed.compute_with_torch("parts", Trainable, trainable_of, model, spec.train, bool(noise))
        ledger = None
        if spec.provenance:
            ledger = ContributionTracker.of(model.weights, parts, spec.train, spec.provenance)
            if not fed.protection.masks_updates:
                ledger.check_size(trainers, spec.participation.sample_size(trainers), spec.provenance.max_gigabytes)
        every = spec.concepts.follow_every if spec.concepts else None
        observer: Observer[Any] = context.get(Observer) or NOBODY
        context.add(Training(model, spec.train, parts, observer, ledger, keep_every=every, noise=noise))

    async def run_in_context(self, fed: Federation, context: RunContext) -> Trained[Any]:
        trained = await context.require(Training).run(fed, context.census)
        context.model, context.census = trained.best, trained.census
        context.add(PersonalLayers(trained.personal_at))
        return trained


def noise_on_training(privacy: PrivacySpec) -> Noise | None:
    multiplier = privacy.noise_multiplier
    return Noise(level=privacy.level, multiplier=multiplier, bound=privacy.clip) if multiplier else None

"""Federated training as a part of a run, and the baselines that it is compared with."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.census.tasks import CountImages
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.edits import Cues
from fedcore.analyses.evaluation.analysis import PersonalLayers
from fedcore.analyses.evaluation.fitting import fit_decision
from fedcore.analyses.training.case_mix import differ_in_classes
from fedcore.analyses.training.contributions import ContributionTracker
from fedcore.analyses.training.resumption import Resumption
from fedcore.analyses.training.section import SECTION
from fedcore.analyses.training.strategies.base import check_enough_sites
from fedcore.analyses.training.trainable import Trainable, trainable_of
from fedcore.analyses.training.workflow import NO_OBSERVER, Observer, Trained, Training
from fedcore.bus.codec import unpack
from fedcore.protocol.federation import Federation
from fedcore.protocol.tasks import Noise
from fedcore.spec.experiment import EvaluationSpec
from fedcore.spec.privacy import PrivacySpec
from fedcore.spec.train import TrainSpec

FEDERATED_ONLY = {
    *("personalize", "strategy", "strategy_settings", "proximal_mu", "faulty_sites", "buffer_size", "staleness_cap"),
    *("server_learning_rate", "server_momentum"),
}


class TrainingAnalysis(Analysis):
    """Replaces the starting model with the best round's."""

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
        tracker = None
        if spec.provenance:
            tracker = ContributionTracker.of(model.weights, parts, spec.train, spec.provenance)
            if not fed.protection.masks_updates:
                tracker.check_size(trainers, spec.participation.sample_size(trainers), spec.provenance.max_gigabytes)
        every = spec.concepts.follow_every if spec.concepts else None
        observer: Observer[Any] = context.get(Observer) or NO_OBSERVER
        training = Training(model, await _recipe(fed, context), parts, observer, tracker, keep_every=every, noise=noise)
        cues = Cues.of(list(context.repairing.shortcuts.values()), spec) if context.repairing else None
        continuing = context.upload.continuing if context.upload else None
        earlier = unpack(Resumption, continuing.training) if continuing and continuing.training else None
        if earlier:
            training.handover(fed).check(earlier)
        competes = bool(context.upload) and not (context.undoing or context.repairing)
        context.add(replace(training, start_competes=competes, cues=cues, earlier=earlier))

    async def run_in_context(self, fed: Federation, context: RunContext) -> Trained[Any]:
        trained = await context.require(Training).run(fed, context.census)
        context.model, context.census = trained.best, trained.census
        context.add(PersonalLayers(trained.personal_at))
        return trained


async def _recipe(fed: Federation, context: RunContext) -> TrainSpec:
    """Turns logit adjustment on where the sites' classes differ, if the Experiment leaves it open and allows it."""
    train, card, privacy = context.spec.train, context.model.card, context.spec.privacy
    assert train
    is_open = train.logit_adjustment is None and not (
        train.class_weights or train.criterion or privacy.noise_multiplier
    )
    if is_open and card.has_one_class and await differ_in_classes(fed, context.census, card.classes):
        return train.model_copy(update={"logit_adjustment": True})
    return train


def noise_on_training(privacy: PrivacySpec) -> Noise | None:
    multiplier = privacy.noise_multiplier
    return Noise(level=privacy.level, multiplier=multiplier, bound=privacy.clip) if multiplier else None


async def train_baselines(
    fed: Federation, census: Census, training: Training[Any], spec: EvaluationSpec, pool: str | None
) -> AsyncIterator[tuple[Federation, str | None, Trained[Any]]]:
    """Trains on the pooled data, and at each site alone, with the federation's initial model, recipe and epochs.

    Each baseline chooses its best round and its decision rule by its own validation data. It is yielded with the view
    that holds its steps, and with its site, or None if it is centralised.
    """
    recipe = training.spec.model_dump(exclude=FEDERATED_ONLY)
    parts = training.parts.model_copy(update={"personal": []})
    alone = Training(training.start, TrainSpec(**recipe), parts, NO_OBSERVER, is_baseline=True)
    alone = replace(alone, start_competes=training.start_competes)

    async def trained(scope: Federation, own: Census, stage: str) -> Trained[Any]:
        found = await replace(alone, stage=stage).run(scope, own)
        return replace(found, best=(await fit_decision(scope, own, found.best, spec))[0])

    if pool and "centralised" in (spec.baselines or []):
        scope = fed.within("centralised")
        holdings = await scope.among([pool]).collect("census", CountImages())
        pooled = Census(classes=census.classes, sites=holdings)
        yield scope, None, await trained(scope, pooled, "Training on the pooled images")
    for number, site in enumerate(census.sites_with("train") if "alone" in (spec.baselines or []) else [], 1):
        scope, own = fed.within(f"alone-{number}"), Census(classes=census.classes, sites={site: census.sites[site]})
        yield scope, site, await trained(scope, own, f"Training {site} alone")

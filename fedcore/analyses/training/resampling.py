"""Cross-validation and leave-one-site-out: the run's recipe trains anew without some patients, and is tested on them.

They measure the recipe, and leave the run's own model as it is.
"""

from dataclasses import replace

from pydantic import Field

from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.census.workflow import Census, recount
from fedcore.analyses.evaluation.fitting import fit_decision
from fedcore.analyses.evaluation.paired import Change, CompareModels
from fedcore.analyses.evaluation.workflow import EvaluationResult, evaluate_splits
from fedcore.analyses.training.resampling_section import SECTION
from fedcore.analyses.training.strategies.base import check_enough_sites
from fedcore.analyses.training.workflow import NO_OBSERVER, Training
from fedcore.bus.messages import Fold
from fedcore.core.errors import InputError
from fedcore.core.values import Value
from fedcore.data.manifest import SPLITS
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation


class Repeat(Value):
    """One more training of the recipe, and its figures on the patients that it left out."""

    best_round: int
    test: EvaluationResult | None
    changes: dict[str, Change] = Field(default_factory=dict)  # of the run's test figures, where a site was left out


class Resampling(Value):
    folds: list[Repeat] = Field(default_factory=list)
    without: dict[str, Repeat] = Field(default_factory=dict)  # by the site that was left out


class ResamplingAnalysis(Analysis):
    report_sections = (SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.evaluation.folds or context.spec.evaluation.leave_one_site_out)

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        spec, trainers = context.spec, len(context.census.sites_with("train"))
        if spec.train and spec.evaluation.leave_one_site_out:
            if trainers < 2:
                raise InputError("spec.evaluation.leaveOneSiteOut needs two sites that train. Add one, or remove it.")
            check_enough_sites(spec.train, spec.participation, trainers - 1)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Resampling:
        asked, census, found = context.spec.evaluation, context.census, Resampling()
        members = fed.among(set(census.sites) - set(census.held_out))
        for number in range(1, (asked.folds or 0) + 1):
            fed.split_by(fold := Fold(number=number, of=asked.folds))
            found.folds.append(await _in_fold(members.within(f"fold-{number}"), context, fold))
        fed.split_by(None)
        for number, site in enumerate(members.sites if asked.leave_one_site_out else [], 1):
            found.without[site] = await _without(members.within(f"without-{number}"), context, site)
        return found


async def _in_fold(fed: Federation, context: RunContext, fold: Fold) -> Repeat:
    """A fold that leaves no site enough patients to train on has no figures."""
    if not (census := await recount(fed, context.census)).sites_with("train"):
        return Repeat(best_round=0, test=None)
    model, best_round = await _trained(fed, census, context, f"Training fold {fold.number} of {fold.of}")
    testers = fed.among(census.sites_with_any("test"))
    test = await evaluate_splits(testers, "test", model, census=census, is_read_again=False)
    return Repeat(best_round=best_round, test=test)


async def _without(fed: Federation, context: RunContext, site: str) -> Repeat:
    census = context.census.model_copy(update={"held_out": [*context.census.held_out, site]})
    model, best_round = await _trained(fed, census, context, f"Training without {site}")
    test = await evaluate_splits(fed.among([site]), "left-out", model, SPLITS, census)
    testers, compare = fed.among(context.census.sites_with("test")), CompareModels(first=context.model, second=model)
    changes = (await testers.sum("worth", compare)).changes() if testers.sites else {}
    return Repeat(best_round=best_round, test=test, changes=changes)


async def _trained(fed: Federation, census: Census, context: RunContext, stage: str) -> tuple[Classifier, int]:
    """From the run's starting weights. Its own validation data chooses its best round and its decision rule."""
    plain = replace(context.require(Training), observer=NO_OBSERVER, tracker=None, keep_every=None)
    trained = await replace(plain, stage=stage, is_baseline=True).run(fed, census)
    model, _ = await fit_decision(fed, census, trained.best, context.spec.evaluation)
    return model, trained.outcome.best_round

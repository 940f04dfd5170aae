"""Evaluation as a part of a run: checks of the starting model, and the final model's decision rule and metrics."""

import fedcore.analyses.evaluation.comparison
import fedcore.analyses.evaluation.overlays
import fedcore.analyses.evaluation.own_metrics  # noqa: F401  (they register their tasks)
from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.census.workflow import add_new_sites
from fedcore.analyses.evaluation.fitting import fit_decision, positive_in
from fedcore.analyses.evaluation.groups import count_groups
from fedcore.analyses.evaluation.headlines import collapse
from fedcore.analyses.evaluation.sanity_checks import check_outputs, check_task, check_validation
from fedcore.analyses.evaluation.section import GROUPS, HEADLINE, SECTION
from fedcore.analyses.evaluation.summary import of_pooled
from fedcore.analyses.evaluation.workflow import Evaluation, evaluate
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.problems.decision import ARGMAX, Decision
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec


class PersonalLayers(dict[str, str]):
    """For a personalised model, the step in which each site staged its own layers, by site."""


class EvaluationAnalysis(Analysis):
    run_stage = "evaluation"
    report_sections = (HEADLINE, SECTION, GROUPS)

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        check_task(context.model.card, context.spec)
        will_train, context.model = context.spec.train is not None, _with_starting_rule(context)
        check_validation(context.census, context.model.card, context.spec)
        if context.model.card.has_one_class and not context.goes_on and (context.upload or not will_train):
            await check_outputs(fed, context.model, will_train=will_train)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Evaluation:
        spec, groupings = context.spec, context.census.groupings()
        census = context.census = await add_new_sites(fed, context.census)
        context.model, fitted = await fit_decision(fed, census, context.model, spec.evaluation)
        personal_at = context.get(PersonalLayers) or PersonalLayers()
        is_read_again = _is_test_read_again(spec, context.model.card)
        evaluation = await evaluate(fed, census, context.model, personal_at, groupings, is_read_again)
        _warn_of_collapse(fed, evaluation, context.model.card)
        groups = await count_groups(fed.among(census.sites), census, groupings) if groupings else None
        return evaluation.model_copy(update={"fitted": fitted, "groups": groups})


def _is_test_read_again(spec: Spec, card: ModelConfig) -> bool:
    """Whether a later analysis gives figures of the model on the test examples, without the withheld ones."""
    has_completeness = spec.concepts and card.has_one_class
    return bool(spec.analyses or has_completeness or spec.evaluation.metrics or spec.evaluation.leave_one_site_out)


def _with_starting_rule(context: RunContext) -> Classifier:
    """A model that came with a decision rule keeps it only while its weights and classes stay as they are."""
    card, given, spec = context.model.card, context.upload and context.upload.card, context.spec
    rule = card.rule if given and given.classes == card.classes else ARGMAX
    positive = positive_in(spec.evaluation, card.classes)
    if spec.train or spec.evaluation.fitted or positive not in (None, rule.positive):
        rule = Decision(positive=rule.positive if positive is None else positive)
    return context.model.deciding(rule)


def _warn_of_collapse(fed: Federation, evaluation: Evaluation, card: ModelConfig) -> None:
    """Warns at once if the model predicts one class for everything, as the explanations that follow can take hours."""
    test, examples = of_pooled(evaluation.test, card.classes), "texts" if card.reads_texts else "images"
    if test and card.has_one_class and (sentence := collapse(test, card.classes, examples)):
        fed.set_status_line(f"Warning: {sentence}")

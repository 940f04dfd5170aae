"""Attribution as a part of a run, and the comparison with baselines, which also measures their faithfulness."""

from typing import Literal, NamedTuple

from fedcore.analyses.attribution.faithfulness import RoundFaithfulness
from fedcore.analyses.attribution.section import BASELINES, SECTION
from fedcore.analyses.attribution.workflow import Monitor, MonitorResult, MonitorState, resumed
from fedcore.analyses.base import Analysis, RunContext
from fedcore.analyses.evaluation.workflow import Evaluation, evaluate
from fedcore.analyses.training.analysis import train_baselines
from fedcore.analyses.training.workflow import Observer, Trained, Training
from fedcore.core.values import Value
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import MonitorSpec


class _UsesMonitor(Analysis):
    async def before_training(self, fed: Federation, context: RunContext) -> None:
        """Checks the method and its layer. Both analyses use one monitor, which the first of them makes."""
        if not (context.get(Monitor) or context.model.card.segments):
            context.add(await Monitor.prepared(fed, context.model, context.spec.monitor or MonitorSpec()))


class AttributionAnalysis(_UsesMonitor):
    """Saliency maps and their faithfulness, after each round of training or once for a model that is not trained."""

    report_sections = (SECTION,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.monitor)

    def round_observer(self, context: RunContext) -> Observer[MonitorState]:
        monitor = context.require(Monitor)
        return Observer(
            MonitorState(),
            monitor.observe,
            monitor.bonus,
            monitor.preferences,
            monitor.status,
            monitor.scalars,
            resumed,
        )

    async def run_in_context(self, fed: Federation, context: RunContext) -> MonitorResult:
        monitor, model = context.require(Monitor), context.model
        validators, trained = fed.among(context.census.sites_with("val")), context.get(Trained)
        state, best = (trained.seen, trained.outcome.best_round) if trained else (MonitorState(), 0)
        earlier_rounds = trained.outcome.history.earlier_rounds if trained else 0
        if not trained or (earlier_rounds and best <= earlier_rounds):  # then no site has this model's maps yet
            state = await monitor.observe_again(validators, model, state, best)
        return await monitor.conclude(fed, model.card, state, best)


class Baseline(Value):
    """The metrics of the run's own model or of a baseline, each on the same images."""

    kind: Literal["federated", "centralised", "alone"]
    site: str | None = None  # that trained alone
    best_round: int
    evaluation: Evaluation
    reading: RoundFaithfulness | None


class Comparison(NamedTuple):
    models: list[Baseline]  # the federated one first


class BaselinesAnalysis(_UsesMonitor):
    """Trains on the pooled data, or at each site alone, and measures those models as it does the federated one."""

    report_sections = (BASELINES,)

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        return bool(context.spec.evaluation.baselines)

    async def run_in_context(self, fed: Federation, context: RunContext) -> Comparison | None:
        if not (federated := context.get(Trained)):
            return None
        monitor, census, training = context.get(Monitor), context.census, context.require(Training)
        validators = census.sites_with("val")
        evaluation, best_round = context.require(Evaluation), federated.outcome.best_round
        reading = await monitor.measure(fed.among(validators).within("federated"), context.model) if monitor else None
        models = [Baseline(kind="federated", best_round=best_round, evaluation=evaluation, reading=reading)]
        async for scope, site, trained in train_baselines(fed, census, training, context.spec.evaluation, context.pool):
            baseline = Baseline(
                kind="centralised" if site is None else "alone",
                site=site,
                best_round=trained.outcome.best_round,
                evaluation=await evaluate(scope, census, trained.best, {}),
                reading=await monitor.measure(scope.among(validators), trained.best) if monitor else None,
            )
            models.append(baseline)
        return Comparison(models)

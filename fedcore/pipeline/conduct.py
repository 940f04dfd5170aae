"""A whole run at the coordinator: the census, the starting model, and then the analyses, stage by stage."""

import asyncio
import platform
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fedcore.analyses.attribution.analysis import AttributionAnalysis, BaselinesAnalysis, Comparison
from fedcore.analyses.attribution.workflow import MonitorResult
from fedcore.analyses.base import Analysis, RunContext, Stage
from fedcore.analyses.census.intensity import Agreement, agree_on_scale
from fedcore.analyses.census.protection import protected
from fedcore.analyses.census.workflow import Census, take_census
from fedcore.analyses.concepts.analysis import ConceptsAnalysis
from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.confounding.analysis import ConfoundingAnalysis
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.drift.analysis import DriftReferenceAnalysis, NoReference
from fedcore.analyses.drift.reference import Reference
from fedcore.analyses.drift.schedule import Schedule, check_on_schedule
from fedcore.analyses.evaluation.analysis import EvaluationAnalysis
from fedcore.analyses.evaluation.comparison import compare_at_sites
from fedcore.analyses.evaluation.overlays import Overlays, OverlaysAnalysis
from fedcore.analyses.evaluation.own_metrics import OwnMetricsAnalysis
from fedcore.analyses.evaluation.paired import PairedFigures
from fedcore.analyses.evaluation.sanity_checks import check_kind
from fedcore.analyses.evaluation.workflow import Evaluation
from fedcore.analyses.external import analyses_of
from fedcore.analyses.label_errors.analysis import LabelErrorsAnalysis
from fedcore.analyses.label_errors.result import LabelErrors
from fedcore.analyses.provenance.analysis import ProvenanceAnalysis, UnlearningAnalysis
from fedcore.analyses.provenance.site_scores import answers_to
from fedcore.analyses.provenance.unlearning import UnlearningResult
from fedcore.analyses.provenance.workflow import Provenance
from fedcore.analyses.shortcuts.analysis import ErasureAnalysis, RepairAnalysis, ShortcutsAnalysis
from fedcore.analyses.shortcuts.repair import Repair
from fedcore.analyses.shortcuts.workflow import Search
from fedcore.analyses.site_results import send_results
from fedcore.analyses.training.analysis import TrainingAnalysis
from fedcore.analyses.training.resampling import Resampling, ResamplingAnalysis
from fedcore.analyses.training.strategies.base import check_installed
from fedcore.analyses.training.workflow import Trained
from fedcore.bus.codec import decode, unpack
from fedcore.bus.hub_side import HubSide
from fedcore.bus.journal import Participation
from fedcore.core.errors import InputError, OtherVersionError
from fedcore.core.own_code import without_digest
from fedcore.core.values import Value
from fedcore.data.intensity import IntensityScale
from fedcore.models.classifier import Classifier, Upload
from fedcore.models.contributions import Answers, Query
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline import privacy_budget
from fedcore.pipeline.results import Results
from fedcore.protocol.federation import Federation
from fedcore.spec.combinations import misfits
from fedcore.spec.experiment import Experiment, Spec, check_can_pool

WORKFLOW = 15  # raise it when the same journal would lead this code to other steps

# The analyses are checked in this order, and run in this order within each stage. One that observes the rounds must
# come before training. The plug-ins follow.
BUILT_IN: list[type[Analysis]] = [
    UnlearningAnalysis,
    RepairAnalysis,
    EvaluationAnalysis,
    OwnMetricsAnalysis,
    OverlaysAnalysis,
    ConfoundingAnalysis,
    DriftReferenceAnalysis,
    AttributionAnalysis,
    BaselinesAnalysis,
    TrainingAnalysis,
    ErasureAnalysis,
    ResamplingAnalysis,
    LabelErrorsAnalysis,
    ConceptsAnalysis,
    ShortcutsAnalysis,
    ProvenanceAnalysis,
]


class Beginning(Value):
    """A run's first journal entry. Every version must be able to read it, so it never changes."""

    workflow: int
    version: str
    experiment: str  # JSON


async def conduct(
    fed: Federation,
    experiment: Experiment,
    upload: Upload | None = None,
    pool: str | None = None,
    on_results: Callable[[str, Results], Awaitable[None]] | None = None,
) -> Results:
    """Runs the Experiment, or replays it as far as its journal goes and carries on from there.

    From the test on, `on_results` is given the results so far after each analysis, with a key for that place.
    """
    await _begin(fed, experiment)
    check_can_pool(experiment.spec.evaluation, pool)
    if unpinned := [name for name in experiment.spec.own_code if name == without_digest(name)]:
        raise InputError(f'{unpinned[0]} lacks its digest. Add "@" and the SHA-256 of that file.')
    if experiment.spec.goes_on_from and not (upload and upload.continuing):
        raise InputError('The run has spec.goesOnFrom, but came without that run. Use "fedcore submit --from".')
    check_installed(experiment.spec)
    plug_ins = analyses_of(experiment.spec)
    fed, context = await _set_up(fed, experiment, upload, pool)
    start = await asyncio.to_thread(weights_digest, context.model.weights)
    analyses = [*(kind() for kind in BUILT_IN if kind.is_requested(context)), *plug_ins]

    for analysis in analyses:
        await analysis.before_training(fed, context)
        context.add(analysis.round_observer(context))
    await privacy_budget.forecast(fed, context.census, context.spec)
    fed.mark_checks_passed()

    async def run_stage(stage: Stage) -> None:
        for number, analysis in enumerate(analyses):
            if analysis.run_stage == stage:
                context.add(await analysis.run_in_context(fed, context))
                if on_results and context.get(Evaluation):
                    await on_results(f"{stage}-{number}", _results(context, start, {}))

    await run_stage("training")
    await run_stage("evaluation")
    if any(analysis.run_stage == "explanation" for analysis in analyses):
        tested = _results(context, start, {})  # explanations may take hours, and the model is usable without them
        await fed.compute("tested", Results, tested.without_resumable)
    await run_stage("explanation")
    await send_results(fed, context)
    return _results(context, start, await fed.participation_by_step())


async def relay(fed: Federation, query: Query) -> Answers:
    """Conducts a run that only puts a query to the sites about an earlier run's model."""
    fed.announce("Asking the sites")
    return await answers_to(fed, query)


async def compare(fed: Federation, experiment: Experiment, upload: Upload) -> PairedFigures:
    """Conducts a run that only has the sites compare the models of two earlier runs."""
    await _begin(fed, experiment)
    assert upload.comparing
    return await compare_at_sites(fed, experiment.spec, upload.comparing, _uploaded_model(upload))


async def watch_for_drift(fed: Federation, experiment: Experiment, upload: Upload | None) -> Schedule:
    """Conducts a run that only has the sites test their new data against an earlier run's reference, on a schedule."""
    await _begin(fed, experiment)
    if not (upload and upload.reference and experiment.spec.drift):
        raise InputError('The run has spec.drift, but came without its model\'s reference. Use "fedcore submit".')
    reference = unpack(Reference, upload.reference)
    return await check_on_schedule(fed, experiment.spec.drift, _uploaded_model(upload), reference)


def _uploaded_model(upload: Upload) -> Classifier:
    if upload.card is None:
        raise InputError("The run came without the model of an earlier run.")
    return Classifier(card=upload.card, weights=upload.weights)


async def _set_up(
    fed: Federation, experiment: Experiment, upload: Upload | None, pool: str | None
) -> tuple[Federation, RunContext]:
    """Takes the census, decides which sums are masked, and makes the starting model with its intensity scale."""
    spec, dictionary = experiment.spec, upload.dictionary if upload else None
    upload = upload if upload and upload.weights else None
    if upload and upload.earlier and upload.earlier.splits:
        fed.keep_splits(upload.earlier.splits)
    census = await take_census(await fed.gathered(), spec)
    census = await protected(fed, census, spec, is_undo=bool(upload and upload.undoing))
    fed = fed.among(census.sites).under(census.protection_of(spec))
    privacy_budget.check_enough_sites(census, spec)
    for field, why in misfits(spec, census.task, None):  # before a model is fetched
        raise InputError(f"spec.{field} {why}")
    # The scale comes first, so that the journalled model has it. An earlier run's model keeps its own.
    scale, warning = Agreement() if upload and upload.card else await agree_on_scale(fed, census, spec)
    if warning:
        fed.set_status_line(f"Warning: {warning}")
        census = census.model_copy(update={"intensity_warning": warning})
    if spent := upload and upload.earlier and upload.earlier.spent:  # for a report so far, which cannot read the upload
        await fed.compute("spent-earlier", privacy_budget.Spent, lambda: spent)
    fed.announce("Loading the model")
    model = await fed.compute_with_torch("model", Classifier, _starting_model, spec, census, upload, scale)
    check_kind(model.card, census, spec)
    return fed, RunContext(experiment, census, model, upload, dictionary, pool)


def _results(context: RunContext, start: str, steps: dict[str, Participation]) -> Results:
    """What the analyses have given so far, in the form that is stored."""
    trained, comparison = context.get(Trained), context.get(Comparison)
    history = trained.outcome.history if trained else None
    spent_earlier = context.upload.earlier.spent if context.upload and context.upload.earlier else None
    return Results(
        experiment=context.experiment,
        census=context.census,
        model=context.model,
        training=trained.outcome if trained else None,
        evaluation=context.require(Evaluation),
        overlays=context.get(Overlays) or Overlays(),
        confounding=context.get(Confounding),
        reference=context.get(Reference),
        no_reference=lack.why if (lack := context.get(NoReference)) else None,
        contenders=comparison.models if comparison else [],
        resampling=context.get(Resampling) or Resampling(),
        monitored=context.get(MonitorResult),
        search=context.get(Search),
        repair=context.get(Repair),
        label_errors=context.get(LabelErrors),
        findings=context.get(Findings),
        provenance=context.get(Provenance),
        undone=context.get(UnlearningResult),
        steps=steps,
        spent=privacy_budget.spent(context.census, context.spec, history, spent_earlier, steps),
        analyses=context.tables,
        start=start,
        versions=_versions(),
    )


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "timm", "transformers", "numpy", "pillow")}
    return {"fedcore": version("fedcore-xai"), "Python": platform.python_version(), **libraries}


def this_version() -> str:
    return f"fedcore {version('fedcore-xai')} with workflow {WORKFLOW}"


async def version_that_began(hub: HubSide, run: str) -> str | None:
    committed = await hub.journal(run).read("begin")
    return decode(Beginning, await hub.kept(run).get(committed.entry.result)).version if committed else None


async def _begin(fed: Federation, experiment: Experiment) -> None:
    """Journals the version that begins the run, and raises if one with another workflow began it."""

    async def this() -> Beginning:
        return Beginning(workflow=WORKFLOW, version=this_version(), experiment=experiment.as_json())

    if (await fed.once("begin", Beginning, this)).workflow != WORKFLOW:
        raise OtherVersionError("it would take other steps than the run began with")


def _starting_model(spec: Spec, census: Census, upload: Upload | None, scale: IntensityScale | None) -> Classifier:
    from fedcore.models.factory import starting_classifier

    if upload and upload.card and upload.earlier:
        return Classifier(card=upload.card, weights=upload.weights)
    if spec.model.weights and upload is None:
        raise InputError('The run has spec.model.weights, but came without that file. Use "fedcore submit".')
    values, resampling = (None, None) if upload and upload.card else (census.value_scale(), census.resampling(spec))
    with_task = spec.model_copy(update={"task": census.task})
    model = starting_classifier(with_task, census.classes, upload, values, resampling)
    if scale is None or model.card.reads_texts:
        return model
    card = model.card.model_copy(update={"preparation": model.card.imaging.model_copy(update={"scale": scale})})
    return Classifier(card=card, weights=model.weights)

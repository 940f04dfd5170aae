"""A whole run, from the top. A new analysis gets a line here, which also makes its tasks known to the workers."""

import asyncio
import platform
from importlib.metadata import version
from typing import Any

from fedcore.analyses.attribution.workflow import Monitor, Watched
from fedcore.analyses.census.workflow import Census, protected, take_census, welcome
from fedcore.analyses.concepts.planning import prepare
from fedcore.analyses.concepts.workflow import discover
from fedcore.analyses.evaluation.sanity_checks import check_kind, check_outputs
from fedcore.analyses.evaluation.workflow import evaluate, examine
from fedcore.analyses.external import analyses_of, run_analyses
from fedcore.analyses.provenance.site_scores import answers_to
from fedcore.analyses.provenance.unlearning import Undone, carried_on, without_the_site
from fedcore.analyses.provenance.workflow import trace_run
from fedcore.analyses.site_results import hand_back
from fedcore.analyses.training.baselines import train_baselines
from fedcore.analyses.training.contributions import Ledger
from fedcore.analyses.training.strategies.base import check_enough_sites
from fedcore.analyses.training.trainable import Trainable, trainable_of
from fedcore.analyses.training.workflow import NOBODY, Observer, Training
from fedcore.bus.codec import decode
from fedcore.bus.hub_side import HubSide
from fedcore.core.errors import InputError, OtherVersionError
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier, Undoing, Upload
from fedcore.models.contributions import Answers, Query
from fedcore.models.tensor_files import weights_digest
from fedcore.pipeline import privacy_budget
from fedcore.pipeline.results import Baseline, Results
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Experiment, MonitorSpec, Spec, check_can_pool

WORKFLOW = 3  # raise it when the same journal would lead this code to other steps


class Beginning(Value):
    """Every version must be able to read this, so it never changes."""

    workflow: int
    version: str
    experiment: str  # JSON


async def conduct(
    fed: Federation, experiment: Experiment, upload: Upload | None = None, pool: str | None = None
) -> Results:
    await _begin(fed, experiment)
    spec, earlier = experiment.spec, upload.dictionary if upload else None
    upload = upload if upload and upload.weights else None
    check_can_pool(spec.evaluation, pool)
    analyses = analyses_of(spec)
    census = await take_census(await fed.gathered(), spec)
    census = await protected(fed, census, spec, is_undo=bool(upload and upload.undoing))
    fed = fed.among(census.sites).under(census.protection_of(spec))
    privacy_budget.check_enough_sites(census, spec)
    fed.announce("Loading the model")
    model = await fed.compute_with_torch("model", Classifier, _starting_model, spec, census.classes, upload)
    check_kind(model.card, census, spec)
    start = await asyncio.to_thread(weights_digest, model.weights)
    undone, undoing = None, upload.undoing if upload else None
    if undoing:
        census = census.model_copy(update={"classes": model.card.classes})  # the site may have had one to itself
        model, undone = await _subtract(fed.among(census.sites_with("test")), model, undoing)
    elif spec.train is None or upload:
        await check_outputs(fed, model, will_train=spec.train is not None)
    needs_monitor = spec.monitor or spec.evaluation.baselines
    monitor = await Monitor.prepared(fed, model, spec.monitor or MonitorSpec()) if needs_monitor else None
    training = await _plan_training(fed, census, model, spec, monitor if spec.monitor else None)
    plan = await prepare(fed.within("concepts"), model, spec.concepts, earlier) if spec.concepts else None
    await privacy_budget.forecast(fed, census, spec)
    fed.mark_checks_passed()

    trained = await training.run(fed, census) if training else None
    if trained:
        model, census = trained.best, trained.census
    census = await welcome(fed, census)
    evaluation = await evaluate(fed, census, model, trained.personal_at if trained else {})
    history = trained.outcome.history if trained else None
    tested = Results(
        experiment=experiment,
        census=census,
        model=model,
        training=trained.outcome if trained else None,
        evaluation=evaluation,
        monitored=None,
        undone=undone,
        start=start,
        versions=_versions(),
        steps={},
        spent=privacy_budget.spent(census, spec, history, undoing.spent if undoing else None),
    )
    if monitor or plan or spec.provenance or analyses:  # these may take hours, and the model is usable without them
        await fed.compute("tested", Results, lambda: tested)
    probed, monitored, findings, contenders = fed.among(census.sites_with("val")), None, None, []
    if monitor and spec.monitor:
        seen = trained.seen if trained else await monitor.observe(probed, model, Watched(next_round=0), None, "quorum")
        monitored = await monitor.conclude(fed, model.card, seen, trained.outcome.best_round if trained else 0)
    if monitor and training and trained and spec.evaluation.baselines:
        reading = await monitor.measure(probed.within("federated"), model)
        ours = Baseline(kind="federated", best_round=trained.outcome.best_round, evaluation=evaluation, reading=reading)
        contenders = [ours, *await _baselines(fed, census, training, monitor, spec, pool)]
    if plan:
        findings, census = await discover(
            fed.within("concepts"), census, model, plan, spec, trained.kept if trained else {}
        )
    provenance = None
    if trained and (statement := trained.statement) and spec.provenance:
        if undoing:
            statement = statement._replace(whole_run=carried_on(undoing, statement.whole_run))
        provenance = await trace_run(fed.within("provenance"), census, model, statement, findings, spec)
    tables = await run_analyses(fed.among(census.sites), analyses, model)
    await hand_back(fed, experiment, census, model, evaluation, findings, provenance)
    steps = await fed.participation_by_step()
    return tested.model_copy(
        update={
            "census": census,
            "contenders": contenders,
            "monitored": monitored,
            "findings": findings,
            "provenance": provenance,
            "analyses": tables,
            "steps": steps,
            "spent": privacy_budget.spent(census, spec, history, undoing.spent if undoing else None, steps),
        }
    )


async def relay(fed: Federation, query: Query) -> Answers:
    """A run that only asks the sites about an earlier one's model."""
    fed.announce("Asking the sites")
    return await answers_to(fed, query)


async def _subtract(fed: Federation, model: Classifier, undoing: Undoing) -> tuple[Classifier, Undone]:
    fed.announce(f"Taking {undoing.site} out of the model")
    rest = without_the_site(model, undoing)
    before, subtracted = await examine(fed, "before", model), await examine(fed, "subtracted", rest)
    return rest, Undone(run=undoing.run, site=undoing.site, before=before, subtracted=subtracted)


async def _plan_training(
    fed: Federation, census: Census, model: Classifier, spec: Spec, monitor: Monitor | None
) -> Training[Any] | None:
    if (recipe := spec.train) is None:
        return None
    check_enough_sites(recipe, spec.participation, trainers := len(census.sites_with("train")))
    noise = privacy_budget.noise_on_training(spec.privacy)
    parts = await fed.compute_with_torch("parts", Trainable, trainable_of, model, recipe, bool(noise))
    ledger = None
    if spec.provenance:
        ledger = Ledger.of(model.weights, parts, recipe, spec.provenance)
        if not fed.protection.masks_updates:
            ledger.check_size(trainers, spec.participation.sample_size(trainers), spec.provenance.max_gigabytes)
    every = spec.concepts.follow_every if spec.concepts else None
    if monitor is None:
        return Training(model, recipe, parts, NOBODY, ledger, keep_every=every, noise=noise)
    observer = Observer(Watched(), monitor.observe, monitor.merit, monitor.preferences, monitor.news, monitor.scalars)
    return Training(model, recipe, parts, observer, ledger, keep_every=every, noise=noise)


async def _baselines(
    fed: Federation, census: Census, training: Training[Any], monitor: Monitor, spec: Spec, pool: str | None
) -> list[Baseline]:
    return [
        Baseline(
            kind="centralised" if site is None else "alone",
            site=site,
            best_round=trained.outcome.best_round,
            evaluation=await evaluate(place, census, trained.best, {}),
            reading=await monitor.measure(place.among(census.sites_with("val")), trained.best),
        )
        async for place, site, trained in train_baselines(fed, census, training, spec.evaluation, pool)
    ]


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "timm", "transformers", "numpy", "pillow")}
    return {"fedcore": version("fedcore-xai"), "Python": platform.python_version(), **libraries}


def this_version() -> str:
    return f"fedcore {version('fedcore-xai')} with workflow {WORKFLOW}"


async def version_that_began(hub: HubSide, run: str) -> str | None:
    committed = await hub.journal(run).read("begin")
    return decode(Beginning, await hub.kept(run).get(committed.entry.result)).version if committed else None


async def _begin(fed: Federation, experiment: Experiment) -> None:
    async def this() -> Beginning:
        return Beginning(workflow=WORKFLOW, version=this_version(), experiment=experiment.as_json())

    if (await fed.once("begin", Beginning, this)).workflow != WORKFLOW:
        raise OtherVersionError("it would take other steps than the run began with")


def _starting_model(spec: Spec, classes: list[str], upload: Upload | None) -> Classifier:
    from fedcore.models.factory import starting_classifier

    if upload and upload.card and upload.undoing:
        return Classifier(card=upload.card, weights=upload.weights)
    if spec.model.weights and upload is None:
        raise InputError('The run has spec.model.weights, but came without that file. Use "fedcore submit".')
    return starting_classifier(spec, classes, upload)

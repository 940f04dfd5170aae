"""A whole run, from the top. A new analysis gets a line here, which also makes its tasks known to the workers."""

from importlib.metadata import version
from typing import Literal

from fedcore.bus.codec import decode
from fedcore.bus.hub import Hub
from fedcore.bus.journal import Attendance
from fedcore.bus.values import Value
from fedcore.census.workflow import Census, take_census, welcome
from fedcore.concepts.findings import Findings
from fedcore.concepts.workflow import discover, prepare
from fedcore.errors import OtherVersionError
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier, weights_digest
from fedcore.spec.experiment import Experiment, Spec
from fedcore.training.metrics import Metrics
from fedcore.training.workflow import History, check_outputs, evaluate, train

WORKFLOW = 1  # raise it when the same journal would lead this code to other steps


class Beginning(Value):
    """Every version must be able to read this, so it never changes."""

    workflow: int
    version: str
    experiment: str  # JSON


class Results(Value):
    format: Literal[1] = 1
    experiment: Experiment
    census: Census
    model: Classifier  # the best round's
    last_digest: str  # of the last round's weights
    history: History | None
    best_round: int | None
    test: Metrics | None
    findings: Findings | None
    steps: dict[str, Attendance]


async def conduct(fed: Federation, experiment: Experiment) -> Results:
    await _begin(fed, experiment)
    spec = experiment.spec
    census = await take_census(await fed.gathered(), spec)
    fed = fed.among(census.sites)
    fed.announce("Loading the model")
    model = await fed.compute("model", Classifier, lambda: _starting_model(spec, census.classes))
    if spec.train is None:
        await check_outputs(fed, model)
    plan = await prepare(fed.within("concepts"), model, spec.concepts) if spec.concepts else None
    fed.mark_checks_passed()

    trained = await train(fed, census, model, spec.train) if spec.train else None
    if trained:
        model, census = trained.best, trained.census
    fed.announce("Testing")
    census = await welcome(fed, census)
    test, findings = await evaluate(fed, census, model, "test"), None
    if plan:
        findings, census = await discover(fed.within("concepts"), census, model, plan, spec.seed)
    return Results(
        experiment=experiment,
        census=census,
        model=model,
        last_digest=trained.last_digest if trained else weights_digest(model.weights),
        history=trained.history if trained else None,
        best_round=trained.best_round if trained else None,
        test=test,
        findings=findings,
        steps=await fed.every_attendance(),
    )


def this_version() -> str:
    return f"fedcore {version('fedcore-xai')} with workflow {WORKFLOW}"


async def version_that_began(hub: Hub, run: str) -> str | None:
    committed = await hub.journal(run).read("begin")
    return decode(Beginning, await hub.kept(run).get(committed.entry.result)).version if committed else None


async def _begin(fed: Federation, experiment: Experiment) -> None:
    async def this() -> Beginning:
        return Beginning(workflow=WORKFLOW, version=this_version(), experiment=experiment.as_json())

    if (await fed.once("begin", Beginning, this)).workflow != WORKFLOW:
        raise OtherVersionError("it would take other steps than the run began with")


def _starting_model(spec: Spec, classes: list[str]) -> Classifier:
    from fedcore.models.starting import starting_classifier

    return starting_classifier(spec, classes)

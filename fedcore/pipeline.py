"""A whole run, from the top. A new analysis gets a line here, which also makes its tasks known to the workers."""

import asyncio
from typing import Literal

from fedcore.bus.values import Value
from fedcore.census.workflow import Census, take_census
from fedcore.concepts.findings import Findings
from fedcore.concepts.workflow import discover, prepare
from fedcore.errors import FedcoreError
from fedcore.federation.steps import Federation
from fedcore.models.classifier import Classifier, weights_digest
from fedcore.spec.experiment import Experiment, Spec
from fedcore.training.metrics import Metrics
from fedcore.training.workflow import History, check_outputs, evaluate, train

WORKFLOW = 1  # raise it when the same journal would lead this code to other steps


class Beginning(Value):
    workflow: int
    experiment: Experiment


class Results(Value):
    format: Literal[1] = 1
    experiment: Experiment
    census: Census
    model: Classifier  # the best round's
    last_digest: str  # of the last round's weights
    history: History | None
    test: Metrics | None
    findings: Findings | None


async def conduct(fed: Federation, experiment: Experiment) -> Results:
    spec = await _begin(fed, experiment)
    fed = await fed.gathered()
    census = await take_census(fed, spec)
    fed = fed.among(list(census.sites))
    fed.announce("Loading the model")
    model = await fed.once("model", Classifier, lambda: asyncio.to_thread(_starting_model, spec, census.classes))
    if spec.train is None:
        await check_outputs(fed, model)
    plan = await prepare(fed.within("concepts"), model, spec.concepts) if spec.concepts else None
    fed.mark_checks_passed()

    history, last_digest = None, weights_digest(model.weights)
    if spec.train:
        trained = await train(fed, census, model, spec.train)
        model, history, last_digest = trained.best, trained.history, trained.last_digest
    fed.announce("Testing")
    test = await evaluate(fed, census, model, "test")
    findings = await discover(fed.within("concepts"), model, plan, spec.seed) if plan else None
    return Results(
        experiment=experiment,
        census=census,
        model=model,
        last_digest=last_digest,
        history=history,
        test=test,
        findings=findings,
    )


async def _begin(fed: Federation, experiment: Experiment) -> Spec:
    async def this() -> Beginning:
        return Beginning(workflow=WORKFLOW, experiment=experiment)

    first = await fed.once("begin", Beginning, this)
    if first.workflow != WORKFLOW:
        raise FedcoreError(
            f"This run began with workflow {first.workflow}, and this fedcore has workflow {WORKFLOW}. "
            "Finish it with the version of fedcore that began it."
        )
    if first.experiment != experiment:
        raise FedcoreError("This run began with a different Experiment. Start a new run for the new one.")
    return experiment.spec


def _starting_model(spec: Spec, classes: list[str]) -> Classifier:
    from fedcore.models.starting import starting_classifier

    return starting_classifier(spec, classes)

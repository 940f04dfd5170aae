"""What a run has said that it will ask of a site. A site that approved it holds it to that."""

from typing import Any, NamedTuple

from pydantic import ValidationError

from fedcore.bus.messages import Assignment, Proposal
from fedcore.errors import FedcoreError
from fedcore.federation.policy import ALWAYS, RefusalError, Work, models_in
from fedcore.federation.tasks import Task
from fedcore.spec.experiment import Experiment, Spec

QUERY_ABOUT = "fedcore.dev/query-about"  # an annotation: the run is only a query about the run that it names


class Ask(NamedTuple):
    models: list[str]
    noise: float = 0  # its multiplier


def experiment_in(proposal: Proposal) -> Experiment:
    try:
        return Experiment.model_validate_json(proposal.experiment)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise FedcoreError(f"This site's fedcore cannot read {where:.100} in the Experiment. Upgrade it.") from None


def queried_run(proposal: Proposal) -> str | None:
    return (experiment_in(proposal).metadata.annotations or {}).get(QUERY_ABOUT)


def asks_of(spec: Spec) -> dict[Work, Ask]:
    model, privacy = [spec.model.name], spec.privacy
    asks: dict[Work, Ask] = {"train": Ask(model, privacy.noise_multiplier)} if spec.train else {}
    asks["evaluate"] = Ask(model)
    if spec.monitor or spec.evaluation.baselines:
        asks["monitor"] = Ask(model)
    if concepts := spec.concepts:
        noise = privacy.noise_multiplier and (privacy.cluster_noise_multiplier or privacy.noise_multiplier)
        asks["clusters"], asks["concepts"] = Ask(concepts.models_used, noise), Ask([*model, *concepts.models_used])
    if spec.provenance:
        asks["provenance"] = Ask(model)
    if spec.analyses:
        asks["other"] = Ask(model)
    return asks


def check_as_proposed(spec: Spec, assignment: Assignment, task: Task[Any]) -> None:
    asks, noise, privacy = asks_of(spec), task.noise_asked(), spec.privacy
    least = next((ask.noise for work, ask in asks.items() if work == task.work), 0)
    named = {model for ask in asks.values() for model in ask.models}
    for is_other, what in [
        (assignment.dataset != spec.dataset or assignment.classes != spec.classes, "other data"),
        (task.work not in (*asks, *ALWAYS), f'"{task.work}" work'),
        (not spec.model.weights and not named.issuperset(models_in(task)), "another model"),
        (privacy.secure_aggregation and not (assignment.masking or task.stands_alone), "a reply without masks"),
        (least and not (noise and noise.level == privacy.level and noise.multiplier >= least), "less noise"),
        (privacy.noise_multiplier and task.consent_needed(is_masked=True), "gradients without noise"),
    ]:
        if is_other:
            raise RefusalError(f"The task asks for {what}, which is not in the Experiment that was proposed.")

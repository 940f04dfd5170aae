"""What a run has said that it will ask of a site. A site that approved it holds it to that."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from fedcore.bus.messages import Assignment, Proposal
from fedcore.core.errors import FedcoreError
from fedcore.protocol.tasks import Task
from fedcore.spec.conflicts import needs_of_single_updates
from fedcore.spec.experiment import Experiment, Spec
from fedcore.spec.privacy import Consent

Work = Literal["train", "evaluate", "monitor", "clusters", "concepts", "provenance", "other"]
# No run can do without the first two, nothing leaves in the third, and the last has a rule of its own.
ALWAYS = ("census", "keys", "results", "thumbnails")
CONSENTED_TO: dict[Consent, str] = {"updates": "single updates", "gradients": "gradients on a few examples"}
QUERY_ABOUT = "fedcore.dev/query-about"  # an annotation: the run is only a query about the run that it names


class RefusalError(FedcoreError):
    pass


def lack_of_consent(consent: Consent, run: str) -> str:
    """A site's reason for refusing, with the two ways to put it right."""
    return (
        f'Its owner has not consented to {CONSENTED_TO[consent]}. They can give "fedcore site approve site.yaml {run} '
        f'--consent {consent}", or add {consent} to policy.consent and restart the site. Then resume the run.'
    )


def models_in(value: BaseModel) -> Iterator[str]:
    """Any part of a task that makes the site run a model says so, with `models_used`."""
    yield from getattr(value, "models_used", ())
    for _, part in value:
        if isinstance(part, BaseModel):
            yield from models_in(part)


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
        (privacy.secure_aggregation and not (assignment.masking or task.allow_unmasked), "a reply without masks"),
        (least and not (noise and noise.level == privacy.level and noise.multiplier >= least), "less noise"),
        (privacy.noise_multiplier and task.consent_needed(is_masked=True), "gradients without noise"),
    ]:
        if is_other:
            raise RefusalError(f"The task asks for {what}, which is not in the Experiment that was proposed.")


def reasons_for_single_updates(spec: Spec) -> Iterator[str]:
    """Why an Experiment cannot run without the sites' single updates, whichever sites take part."""
    if spec.privacy.secure_aggregation is False and (spec.train or spec.concepts):
        yield "privacy.secureAggregation is false"
    for field, need in needs_of_single_updates(spec):
        yield f"{field} {need}"

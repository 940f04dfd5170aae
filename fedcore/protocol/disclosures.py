"""What each kind of work discloses, and which kinds an Experiment asks of a site.

Every task has a kind, `Task.work`. `DISCLOSURES` is the one table of kinds, from which the site's policy, the consent
rule and the approval text are derived.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from fedcore.bus.messages import Proposal
from fedcore.core.errors import FedcoreError
from fedcore.spec.conflicts import needs_of_single_updates
from fedcore.spec.experiment import Experiment, Spec
from fedcore.spec.privacy import Consent
from fedcore.spec.shortcuts import PATCH_MODEL


class Disclosure(NamedTuple):
    """What one kind of work discloses. Its texts are templates for `str.format`."""

    in_approval: str = ""  # what would leave, as a site's owner reads it before approving a run
    in_report: str = ""  # what left without noise, as the report of a differentially private run lists it
    is_revealing: bool = False  # can a reply give away its examples? If so, it needs a mask or the owner's consent.
    is_exempt: bool = False  # is it exempt from the policy's `tasks` and `epsilon`, and from being in the proposal?


DISCLOSURES: dict[str, Disclosure] = {
    "train": Disclosure(
        "In each of {rounds} rounds, a change of the model's weights, which can give away examples. "
        "With deep images, first histograms of their darkest and lightest values",
        "To the hub alone: each site's clipped update, before the hub adds the noise.",
        is_revealing=True,
    ),
    "evaluate": Disclosure(
        "Right and wrong answers, errors or overlaps of masks, summed by class and by group, losses and histograms of "
        "scores. Classes and groups with fewer patients than leastGroup count only in a secure sum of three sites or "
        "more. To check whether the site gives away the label, each class's size and its summed brightness, colour "
        "and sharpness",
        "Confusion matrices, losses and histograms on validation and test examples, which choose the best round and "
        "any temperature or threshold of the model. The number of examples in any groups, and their test figures. "
        "Each class's size, and the summed appearance of its validation and test examples.",
    ),
    "monitor": Disclosure(
        "In each round, seven sums over a few validation images",
        "Deletion AUC, faithfulness and drift on validation images.",
    ),
    "shortcuts": Disclosure(
        "Without masks, up to four classes that are more common or look different here, and how their colour, contrast "
        "and sharpness differ. Counts of the answers that an edit of the images changes, and heatmaps' shares in masks",
        "The classes that are more common or look different at a site, their mean look in validation and test images, "
        "counts of the answers that an edit of those changes, and the heatmaps' share inside masks.",
    ),
    "patches": Disclosure(
        "Sums of the embeddings of patches, and counts of where each pattern is. Without masks, whether a confirmed "
        "mark is on its class here. In a repair, sums of the model's features and of their products",
        "Sums of the embeddings of patches of validation images, counts of where each pattern is, and which sites have "
        "a confirmed mark. A repair pastes parts of those images in training, and fits the last layer to their sums.",
        is_revealing=True,
    ),
    "labels": Disclosure(
        "Sums of the images' embeddings by class, of their products and of scores. Counts by class of the labels that "
        "are in doubt, by which the hub may name this site for wrong labels. The list of those examples stays here",
        "Sums of the embeddings of validation and test images, and counts of their labels that are in doubt.",
        is_revealing=True,
    ),
    "clusters": Disclosure(
        "Sums and counts of the embeddings of parts of images",
        "To the hub alone: each site's clipped cluster sums, before the hub adds the noise.",
        is_revealing=True,
    ),
    "concepts": Disclosure(
        "For each concept, sums of activations, gradients and scores, and of its segments' sizes, places and colours",
        "Each concept's CAV, scores, support, effect, name and description, and the map. {images}.",
        is_revealing=True,
    ),
    "provenance": Disclosure(
        "Counts of mistakes and histograms. Now or later, up to {queries:,} numbers on its part in the model",
        "Counts of mistakes and histograms of scores, on validation examples",
    ),
    "reference": Disclosure(
        "For the test for drift: sums of up to 71 numbers on each patient's image and on the model's activations, of "
        "their products and of their mean here, and a histogram. The sums over two sites show each one's mean",
        "Sums of the descriptors of validation and test examples and of their products, for the test for drift.",
        is_revealing=True,
    ),
    "drift": Disclosure(
        "At each check, whether the dataset has drifted: two p-values, the size of the shift, and the numbers of "
        "patients and of unfamiliar ones. The dataset is read afresh each time"
    ),
    "other": Disclosure(
        "Whatever these installed analyses send: {analyses}", "Whatever these analyses ask for: {analyses}."
    ),
    "census": Disclosure(  # every run needs one
        "Class names, counts, a rounded range of any number to predict, the usual size of any volumes, and a digest of "
        "the dataset",
        "Each site's names of classes and groups, its number of patients, and of examples in each class and split, "
        "and its data's fingerprint.",
        is_exempt=True,
    ),
    "keys": Disclosure(is_exempt=True),  # the keys and shares of secure aggregation, which hold no data
    "results": Disclosure(is_exempt=True),  # only an acknowledgement leaves
    "thumbnails": Disclosure(  # the policy's `thumbnails` governs them
        "Thumbnails of real images would leave, as the policy allows",
        "Pictures of real images, from the sites that allow them.",
        is_exempt=True,
    ),
    "names": Disclosure(),  # no task has this kind: a site's people send them with `fedcore site release`
}
STRICT_CENSUS = DISCLOSURES["census"]._replace(  # with `secureAggregation: true`
    in_approval="Class names, counts by split, a rounded range of any number to predict, and the usual size of any "
    "volumes",
    in_report="Each site's names of classes and groups, the size of each split, and its patients in training.",
)
EXEMPT = tuple(kind for kind, disclosure in DISCLOSURES.items() if disclosure.is_exempt)
REVEALING = tuple(kind for kind, disclosure in DISCLOSURES.items() if disclosure.is_revealing)
# The kinds that an Experiment asks for and a policy can name.
Work = Literal[
    "train",
    "evaluate",
    "monitor",
    "shortcuts",
    "patches",
    "labels",
    "clusters",
    "concepts",
    "provenance",
    "reference",
    "drift",
    "other",
]
CONSENTED_TO: dict[Consent, str] = {"updates": "single updates", "gradients": "gradients on a few examples"}
QUERY_ABOUT = "fedcore.dev/query-about"  # an annotation: the run is only a query about the run that it names
COMPARES = "fedcore.dev/compares"  # an annotation: the run is only a paired test of the two runs that it names


class RefusalError(FedcoreError):
    """A site's policy or its owner does not allow what a task asks for."""


def lack_of_consent(consent: Consent, run: str) -> str:
    """The message with which a site refuses for want of consent. It names both ways to give it."""
    return (
        f'Its owner has not consented to {CONSENTED_TO[consent]}. They can give "fedcore site approve site.yaml {run} '
        f'--consent {consent}", or add {consent} to policy.consent and restart the site. Then resume the run.'
    )


def models_in(value: BaseModel) -> Iterator[str]:
    """The names of the models that a task would run. Each of its parts declares its own, as `models_used`."""
    yield from getattr(value, "models_used", ())
    for _, part in value:
        if isinstance(part, BaseModel):
            yield from models_in(part)


class Ask(NamedTuple):
    """What an Experiment asks of a site for one kind of work."""

    models: list[str]
    noise: float = 0  # the noise multiplier
    is_optional: bool = False  # does the run go on without it, if a site declines?


def experiment_in(proposal: Proposal) -> Experiment:
    try:
        return Experiment.model_validate_json(proposal.experiment)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise FedcoreError(f"This site's fedcore cannot read {where:.100} in the Experiment. Upgrade it.") from None


def queried_run(proposal: Proposal) -> str | None:
    """The earlier run that this one queries, or None for an ordinary run."""
    return (experiment_in(proposal).metadata.annotations or {}).get(QUERY_ABOUT)


def asks_of(spec: Spec) -> dict[Work, Ask]:
    """The kinds of work that an Experiment needs, apart from the exempt ones."""
    model, privacy = [spec.model.name], spec.privacy
    if spec.drift:
        return {"drift": Ask(model)}
    asks: dict[Work, Ask] = {"train": Ask(model, privacy.noise_multiplier)} if spec.train else {}
    asks["evaluate"] = Ask(model)
    if spec.monitor or (spec.evaluation.baselines and spec.task != "segmentation"):
        asks["monitor"] = Ask(model)
    if spec.shortcuts:
        asks["shortcuts"] = Ask(model)
    if spec.seeks_regions:
        asks["patches"] = Ask([*model, PATCH_MODEL])
    if spec.label_errors:
        asks["labels"] = Ask([PATCH_MODEL])
    if concepts := spec.concepts:
        noise = privacy.noise_multiplier and (privacy.cluster_noise_multiplier or privacy.noise_multiplier)
        asks["clusters"], asks["concepts"] = Ask(concepts.models_used, noise), Ask([*model, *concepts.models_used])
    if spec.provenance:
        asks["provenance"] = Ask(model)
    if spec.makes_drift_reference:
        asks["reference"] = Ask(model, is_optional=True)
    if spec.analyses:
        asks["other"] = Ask(model)
    return asks


def reasons_for_single_updates(spec: Spec) -> Iterator[str]:
    """Why an Experiment cannot run without the sites' single updates, whichever sites take part."""
    if spec.privacy.secure_aggregation is False and (spec.train or spec.sums_embeddings):
        yield "privacy.secureAggregation is false"
    for field, need in needs_of_single_updates(spec):
        yield f"{field} {need}"

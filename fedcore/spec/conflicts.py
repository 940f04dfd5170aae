"""What an Experiment cannot have together with its privacy settings, and why."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedcore.spec.sections import ConflictError
from fedcore.spec.train import Needs

if TYPE_CHECKING:
    from fedcore.spec.experiment import Spec


def privacy_conflicts(spec: "Spec", needs: Needs | None = None) -> Iterator[ConflictError]:
    """The settings that secure aggregation or differential privacy rules out.

    `needs` are the strategy's. By default they are those that are known without importing it.
    """
    if needs is None:
        needs = spec.train.built_in_needs if spec.train else Needs()
    if spec.privacy.secure_aggregation:
        for field, why in _unfit_for_secure_aggregation(spec, needs):
            yield ConflictError(field, f"{why}, which privacy.secureAggregation hides. Remove one of the two.")
    if spec.privacy.noise_multiplier:
        for field, why in _unfit_for_noise(spec, needs):
            yield ConflictError(field, f"{why}. Remove it, or set privacy.noiseMultiplier to 0.")


def needs_of_single_updates(spec: "Spec", needs: Needs | None = None) -> Iterator[tuple[str, str]]:
    """The fields that cannot work on a secure sum of updates, each with the reason."""
    if (train := spec.train) and "single updates" in (train.needs if needs is None else needs):
        yield "train.strategy", f"is {train.strategy}, and needs each site's own update"
    if train and train.personalize != "none":
        yield "train.personalize", "sends the hub each site's own layers"
    if train and train.compression:
        yield "train.compression", "needs each site's own update to expand"
    if spec.evaluation.baselines:
        yield "evaluation.baselines", "needs the updates of a site that trains alone"
    if spec.evaluation.leave_one_site_out:
        yield (
            "evaluation.leaveOneSiteOut",
            "shows each site's own update, as the difference of sums with and without it",
        )


def _unfit_for_secure_aggregation(spec: "Spec", needs: Needs) -> Iterator[tuple[str, str]]:
    train = spec.train
    yield from needs_of_single_updates(spec, needs)
    if len(set(spec.evaluation.held_out_sites or ())) == 1:
        yield "evaluation.heldOutSites", "names one site, and so needs that site's own figures"
    if spec.monitor and spec.monitor.site_weight:
        yield "monitor.siteWeight", "needs each site's own faithfulness"
    if spec.provenance and spec.provenance.keep_rounds > 1:
        yield "provenance.keepRounds", "keeps each site's own updates"
    if spec.provenance and train and "server optimiser" in needs:
        yield "provenance", f"follows {train.strategy}'s momentum through each site's own updates"


def _unfit_for_noise(spec: "Spec", needs: Needs) -> Iterator[tuple[str, str]]:
    train, concepts = spec.train, spec.concepts
    if not (train or concepts):
        yield "privacy", "adds noise to training and to concept discovery, and this has neither"
    for name in spec.evaluation.retrainings:
        yield f"evaluation.{name}", "would spend the sites' privacy again for each model that it trains"
    if concepts and concepts.per_class == "auto":
        yield "concepts.perClass", "is auto, which would spend the sites' privacy again for each number that it tries"
    if concepts and concepts.dictionary:
        yield "concepts.dictionary", "looks for new concepts in shifts that are smaller than the noise"
    if train and train.personalize == "batchnorm":
        yield "train.personalize", "keeps BatchNorm's statistics, which noise freezes"
    if train and spec.privacy.level == "record" and train.class_weights:
        yield "train.classWeights", "lets one example change the weight of all the others"
    if train and spec.privacy.level == "record" and train.logit_adjustment:
        yield "train.logitAdjustment", "lets one example change the loss of all the others"
    if train and spec.privacy.level == "record" and train.has_own_trainer:
        yield "train.trainer", "takes its own steps, and DP-SGD must sample, clip and add noise in every step"
    for field in ("transform", "criterion") if train and spec.privacy.level == "record" else ():
        if getattr(train, field):
            yield (
                f"train.{field}",
                "could carry one patient's data into another's gradient, where no clipping bounds it",
            )
    if train and "exact updates" in needs:
        yield "train.strategy", f"is {train.strategy}, which needs updates without clipping or noise"
    if train and spec.privacy.level == "site" and needs & {"single updates", "asynchrony"}:
        yield "train.strategy", f'is {train.strategy}, and "level: site" needs the plain sum of a round\'s updates'
    if train and spec.privacy.level == "site" and train.personalize != "none":
        yield "train.personalize", 'sends the hub each site\'s own layers, which "level: site" is meant to hide'
    if train and spec.privacy.level == "site" and train.compression:
        yield "train.compression", 'could carry an update past the bound that "level: site" rests on'

"""An Experiment's privacy across its analyses: whether its sums can be secure, and what its noise spends."""

import re
from collections.abc import Mapping

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.concepts import dp_kmeans
from fedcore.analyses.training.history import History, repeats_of, spends_at_most, spends_of
from fedcore.bus.journal import Participation
from fedcore.privacy.accountant import epsilon_of
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import PrivacySpec, Spend, check_fit_for_a_secure_sum

FORECAST_SIZES = 8  # the forecast looks at so many of the smallest sites' sizes, as small sites spend most
NOISY_CLUSTERING = re.compile(r"(concepts\.noisy-kmeans\.\d+\.assign)(\.again-\d+)?")  # a step, and its later tries
Spent = dict[str, list[Spend]]  # by site


def check_enough_sites(census: Census, spec: Spec) -> None:
    """Checks that each group of sites is large enough for secure aggregation, before the run and not at its end."""
    participation, trainers = spec.participation, census.sites_with("train")
    groups = {
        "take part": list(census.sites) if spec.concepts or spec.provenance or not spec.train else [],
        "train in a round": trainers[: participation.sample_size(len(trainers))] if spec.train else [],
        "validate": census.sites_with_any("val")[: participation.validators] if spec.train or spec.monitor else [],
        "fit the decision rule": census.sites_with_any("val") if spec.evaluation.fitted else [],
        "test": census.sites_with_any("test"),
        "be held out": census.held_out,
    }
    for doing, sites in groups.items():
        if sites and spec.privacy.secure_aggregation:
            check_fit_for_a_secure_sum(sites, spec.privacy, doing)


async def forecast(fed: Federation, census: Census, spec: Spec) -> None:
    """Announces the ε that the run will spend, so that one that is too large is seen before it is spent."""
    if (privacy := spec.privacy).noise_multiplier:
        sizes = sorted({held.training_units for held in census.sites.values()} - {0})[:FORECAST_SIZES]
        epsilon = await fed.compute_with_torch("epsilon", float, _largest_epsilon, spec, sizes)  # Opacus needs torch
        fed.set_status_line(
            f"The run will spend about ε = {epsilon:,.2f} at δ = {privacy.delta:g}, for one {unit_of(census, privacy)}."
        )


def unit_of(census: Census, privacy: PrivacySpec) -> str:
    """The unit of privacy: "site", "patient", or "record" where no patient has several training examples."""
    has_patients = any(held.trained_patients for held in census.sites.values())
    return "patient" if privacy.level == "record" and has_patients else privacy.level


def at_most(spec: Spec, patients: int) -> list[Spend]:
    """The most that the run can spend at a site with so many training patients."""
    train = spec.train
    on_training = spends_at_most(patients, train, spec.privacy, spec.earlier_rounds) if train and patients else []
    return [*on_training, *_on_clusters(spec)]


def spent(
    census: Census,
    spec: Spec,
    history: History | None,
    earlier: Spent | None,
    steps: Mapping[str, Participation] | None = None,
) -> Spent:
    """Each site's spending, with that of an `earlier` run on the starting model, and that of repeated `steps`."""
    found = {site: list(spends) for site, spends in (earlier or {}).items()}
    for site, held in census.sites.items() if spec.privacy.noise_multiplier else ():
        own = found.setdefault(site, [])
        if spec.train and history and site in census.sites_with("train"):
            after = history.earlier_rounds if earlier else 0
            own += spends_of(site, held.training_units, spec.train, spec.privacy, history, after)
        again = _repeats_of_clustering(site, steps or {})
        own += [spend.model_copy(update={"steps": spend.steps + again}) for spend in _on_clusters(spec)]
    return found


def _repeats_of_clustering(site: str, steps: Mapping[str, Participation]) -> int:
    """The site's repeated replies to noisy k-means. Each try of a step counts those of all the tries before it."""
    repeats: dict[str, int] = {}
    for key, participation in steps.items():
        if step := NOISY_CLUSTERING.fullmatch(key):
            repeats[step[1]] = max(repeats.get(step[1], 0), repeats_of(site, participation))
    return sum(repeats.values())


def _largest_epsilon(spec: Spec, sizes: list[int]) -> float:
    return max(epsilon_of(at_most(spec, size), spec.privacy.delta) for size in sizes)


def _on_clusters(spec: Spec) -> list[Spend]:
    return [dp_kmeans.spend_of(spec.concepts, spec.privacy)] if spec.concepts else []

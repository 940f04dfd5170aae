"""Decides from the census which sums go through secure aggregation, and asks for consent where some cannot."""

from collections.abc import Iterator

from fedcore.analyses.census.tasks import RequireConsent
from fedcore.analyses.census.workflow import NO_CONSENT, Census
from fedcore.protocol.disclosures import reasons_for_single_updates
from fedcore.protocol.federation import Federation, Protection
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import MAX_SECAGG_SITES

# Each of two sites can work out the other's update from their sum. So with fewer sites than this, updates are masked
# only if some site has not consented to send its own unmasked.
MIN_SITES_MASKED_DESPITE_CONSENT = 3


async def protected(fed: Federation, census: Census, spec: Spec, is_undo: bool) -> Census:
    """The census with the run's protection, and without the sites whose consent it needs and does not have."""
    if spec.privacy.secure_aggregation:
        return census.model_copy(update={"protection": Protection.asked_by(spec)})
    for_embeddings = next(_reasons_for_unmasked_embeddings(census, spec), None)
    for_training = next(_reasons_for_unmasked_updates(census, spec, is_undo), None)
    if for_embeddings:
        census = await _with_consent(fed.among(census.sites), census, for_embeddings)
    elif for_training:
        census = await _with_consent(fed.among(census.sites_with("train")), census, for_training)

    masks_totals = not (for_embeddings or _is_unmasked(census, spec))
    keeps_ledger = bool(spec.provenance) and not census.without_consent("updates", census.sites_with("train"))
    masks_updates = masks_totals and not (for_training or keeps_ledger)
    needs_consent = bool((spec.train and not masks_updates) or (spec.sums_embeddings and not masks_totals))
    protection = Protection(masks_totals=masks_totals, masks_updates=masks_updates, needs_consent=needs_consent)
    return census.model_copy(update={"protection": protection})


def _is_unmasked(census: Census, spec: Spec) -> bool:
    """Whether the run does without secure aggregation altogether.

    It does if the Experiment turns it off, or there is one site. If all sites consent, it also does where they are too
    few for masks to hide anything, or where the secure sum's threshold would be above the run's quorum.
    """
    sites, participation = len(census.sites), spec.participation
    if spec.privacy.secure_aggregation is False or sites == 1:
        return True
    raises_quorum = (participation.quorum or sites) < spec.privacy.threshold_among(sites)
    all_consent = not census.without_consent("updates", census.sites)
    return all_consent and (sites < MIN_SITES_MASKED_DESPITE_CONSENT or raises_quorum)


def _reasons_for_unmasked_updates(census: Census, spec: Spec, is_undo: bool) -> Iterator[str]:
    """Why the updates cannot go through a secure sum, each with what the submitter can do about it."""
    if spec.train is None:
        return
    for reason in reasons_for_single_updates(spec):
        yield f"The run needs them, as {reason}. Or submit it without that setting."
    if is_undo:
        yield "An undo needs them, to carry each site's part in the model on."
    trainers = census.sites_with("train")
    sampled = spec.participation.sample_size(len(trainers))
    if sampled > MAX_SECAGG_SITES:
        advice = "Or submit it with a lower participation.fraction."
        yield f"The run needs them, as a secure sum takes up to {MAX_SECAGG_SITES} sites, not {sampled}. {advice}"
    if min(sampled, _count_allowing(census, trainers, "train")) < spec.privacy.threshold_among(sampled):
        advice = "a higher participation.fraction" if sampled < len(trainers) else "more sites that train"
        yield f"The run needs them, as too few sites train in a round for a secure sum. Or submit it with {advice}."


def _reasons_for_unmasked_embeddings(census: Census, spec: Spec) -> Iterator[str]:
    """Why the sums of clusters, CAVs and other embeddings cannot be masked. Unmasked, they count as single updates."""
    if not spec.sums_embeddings:
        return
    sites = list(census.sites)
    subject = "Concepts" if spec.concepts else "Shortcuts" if spec.seeks_regions else "Label errors"
    allowing = min(_count_allowing(census, sites, work) for work in ("clusters", "concepts", "patches", "labels"))
    if spec.privacy.secure_aggregation is False:
        yield "The run needs them, as privacy.secureAggregation is false. Or submit it without that setting."
    if len(sites) > MAX_SECAGG_SITES:
        advice = "Or submit it with some sites under participation.exclude."
        yield f"{subject} need them, as a secure sum takes up to {MAX_SECAGG_SITES} sites. {advice}"
    if allowing < spec.privacy.threshold_among(len(sites)):
        yield f"{subject} need them, as too few sites take part for a secure sum. Or submit the run with more sites."


def _count_allowing(census: Census, sites: list[str], work: str) -> int:
    """How many of the sites have a policy that allows this kind of work."""
    return sum(census.sites[site].declines(work) is None for site in sites)


async def _with_consent(fed: Federation, census: Census, reason: str) -> Census:
    """Asks the sites for consent to single updates, and leaves those that refuse out of the run.

    The round fails unless a quorum of its sites consents.
    """
    if not (lacking := census.without_consent("updates", fed.sites)):
        return census
    fed.announce("Asking for consent")
    agreed = await fed.collect("consent", RequireConsent(reason=reason))
    sites, refused = dict(census.sites), dict(census.refused)
    for site in lacking:
        if site in agreed:
            sites[site] = sites[site].model_copy(update={"consents": [*sites[site].consents, "updates"]})
        else:
            refused[site] = NO_CONSENT
            del sites[site]
    held_out = [site for site in census.held_out if site in sites]
    return census.model_copy(update={"sites": sites, "refused": refused, "held_out": held_out})

"""The description of a proposed run that a site's owner reads before approving it: who asks, and what would leave."""

from collections.abc import Callable, Collection, Iterator

from fedcore.bus.messages import Proposal
from fedcore.core.errors import FedcoreError, listing
from fedcore.core.own_code import reference_in, without_digest
from fedcore.data.manifest import Progress
from fedcore.data.scanning import scan
from fedcore.data.small_groups import without_groups_below
from fedcore.protocol.disclosures import (
    DISCLOSURES,
    STRICT_CENSUS,
    asks_of,
    experiment_in,
    queried_run,
    reasons_for_single_updates,
)
from fedcore.site import preflight
from fedcore.site.config import SiteFile
from fedcore.spec.experiment import Spec
from fedcore.spec.privacy import Consent
from fedcore.spec.sweep import runs_listed_in, settings_in_words, siblings_of


def submitter_of(proposal: Proposal) -> str:
    if signer := proposal.signer:
        return f"{signer.name}, whose key has the fingerprint {signer.fingerprint}"
    return "nobody who can be identified: it has no valid signature"


def described(
    site: SiteFile,
    proposal: Proposal,
    consents: Collection[Consent],
    progress: Progress,
    consent_by: str = "--consent {}",
) -> Iterator[tuple[str, str]]:
    """Yields (title, line) pairs. `consents` are those that the owner is about to give, and `consent_by` says how."""
    experiment = experiment_in(proposal)
    yield "Experiment", f"{experiment.metadata.name} (run {proposal.run})"
    yield "Submitted by", submitter_of(proposal)
    if about := (experiment.metadata.annotations or {}).get("description"):
        yield "They say", about[:1000]
    if earlier := queried_run(proposal):
        yield "Would leave", f"Only one number for each input, on this site's part in the model of run {earlier:.64}"
        return
    lines = list(_of_spec(site, experiment.spec, bool(proposal.upload), consents, consent_by))
    yield from lines
    if siblings := siblings_of(experiment):
        yield "A sweep", f"Your decision holds for all {len(siblings) + 1} runs, each of which sends as much again"
        for name, settings in runs_listed_in(experiment).items():
            yield "", f"{name}: {settings_in_words(settings)}"
        others = (
            line
            for one in siblings.values()
            for line in _of_spec(site, one.spec, bool(proposal.upload), consents, consent_by)
        )
        yield from (
            ("In some runs", f"{title or 'Would leave'}: {text}")
            for title, text in dict.fromkeys(others)
            if (title, text) not in lines
        )
    yield from _outlook(site, experiment.spec, progress)


def _of_spec(
    site: SiteFile, spec: Spec, has_upload: bool, consents: Collection[Consent], consent_by: str
) -> Iterator[tuple[str, str]]:
    policy, asks = site.policy, asks_of(spec)
    if earlier := spec.goes_on_from:
        yield "Goes on from", f"Run {earlier.run}, with its {earlier.trained} rounds and any state that it left here"
    yield "Data", spec.dataset + (f", only the classes {listing(spec.classes, 20)}" if spec.classes else "")
    models = list(dict.fromkeys(model for ask in asks.values() for model in ask.models))
    yield "Models", ", ".join(models) + (", with weights of their own" if has_upload else "")
    if (train := spec.train) and (train.strategy != "fedavg" or train.has_own_trainer):
        yield (
            "Trains with",
            f"The strategy {train.strategy}, and the trainer {without_digest(train.trainer or 'default')}",
        )
    for name, role in spec.own_parts:
        if role != "trainer":
            yield f"Their {role}", without_digest(name)
    for file, digest in dict.fromkeys((one.file, one.digest) for one in map(reference_in, spec.own_code) if one):
        yield "Runs the file", f"{file}, whose SHA-256 is {digest}"
    if spec.drift:
        times = f"{spec.drift.checks} times" if spec.drift.checks else "until the run is cancelled or refused"
        yield "Schedule", f"A check for drift every {spec.drift.every}, {times}"
        yield "Would leave", DISCLOSURES["drift"].in_approval
        return
    yield "Would leave", (STRICT_CENSUS if spec.privacy.secure_aggregation else DISCLOSURES["census"]).in_approval
    rounds, analyses = spec.train and spec.train.rounds - spec.earlier_rounds, ", ".join(spec.analyses or ())
    for work, ask in asks.items():
        what = DISCLOSURES[work].in_approval.format(rounds=rounds, analyses=analyses, queries=policy.most_queries)
        hidden = "patient" if spec.privacy.level == "record" else "site"
        yield "", what + (f". With noise that hides one {hidden}" if ask.noise else "")
    if folds := spec.evaluation.folds:
        yield "", f"Training and testing are repeated in {folds} folds, in which every example trains and is tested"
    if spec.evaluation.leave_one_site_out:
        yield "", "Training is repeated without each site in turn, and then tested on all of that site's examples"
    if groups := _groups(site, spec):
        yield "Groups", groups
    has_pictures = spec.monitor or spec.shortcuts or spec.concepts or spec.task == "segmentation"
    if policy.thumbnails and (has_pictures or not spec.task):  # the data may yet make it a segmentation
        condition = "" if has_pictures else ", if the task is segmentation"
        yield "Pictures", DISCLOSURES["thumbnails"].in_approval + condition
    else:
        yield "Pictures", "None would leave"
    consents = {*consents, *policy.consent}
    yield "The hub sees", _seen_by_the_hub(spec, "updates" in consents)
    for consent, title, uses in [
        ("updates", "Single updates", _uses_of_updates(spec)),
        ("gradients", "Gradients", _uses_of_gradients(spec)),
    ]:
        if uses:
            how = "in the policy" if consent in policy.consent else "with this approval"
            given = (
                f"Consent is given {how}" if consent in consents else f"None leave without {consent_by.format(consent)}"
            )
            yield title, f"{given}. {uses}"


def consents_used(proposal: Proposal) -> list[Consent]:
    """The consents that the run, or another of its sweep, could make use of."""
    experiment = experiment_in(proposal)
    specs = [one.spec for one in (experiment, *siblings_of(experiment).values())]
    uses: dict[Consent, Callable[[Spec], str | None]] = {"updates": _uses_of_updates, "gradients": _uses_of_gradients}
    return [] if queried_run(proposal) else [consent for consent, use in uses.items() if any(map(use, specs))]


def _groups(site: SiteFile, spec: Spec) -> str | None:
    if (asked := spec.evaluation.groups) == []:
        return None
    columns = listing(asked, 20) if asked else "any columns that the dataset file lists as groups"
    return (
        f"Of {columns}: the values that {site.policy.least_group} patients or more have, or a rounded range of the "
        "numbers, and each group's counts of examples and of right answers"
    )


def _seen_by_the_hub(spec: Spec, has_consent: bool) -> str:
    if spec.privacy.secure_aggregation:
        return "Only sums over several sites"
    if not (spec.train or spec.sums_embeddings):
        return "This site's own counts and scores"
    if has_consent:
        return "This site's own replies, updates included"
    return "This site's own counts and scores. Updates, embeddings and activations only as sums over several sites"


def _uses_of_updates(spec: Spec) -> str | None:
    if spec.privacy.secure_aggregation or not (spec.train or spec.sums_embeddings):
        return None
    if reasons := list(reasons_for_single_updates(spec)):
        return f"The site cannot take part without them, as {reasons[0]}"
    needs = "The run needs them only if a sum would have one site or more than 256"
    if spec.provenance:
        return f"{needs}, or if it is an undo. If all sites consent, the hub and the submitter keep them, for tracing"
    return needs


def _uses_of_gradients(spec: Spec) -> str | None:
    if not spec.provenance or spec.privacy.noise_multiplier:
        return None
    return (
        f"They trace mistakes and concepts to sites. Each rests on about {spec.provenance.sample_size} examples or "
        "fewer, and can show the hub and the other sites which patients those are. The run goes on without them"
    )


def _outlook(site: SiteFile, spec: Spec, progress: Progress) -> Iterator[tuple[str, str]]:
    """Yields what the run would do to the privacy budget, and any reason for which the site would refuse it."""
    site.use_its_models()
    settings = site.settings()
    is_offline = site.models is not None  # nothing may be downloaded for a run that is not approved yet
    troubles = [str(error) for _, error in preflight.objections(settings, spec, loads_weights=is_offline)]
    try:
        if spec.privacy.noise_multiplier and spec.dataset in site.datasets:
            found = scan(settings.dataset(spec.dataset), spec.classes, progress, task=spec.task)
            manifest = without_groups_below(found, site.policy.least_group)
            if epsilons := preflight.forecast(settings, spec, manifest):
                yield "Privacy", f"The dataset's ε would go from {epsilons[0]:,.2f} to at most {epsilons[1]:,.2f}"
            preflight.check_budget(settings, spec, manifest)
    except FedcoreError as error:
        troubles.append(str(error))
    yield from (("It would refuse", trouble) for trouble in dict.fromkeys(troubles))

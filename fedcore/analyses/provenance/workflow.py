"""The hub's side of provenance: after training, traces the model's mistakes, concepts and shortcuts to the sites."""

from pydantic import Field

from fedcore.analyses.base import RunContext
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.confounding.statistics import Contrast
from fedcore.analyses.label_errors.result import LabelErrors
from fedcore.analyses.provenance.cues import trace_cues
from fedcore.analyses.provenance.label_noise import LabelNoiseResult, Suspect, find_label_noise
from fedcore.analyses.provenance.rankings import Ranking
from fedcore.analyses.provenance.shortcuts import Power, Shortcut, find_shortcuts, power_of_counts
from fedcore.analyses.provenance.site_scores import Attributor
from fedcore.analyses.shortcuts.workflow import Search, searchers
from fedcore.core.errors import by_reason, listing
from fedcore.core.values import Value
from fedcore.models.contributions import Contributions, RunContributions
from fedcore.protocol.federation import Federation
from fedcore.spec.experiment import Spec


class KeptAt(Value):
    run: str
    sites: list[str]


class Provenance(Value):
    whole_run: Contributions  # summed up to the best round
    rounds: list[tuple[int, Contributions]]
    inquiry: LabelNoiseResult
    taught: dict[str, Ranking]  # by concept
    taught_cues: dict[str, Ranking] = Field(default_factory=dict)  # by their ids in the search for shortcuts
    shortcuts: list[Shortcut]
    shortcut_power: Power | None = None  # where concepts were judged by their counts
    kept_at: KeptAt | None = None  # under secure aggregation, where the sites keep their own contributions
    not_traced: list[str] = Field(default_factory=list)  # sentences on what was left out, and why
    labels_untested: bool = False  # were suspects set aside, as the sites' cameras could explain them?


async def trace_run(fed: Federation, context: RunContext, tracked: RunContributions) -> Provenance:
    census, model, spec = context.census, context.model.unfitted(), context.spec
    assert spec.provenance
    whole_run, rounds, kept_at = tracked
    consenting, not_traced = _sources_of_gradients(fed, census, tracked, spec)
    attributor = Attributor(model, whole_run, spec.provenance.sample_size, kept_at, consenting, not not_traced)
    inquiry = await find_label_noise(fed.among(census.sites_with("val")), attributor, _known_suspects(context))
    taught, shortcuts = dict[str, Ranking](), list[Shortcut]()
    if findings := context.get(Findings):
        taught, shortcuts = await find_shortcuts(fed, attributor, census, findings, spec)
    search = None if context.repairing else context.get(Search)  # a repair's rounds did not teach its cues
    taught_cues = await trace_cues(searchers(fed, context), attributor, search, spec) if search else {}
    not_traced += [
        f"A site's part in the model is missing from the rankings. {line}" for line in by_reason(attributor.unanswered)
    ]
    return Provenance(
        whole_run=whole_run,
        rounds=rounds,
        inquiry=inquiry,
        taught=taught,
        taught_cues=taught_cues,
        shortcuts=[] if spec.seeks_regions else shortcuts,  # that search tests the concepts by intervention
        shortcut_power=power_of_counts(findings, census, spec) if findings and not spec.seeks_regions else None,
        kept_at=KeptAt(run=fed.run_id, sites=kept_at) if kept_at else None,
        not_traced=not_traced,
    )


def _known_suspects(context: RunContext) -> list[Suspect] | None:
    if (labels := context.get(LabelErrors)) is None:
        return None
    named = labels.comparison.suspects if labels.comparison else []
    return [Suspect(site=one.site, truth=one.truth, label=one.label, p=one.p) for one in named]


def allowing_for_cameras(found: Provenance, contrast: Contrast, has_one_class: bool) -> Provenance:
    """Names no suspect where the sites' images look different, as the test for one assumes that they do not.

    Wrong labels make a class look different too, so the classes that are said to hold them are left out of that check.
    """
    labels = [one.label for one in found.inquiry.suspects]
    strata = labels if has_one_class else [*(label // 2 for label in labels), -1]  # a label has two outcomes
    if not (labels and contrast.without(strata).differences()):
        return found
    inquiry = found.inquiry.model_copy(update={"suspects": []})
    return found.model_copy(update={"inquiry": inquiry, "labels_untested": True})


def _sources_of_gradients(
    fed: Federation, census: Census, tracked: RunContributions, spec: Spec
) -> tuple[list[str], list[str]]:
    """The sites that may be asked for gradients on a few examples, and the reason if that is not all of them."""
    untraced = f"{'Mistakes and concepts' if spec.concepts else 'Mistakes'} were not traced to sites"
    if spec.train and not (tracked.kept_at or tracked.whole_run.sites):
        lacking = listing(census.without_consent("updates", census.sites_with("train")))
        why = f"With {spec.train.strategy} that takes single updates, to which {lacking} did not consent."
        return [], [f"Nothing was traced to sites, and no prediction can be. {why}"]
    if spec.privacy.noise_multiplier:
        return [], [f"{untraced}. That takes gradients on a few examples, and with noise on none leaves a site."]
    involved = list(census.sites) if spec.concepts else census.sites_with("val")
    consenting = sorted(set(involved) - set(refusing := census.without_consent("gradients", involved)))
    if not refusing:
        return consenting, []
    why = f"{listing(refusing)} did not consent to gradients on a few examples."
    if not (fed.among(consenting).can_mask if fed.protection.is_strict else consenting):
        return [], [f"{untraced}, as {why}"]
    return consenting, [f"Tracing rests on the examples of {listing(consenting)} alone, as {why}"]

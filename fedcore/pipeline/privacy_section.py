"""Privacy in summary.json and in the report: secure aggregation, ε, and whatever a run released outside it."""

from collections.abc import Iterator

from fedcore.core.values import Json
from fedcore.pipeline.privacy_budget import unit_of
from fedcore.pipeline.results import Results
from fedcore.privacy.accountant import epsilon_of, merged
from fedcore.protocol.disclosures import DISCLOSURES, STRICT_CENSUS
from fedcore.report.section import Finding, ReportSection

WEAK_EPSILON = 20
LONE_PATIENT = "patient who has one example"


def of_privacy(results: Results) -> Json:
    """The `privacy` part of summary.json."""
    privacy = results.experiment.spec.privacy
    about = _of_masks(results) | {"epsilon": None, "delta": None}
    if not privacy.noise_multiplier:
        return about
    by_site: Json = {
        site: {
            "epsilon": epsilon_of(spends, privacy.delta),
            "spent": [spend.model_dump(by_alias=True) for spend in merged(spends)],
        }
        for site, spends in results.spent.items()
    }
    return about | {
        "epsilon": max((own["epsilon"] for own in by_site.values()), default=0.0),
        "delta": privacy.delta,
        "level": privacy.level,
        "unit": _unit(results),
        "bySite": by_site,
        "outsideBudget": [{"kind": kind, "what": what} for kind, what in _outside_the_budget(results)],
    }


def warnings(results: Results) -> Iterator[str]:
    if _unit(results) == LONE_PATIENT:
        yield "The earlier run's noise hid single examples, so ε does not hold for a patient who has several."


def _unit(results: Results) -> str:
    """The unit for which ε holds. After an undo it must hold in the earlier run too."""
    unit = unit_of(results.census, results.experiment.spec.privacy)
    return LONE_PATIENT if unit == "patient" and results.undone and results.undone.hid_single_examples else unit


def _of_masks(results: Results) -> Json:
    """Says what was masked. `secureSums` names the masked kinds of work, in a run that also has figures by site."""
    spec = results.experiment.spec
    protection = results.census.protection_of(spec)
    if results.census.protection is None and spec.privacy.secure_aggregation is None:  # a run that has only begun
        return {"secureAggregation": False, "secureSums": []}
    if protection.is_strict or not protection.masks_totals:
        return {"secureAggregation": protection.is_strict}
    kinds = ["train"] if spec.train and protection.masks_updates else []
    kinds += ["clusters", "concepts"] if spec.concepts else []
    return {"secureAggregation": bool(kinds) and protection.masks_updates, "secureSums": kinds}


def _outside_the_budget(results: Results) -> Iterator[tuple[str, str]]:
    """What the run released without noise, by the kinds of work that the sites' policies and audit logs use."""
    spec, findings, monitored = results.experiment.spec, results.findings, results.monitored
    protection = results.census.protection_of(spec)
    is_older = results.census.protection is None  # the results of version 0.1, which released more beside its noise
    texts = {kind: disclosure.in_report for kind, disclosure in DISCLOSURES.items()}
    span = " A rounded range of the validation and test values." * (results.census.task == "regression")
    yield "census", (STRICT_CENSUS.in_report if protection.is_strict else texts["census"]) + span
    checks = " Counts of the starting model's answers, on training examples too."
    measured = " Histograms of deep validation images' darkest and lightest values, which set the intensity scale."
    has_measured = any(key.startswith("intensity.") for key in results.steps)
    yield "evaluate", texts["evaluate"] + checks * bool(spec.model.weights or not spec.train) + measured * has_measured
    if spec.privacy.level == "site":
        if spec.train and not protection.masks_updates:
            yield "train", texts["train"]
        if findings and not protection.masks_totals:
            yield "clusters", texts["clusters"]
    if results.reference:
        yield "reference", texts["reference"]
    if monitored:
        yield "monitor", texts["monitor"]
    if results.search:
        yield "shortcuts", texts["shortcuts"]
    if results.search and spec.seeks_regions:
        yield "patches", texts["patches"]
    if results.label_errors:
        yield "labels", texts["labels"]
    if findings:
        images = "Most rest on training images" if is_older else "They rest on validation and test images"
        yield "concepts", texts["concepts"].format(images=images)
    if results.provenance:
        what = texts["provenance"]
        if is_older:
            what = "Gradients on a few examples for each mistake, concept and shortcut, training images among them"
        updates = ", and each site's part in the model before the noise" if spec.privacy.level == "site" else ""
        yield "provenance", f"{what}{updates}."
    if results.analyses:
        yield "other", texts["other"].format(analyses=", ".join(results.analyses))
    has_galleries = findings and any(concept.gallery for concept in findings.concepts)
    has_edits = results.search and results.search.has_pictures
    if has_galleries or has_edits or results.overlays.by_site or (monitored and monitored.strips):
        yield "thumbnails", texts["thumbnails"]


def unit_in(privacy: Json) -> str:
    """A summary's unit of privacy. The summaries of fedcore 0.1.0 name none, and its noise hid single examples."""
    return privacy.get("unit") or privacy["level"]


def _findings(run: Json) -> Iterator[Finding]:
    privacy = run["privacy"]
    if (epsilon := privacy["epsilon"]) is not None:
        whom = {"record": "training example", "site": "site"}.get(unit := unit_in(privacy), f"training {unit}")
        verdict = ", which is so large that it guarantees next to nothing" * (epsilon > WEAK_EPSILON)
        where = "In the model" if run["train"] else "In the concepts' centroids"
        sentence = f"{where}, noise hides any one {whom} with ε = {epsilon:,.2f}{verdict}."
        yield Finding(f"{sentence} Counts and test figures have no noise.", "privacy", bool(verdict))
    if privacy["secureAggregation"]:
        yield Finding("The hub saw only the sums of the sites' updates, and no single one.", "privacy")


SECTION = ReportSection(
    "pipeline/privacy.html.jinja",
    position=110,
    findings_position=100,
    findings=_findings,
    links=lambda run: {"privacy": "Privacy"},
)

"""The check for site confounding in the report. A run of one site, or of an older version, has none."""

from collections.abc import Iterator

from fedcore.analyses.confounding.statistics import NOTABLE_BALANCED_ACCURACY
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.figures import FIGURES, examples_in
from fedcore.report.section import Finding, ReportSection, Rows

AUROC = FIGURES["auroc"]
IN_WORDS = {"redness": "colour", "blueness": "colour", "saturation": "colour", "border": "their borders"}


def findings(run: Json) -> Iterator[Finding]:
    if not (found := run.get("confounding")):
        return
    examples, by_class = examples_in(run), found["byClass"]
    if found.get("alwaysPresent"):  # there is nothing that the site could give away
        return
    if not found["flagged"]:
        yield _without_confounding(by_class, examples)
        return
    if found["inseparable"]:
        yield _finding(_inseparable(by_class), sorted({site for own in by_class.values() for site in _holders(own)}))
        return
    if found["looks"] != "alike" and (given := [name for name, own in by_class.items() if own["givenAway"]]):
        clearest = max(given, key=lambda name: by_class[name]["siteOnly"]["balancedAccuracy"])
        name = run["test"].get("positive") or clearest
        sentences = [_given_away(name, by_class, examples), _looks(found, examples), _within(name, run, examples)]
        yield _finding(" ".join(sentences), _extremes(by_class[name]))
    if lone := {name: _holders(own) for name, own in by_class.items() if own["atOneSite"]}:
        which = listing(name + "".join(f" ({site})" for site in sites) for name, sites in lone.items())
        yield _finding(
            f"Only one site has training {examples} of {which}. No method can tell such a class from the way in which "
            f"that site made those {examples}, so the test does not show that the model would find it elsewhere.",
            sorted({site for sites in lone.values() for site in sites}),
        )


def _finding(sentence: str, sites: list[str]) -> Finding:
    return Finding(sentence, "confounding", True, kind="site-confounding", sites=sites)


def _without_confounding(by_class: Json, examples: str) -> Finding:
    kind, untested = "site-confounding-not-found", "Whether the site gives away the label could not be tested"
    known = [own["siteOnly"] for own in by_class.values() if own["siteOnly"]["balancedAccuracy"] is not None]
    best = max((own["balancedAccuracy"] for own in known), default=0)
    if any(own["givenAway"] for own in by_class.values()):
        sentence = (
            f"Knowing only the site gives a balanced accuracy of up to {best:.0%}, but the check found nothing in the "
            f"{examples} by which a model could tell the sites apart. It would miss a small mark."
        )
    elif not known or best >= NOTABLE_BALANCED_ACCURACY:
        kind, sentence = "site-confounding-untested", f"{untested}: the sites have too few test patients."
    else:
        most = max(own["intervals"]["balancedAccuracy"][1] for own in known)
        sentence = (
            "The site was not shown to give away the label. The test rules out that knowing only the site gives a "
            f"balanced accuracy above {most:.0%}, where chance gives 50%."
        )
        if lacking := len(by_class) - len(known):
            sentence += f" It could not be made for {lacking} of the {len(by_class)} classes."
    return Finding(sentence, "confounding", kind=kind)


def _inseparable(by_class: Json) -> str:
    where = listing(f"{name} at {listing(sites, 3)}" for name, own in by_class.items() if (sites := _holders(own)))
    return (
        f"Site and label cannot be told apart, as no site has more than one class{where and f' ({where})'}. "
        "The test score is therefore no evidence that the model recognises the class and not the site, and no method "
        "can show that from these data. It takes a site that has several of the classes."
    )


def _given_away(name: str, by_class: Json, examples: str) -> str:
    own, others = by_class[name], sum(other["givenAway"] for other in by_class.values()) - 1
    which = f", most of all {name}" if len(by_class) > 2 and others else ""
    if (baseline := own["siteOnly"])["auroc"] is None:
        score = f"a balanced accuracy of {baseline['balancedAccuracy']:.0%}"
        return f"The site gives away the label{which}: knowing only the site gives {score} for {name}."
    low, high = _extremes(own)
    return (
        f"The site gives away the label{which}: knowing only the site gives an AUROC of {AUROC.of(baseline)} for "
        f"{name}, which is {own['shares'][low]:.0%} of the {examples} at {low} and {own['shares'][high]:.0%} at {high}."
    )


def _looks(found: Json, examples: str) -> str:
    if found["looks"] == "untested":
        return f"The sites share too few patients of any class to check whether their {examples} look alike."
    ways = list(dict.fromkeys(IN_WORDS.get(name, name) for name in found["differences"]))
    return f"A model can use that, as {examples} of one class differ between sites, most in {' and '.join(ways[:2])}."


def _within(name: str, run: Json, examples: str) -> str:
    """The sentences on the model's AUROC within a site, which recognising the site cannot raise."""
    within = run["confounding"]["byClass"][name]["withinSite"]
    if within["auroc"] is None:
        return f"No site has test {examples} with and without it, so the test score is no evidence that it does not."
    pooled = run["test"].get("byClass", {}).get(name, {})
    together = f", and {AUROC.of(pooled)} over all sites" if pooled.get("auroc") is not None else ""
    which = f" for {name}" if len(run["classes"]) > 2 else ""
    score = f"The model's AUROC{which} is {AUROC.with_interval(within)} within a site{together}."
    if within["intervals"]["auroc"][0] <= 0.5:
        return f"{score} Within a site that is not clearly better than chance, so the test score{which} is no evidence."
    return f"{score} Judge it by the figure within a site."


def _holders(own: Json) -> list[str]:
    """The sites that have a class."""
    return [site for site, share in (own["shares"] or {}).items() if share]


def _extremes(own: Json) -> list[str]:
    """The sites with the lowest and the highest share of a class."""
    return [pick(shares, key=shares.get) for pick in (min, max)] if (shares := own["shares"]) else []


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    header = ["class", "siteOnlyAuroc", "siteOnlyBalancedAccuracy", "withinSiteAuroc", "givenAway", "atOneSite"]
    rows = (
        [name, site["auroc"], site["balancedAccuracy"], own["withinSite"]["auroc"], own["givenAway"], own["atOneSite"]]
        for name, own in (run.get("confounding") or {}).get("byClass", {}).items()
        for site in [own["siteOnly"]]
    )
    yield "confounding", [header, *rows]


SECTION = ReportSection(
    "analyses/confounding/section.html.jinja",
    position=32,
    findings_position=0,
    findings=findings,
    tables=_tables,
    links=lambda run: {"confounding": "Site and label"} if run.get("confounding") else {},
)

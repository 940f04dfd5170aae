"""Label errors in the report."""

from collections.abc import Iterator

from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.section import Finding, ReportSection, Rows, rows_from

ANCHOR = "label-errors"
MANY = 0.15  # a list with a larger share of the examples calls for a word on hard cases


def suspicion(suspect: Json) -> str:
    site, truth, label = suspect["site"], suspect["class"], suspect["takenFor"]
    caveat = (
        "" if suspect["looksAlike"] else " Its images differ from the other sites', so unusual cases could do that too."
    )
    return (
        f"{site} seems to label {truth} as {label}: about {suspect['share']:.0%} of what it labels {label} looks like "
        f"{truth}, beyond what is usual at the other sites.{caveat} Check its labels."
    )


def _on_the_sites(found: Json) -> tuple[str, str]:
    """The kind and the sentence of the finding where no site is named."""
    untested = "Whether a site gives one class another's label could not be tested"
    if not (sites := found["bySite"]):
        return "labels-untested", f"{untested}: that needs each site's own counts, which secure aggregation hides."
    pairs, with_power = (sum(own[key] for own in sites.values()) for key in ("classPairs", "withPower"))
    if not with_power:
        why = (
            "it needs two sites" if len(sites) < 2 else "the sites have too few patients, or the classes look too alike"
        )
        return "labels-untested", f"{untested}: {why}."
    where = (
        "for every pair of classes"
        if pairs == with_power
        else f"for {with_power:,} of {pairs:,} pairs of classes at the sites"
    )
    sentence = (
        f"No site was found to give one class another's label. Mislabelling {found['powerAgainst']:.0%} of a class "
        f"would most likely have been found {where}."
    )
    without = [site for site, own in sites.items() if own["verdict"] == "untested"]
    return "labels-not-found", sentence + (f" {listing(without)} could not be tested." if without else "")


def _findings(run: Json) -> Iterator[Finding]:
    if not (found := run.get("labelErrors")):
        return
    if not found["examples"]:
        why = "too few examples could be read, at the sites that allow it"
        yield Finding(f"The labels could not be checked: {why}.", ANCHOR, kind="labels-untested")
        return
    for one in run["suspects"]:
        yield Finding(suspicion(one), ANCHOR, True, kind="labels", sites=[one["site"]])
    if not run["suspects"]:
        kind, sentence = _on_the_sites(found)
        yield Finding(sentence, ANCHOR, kind=kind)
    if found["listed"]:
        share = found["listed"] / found["examples"]
        meaning = (
            "Either many are wrong, or the classes are hard to tell apart."
            if share > MANY
            else "Some will be hard cases."
        )
        sentence = f"The sites have lists of {found['listed']:,} labels to read again, {share:.1%} of all. {meaning}"
        yield Finding(sentence, ANCHOR)


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    rows = ({"site": site, **own} for site, own in (run.get("labelErrors") or {}).get("bySite", {}).items())
    yield ANCHOR, rows_from(["site", "examples", "listed", "verdict", "classPairs", "withPower"], rows)


SECTION = ReportSection(
    "analyses/label_errors/section.html.jinja",
    position=34,
    findings_position=22,
    findings=_findings,
    tables=_tables,
    variables=lambda run, _: {"suspicion": suspicion},
    links=lambda run: {ANCHOR: "Labels"} if run.get("labelErrors") else {},
)

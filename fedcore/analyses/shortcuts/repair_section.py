"""A repair in summary.json and in the report: each shortcut before and after it, and what it cost."""

from collections.abc import Iterator

from fedcore.analyses.census.workflow import Census
from fedcore.analyses.confounding.verdict import of_confounding
from fedcore.analyses.evaluation.summary import of_result
from fedcore.analyses.shortcuts.repair import Repair
from fedcore.analyses.shortcuts.section import name_of
from fedcore.analyses.shortcuts.summary import of_change
from fedcore.core.values import Json
from fedcore.models.classifier import ModelConfig
from fedcore.report.figures import FIGURES, leading_figures
from fedcore.report.section import Finding, ReportSection

NOTABLE_COST = 0.02  # of the AUROC within a site
OUTCOMES = {
    "repaired": "The repair has worked: {cue} changed {before} of the right answers, and now changes {after}.",
    "failed": "The repair has failed: {cue} changed {before} of the right answers, and still changes {after}. "
    "Give it more --rounds.",
    "unconfirmed": "Adding {cue} changed hardly more answers than a sham did, before and after. So that test cannot "
    "judge its repair. Test the model on data where the cue does not go with the class.",
    "untested": "Too few images could be tested to say whether the repair has worked for {cue}.",
}


def of_repair(repair: Repair, card: ModelConfig, census: Census, is_balanced: bool) -> Json:
    test, confounding = repair.before.test, repair.before.confounding
    shortcuts = [
        of_change(name, cue, repair.before.flips[name], repair.flips[name]) for name, cue in repair.shortcuts.items()
    ]
    before = {
        "test": test and of_result(test, card.classes),
        "confounding": confounding and of_confounding(confounding, card, census),
    }
    return {"run": repair.run, "balanced": is_balanced, "shortcuts": shortcuts, "before": before}


def findings(run: Json) -> Iterator[Finding]:
    if not (repair := run.get("repair")):
        return
    for one in repair["shortcuts"]:
        before, after = (format(one[name] or 0, ".0%") for name in ("editedBefore", "editedAfter"))
        sentence = OUTCOMES[one["outcome"]].format(cue=name_of(one), before=before, after=after)
        yield Finding(sentence, "repair", one["outcome"] in ("failed", "untested"), sites=one["sites"])
    was, now = ((own["confounding"] or {}).get("withinSite", {}).get("auroc") for own in (repair["before"], run))
    if was is not None and now is not None:
        sentence = f"With the repair, the AUROC within a site went from {was:.3f} to {now:.3f}."
        pooled = [own["test"]["auroc"] for own in (repair["before"], run)]
        if None not in pooled:
            sentence += f" That over all sites went from {pooled[0]:.3f} to {pooled[1]:.3f}"
            sentence += (
                ", as it should if recognising the site had raised it."
                if pooled[0] - pooled[1] > abs(was - now) + 0.01
                else "."
            )
        yield Finding(sentence, "repair", was - now >= NOTABLE_COST)


def _variables(run: Json, _: object) -> Json:
    """Rows of a name and the figures before and after: of all sites, of each site, and of each group."""
    if not ((repair := run.get("repair")) and (before := repair["before"]["test"]) and (after := run["test"])):
        return {"repair_rows": [], "repair_figures": []}
    rows = [("Together", before, after), *_paired("", before["bySite"], after["bySite"])]
    for column, groups in (before["byGroup"] or {}).items():
        rows += _paired(f"{column}: ", groups, (after["byGroup"] or {}).get(column))
    rates = [FIGURES[name] for name in ("sensitivity", "specificity", "auroc")]
    return {"repair_rows": rows, "repair_figures": list(dict.fromkeys([leading_figures(run)[0], *rates]))}


def _paired(prefix: str, before: Json | None, after: Json | None) -> list[tuple[str, Json, Json]]:
    return [(prefix + name, own, after[name]) for name, own in (before or {}).items() if after and name in after][:100]


SECTION = ReportSection(
    "analyses/shortcuts/repair.html.jinja",
    position=21,
    findings_position=5,
    findings=findings,
    variables=_variables,
    links=lambda run: {"repair": "Repair"} if run.get("repair") else {},
)

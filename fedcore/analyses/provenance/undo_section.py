"""An undo in summary.json and in the report: the test figures, and the site's shortcuts, before and after."""

from collections.abc import Iterator

from fedcore.analyses.evaluation.metrics import Metrics
from fedcore.analyses.evaluation.summary import of_pooled
from fedcore.analyses.provenance.unlearning import UnlearningResult
from fedcore.analyses.shortcuts.section import name_of
from fedcore.analyses.shortcuts.summary import of_change
from fedcore.core.values import Json
from fedcore.report.figures import leading_figures
from fedcore.report.section import Finding, ReportSection

# By a cue's outcome. The first that applies to any cue is the undo's.
OUTCOMES = {
    "failed": "The undo has not removed {cue}: it changed {before} of the right answers, and still changes {after}.",
    "untested": "Whether the model still relies on {cue} could not be tested. That takes enough images at {site}, "
    "which must be there to be asked.",
    "repaired": "The undo has removed {cue}: it changed {before} of the right answers, and now changes {after}.",
    "unconfirmed": "Adding {cue} changed hardly more answers than a sham did, before and after the undo.",
}


def of_undo(undone: UnlearningResult, repaired: Metrics | None, classes: list[str]) -> Json:
    stages = {"before": undone.before, "subtracted": undone.subtracted, "after": repaired}
    about = undone.model_dump(include={"run", "site", "retrained"})
    shortcuts = [of_change(name, one.cue, one.before, one.after) for name, one in undone.cues.items()]
    return about | {name: of_pooled(one, classes) for name, one in stages.items()} | {"shortcuts": shortcuts}


def findings(run: Json) -> Iterator[Finding]:
    if not (undo := run["undo"]):
        return
    shortcuts, is_retrained = undo.get("shortcuts", []), undo.get("retrained")
    for one in sorted(shortcuts, key=lambda one: list(OUTCOMES).index(one["outcome"]))[:1]:
        before, after = (format(one[name] or 0, ".0%") for name in ("editedBefore", "editedAfter"))
        sentence = OUTCOMES[one["outcome"]].format(cue=name_of(one), before=before, after=after, site=undo["site"])
        if has_failed := one["outcome"] == "failed":
            sentence += (
                " The model reacts to it without that site's updates. Repair it."
                if is_retrained
                else " Train again from the start without that site."
            )
        yield Finding(sentence, "undo", has_failed, sites=[undo["site"]])
    if undo["before"] and undo["after"]:
        changes = (
            f"{one.name} from {one.of(undo['before'])} to {one.of(undo['after'])}" for one in leading_figures(run)
        )
        sentence = f"Taking {undo['site']} out of the model changed {', and '.join(changes)}."
        if is_retrained:
            sentence += " The model was trained again from the start, so none of that site's updates is in it."
        elif not shortcuts:
            sentence += " Whether all that it taught has gone could not be tested, as no shortcut of it is known."
        yield Finding(sentence, "undo", sites=[undo["site"]])


SECTION = ReportSection("analyses/provenance/undo.html.jinja", position=20, findings_position=6, findings=findings)
